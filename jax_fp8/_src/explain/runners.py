"""What will run a fused product: on this machine, or on a GPU that `explain` was asked about."""

from typing import Any

import jax

from jax_fp8._src.cuda_tuning import advice, forecast
from jax_fp8._src.cuda_tuning.forecast import Gpu
from jax_fp8._src.primitives.kernel import KernelOp
from jax_fp8._src.rewrite.ledger import Runner


def _platform() -> str:
    client = jax.devices()[0].client
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


def gpu_in_use() -> Gpu | None:
    return advice.local_gpu() if _platform() == "cuda" else None


def runner_of(named: Gpu | None, op: KernelOp, args: Any) -> Runner:
    """A named GPU is described as it is before `tune`."""
    if named is not None:
        found = forecast.candidates(named, op, args)
        fp8_cores = forecast.default_is_on_fp8_cores(named, op, args)
        return Runner(None, advice.before_tune(found), fp8_cores, _names(found))
    if kernel := op.kernel(_platform(), args):
        return Runner(kernel, fp8_cores=forecast.is_on_fp8_cores(kernel))

    reason = f"XLA's lowering runs it, as no kernel is enabled for it on {_platform()}"
    if (gpu := gpu_in_use()) is None:
        return Runner(None, reason)
    untried, hint = advice.on_call(op, args)
    fp8_cores = forecast.default_is_on_fp8_cores(gpu, op, args)
    return Runner(None, f"{reason}: {hint}" if hint else reason, fp8_cores, _names(untried))


def _names(candidates: list[forecast.TriedKernel]) -> tuple[str, ...]:
    return tuple(each.name for each in candidates)
