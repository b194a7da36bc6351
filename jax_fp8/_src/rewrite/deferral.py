"""Cheap steps wait until someone needs their result, because a rule may look through them instead.

Waiting keeps a step's inputs alive. Without `jit` that is real memory, so it is bounded here.
"""

import math

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import is_fp8
from jax_fp8._src.ir.graph import Var
from jax_fp8._src.ir.traits import FOLDS
from jax_fp8._src.rewrite.values import Step, Value

DEFERRED = (FOLDS - {"split", "unstack"}) | {"abs", "min", "max", "clamp"}
# Looking back is recursive, so long chains are computed as they go.
_MAX_DEPTH = 48
_NEGLIGIBLE_BYTES = 1 << 16


def _nbytes(var: Var) -> int:
    """Zero for a symbolic shape, which is never run without `jit`."""
    size = math.prod(var.shape)
    return 0 if compat.is_symbolic([size]) else size * getattr(var.dtype, "itemsize", 0)


def _retained_by(value: Value) -> int:
    if value.step is not None:
        return value.step.retained
    # The caller holds an input anyway, and FP8 is what the steps wait for.
    is_free = value.provenance.is_input or value.array is None or is_fp8(value.dtype)
    return 0 if is_free else _nbytes(value.var)


def measure(step: Step) -> None:
    step.depth = 1 + max((each.step.depth for each in step.inputs if each.step), default=0)
    step.retained = sum(map(_retained_by, set(step.inputs)))


def may_wait(step: Step) -> bool:
    """An array and its scale may wait. Two whole arrays, or a slice of a larger one, may not."""
    is_cheap = step.retained < max(2 * _nbytes(step.output), _NEGLIGIBLE_BYTES)
    return is_cheap and step.depth <= _MAX_DEPTH


def worth_remembering(step: Step) -> bool:
    """Whether later rules may still look through a step that has been computed."""
    return step.retained <= max(_nbytes(step.output) // 2, _NEGLIGIBLE_BYTES)


def finish_use(value: Value) -> None:
    """Drops an array that only looking back could want again, and that can be made again."""
    value.uses -= 1
    if value.uses == 0 and (value.step is not None or value.operand is not None):
        value.array = None
