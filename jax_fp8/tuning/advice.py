"""What `explain` and `python -m jax_fp8` say of the verdict, and of what `tune` could gain."""

import functools

from jax_fp8 import cuda
from jax_fp8._native import cuda as backend
from jax_fp8.ffi import MAX_RANK, Request
from jax_fp8.tuning.trials import TRIALS

_TUNE = "`python -m jax_fp8 tune`"


@functools.cache
def _tried_classes(architecture: int, multiprocessors: int) -> set[str]:
    classes = (trial.shape_class(architecture, multiprocessors) for trial in TRIALS)
    return {each for each in classes if each}


def _hardware() -> tuple[int, int] | None:
    """The first GPU's architecture and number of SMs, if `auto` could use kernels on it."""
    try:
        _, architecture, multiprocessors = backend.devices()[0]
    except (RuntimeError, IndexError):
        return None
    usable = backend.choice() == "auto" and architecture >= 80
    return (architecture, multiprocessors) if usable else None


def on_machine() -> str:
    """Empty where there is nothing to gain or to report."""
    hardware, saved = _hardware(), cuda.saved_verdict()
    if hardware is None:
        return ""
    if isinstance(saved, str):
        return (
            f"XLA's lowering runs everything, because {saved}. {_TUNE} would try our kernels on "
            f"{len(_tried_classes(*hardware))} classes of shapes, and use those that are right "
            "and faster. Block scales and experts have the most to gain: there XLA widens the "
            "weights in memory, and multiplies every row by every expert."
        )
    faults = sum(bool(each.fault) for each in saved.findings)
    return (
        f"By the verdict of {_TUNE}, our kernels run in {len(saved.winners)} of "
        f"{len(saved.findings)} classes of shapes, and had a fault in {faults}."
    )


def on_call(request: Request) -> str:
    """For a call that no kernel serves. Empty if `tune` has no bearing on it."""
    hardware, saved = _hardware(), cuda.saved_verdict()
    if hardware is None or any(x.ndim > MAX_RANK for x in (*request.operands, *request.results)):
        return ""
    choices = ("wgmma", "mma") if hardware[0] == 90 else ("mma",)
    for plan in (backend.plan(request.describe(), choice, *hardware) for choice in choices):
        if plan.get("class") not in _tried_classes(*hardware):
            continue
        if isinstance(saved, str):
            return f"{saved}, and {_TUNE} would use `{plan['name']}` here if it is right and faster"
        for each in saved.findings:
            if each.shape_class == plan["class"] and each.fault:
                return f"{_TUNE} found a fault in our kernel ({each.fault})"
            if each.shape_class == plan["class"] and not each.won:
                return f"{_TUNE} measured our kernel at {each.speed:.2f} times its speed"
    return ""
