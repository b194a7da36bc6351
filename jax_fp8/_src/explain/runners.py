"""What will run a fused product: on this machine, or on a GPU that `explain` was asked about."""

import dataclasses
from typing import Any

import jax

from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import precision_name
from jax_fp8._src.cuda_tuning import advice, forecast
from jax_fp8._src.cuda_tuning.forecast import Gpu
from jax_fp8._src.primitives.attention import Attention
from jax_fp8._src.primitives.gemm import Gemm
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
        fp8_cores = forecast.is_on_fp8_cores(kernel)
        return Runner(kernel, fp8_cores=fp8_cores, faster_in_bf16=_is_faster_in_bf16(op, args))

    reason = f"XLA's lowering runs it, as no kernel is enabled for it on {_platform()}"
    if (gpu := gpu_in_use()) is None:
        return Runner(None, reason)
    untried, hint = advice.on_call(op, args)
    fp8_cores = forecast.default_is_on_fp8_cores(gpu, op, args)
    return Runner(None, f"{reason}: {hint}" if hint else reason, fp8_cores, _names(untried))


def _is_faster_in_bf16(op: KernelOp, args: Any) -> bool:
    """Whether f32 activations keep the op from this CPU's bf16 instructions, or triple its work."""
    if isinstance(op, Attention) and args.query.dtype == F32:
        op = dataclasses.replace(op, bf16_weights=True)
        args = args._replace(query=_in_bf16(args.query))
        args = args._replace(key=_in_bf16(args.key), value=_in_bf16(args.value))
    elif isinstance(op, Gemm) and F32 in (args.lhs.format, args.rhs.format):
        if precision_name(op.contraction.precision) != "DEFAULT":
            return False
        args = args.map_operands(_in_bf16)
    else:
        return False
    return _platform() == "cpu" and (op.kernel("cpu", args) or "").endswith("_bf16")


def _in_bf16(x: Any) -> Any:
    if isinstance(x, Operand):
        return x.replace(data=_in_bf16(x.data))
    return jax.ShapeDtypeStruct(x.shape, BF16 if x.dtype == F32 else x.dtype)


def _names(candidates: list[forecast.TriedKernel]) -> tuple[str, ...]:
    return tuple(each.name for each in candidates)
