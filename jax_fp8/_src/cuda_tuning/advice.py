"""What `explain` and `python -m jax_fp8` say of the verdict, and of what `tune` could gain."""

from typing import Any

from jax_fp8._native import cuda as backend
from jax_fp8._src.cuda_tuning.forecast import Gpu, TriedKernel, candidates, tried_classes
from jax_fp8._src.native import cuda
from jax_fp8._src.primitives.kernel import KernelOp

_TUNE = "`python -m jax_fp8 tune`"


def local_gpu() -> Gpu | None:
    try:
        return Gpu(*backend.devices()[0])
    except (RuntimeError, IndexError):
        return None


def _tunable_gpu() -> Gpu | None:
    gpu = local_gpu()
    return gpu if gpu and gpu.architecture >= 80 and backend.choice() == "auto" else None


def on_machine() -> str:
    """Empty where there is nothing to gain or to report."""
    gpu, saved = _tunable_gpu(), cuda.saved_verdict()
    if gpu is None:
        return ""
    if isinstance(saved, str):
        return (
            f"XLA's lowering runs everything, because {saved}. {_TUNE} would try kernels on "
            f"{len(tried_classes(gpu))} classes of shapes, and use those that are right and "
            "faster. Block scales have the most to gain: there XLA widens the weights in memory."
        )
    faults = sum(bool(each.fault) for each in saved.findings)
    return (
        f"By the verdict of {_TUNE}, kernels run in {len(saved.winners)} of "
        f"{len(saved.findings)} classes of shapes, and had a fault in {faults}."
    )


def before_tune(found: list[TriedKernel]) -> str:
    names = " or ".join(f"`{each.name}`" for each in found)
    return names and f"{_TUNE} would use {names} here if it is right and faster"


def on_call(op: KernelOp, args: Any) -> tuple[list[TriedKernel], str]:
    """For a call that no kernel serves on this GPU: what `tune` has yet to try, and a remark."""
    gpu, saved = _tunable_gpu(), cuda.saved_verdict()
    found = candidates(gpu, op, args) if gpu else []
    if isinstance(saved, str):
        return found, f"{saved}, and {before_tune(found)}" if found else ""
    findings = {each.shape_class: each for each in saved.findings}
    for candidate in found:
        finding = findings.get(candidate.shape_class)
        if finding and finding.fault:
            return [], f"{_TUNE} found a fault in `{candidate.name}` ({finding.fault})"
        if finding and not finding.won:
            return [], f"{_TUNE} measured `{candidate.name}` at {finding.speed:.2f} times its speed"
    return [], ""
