"""What a dot's `precision` parameter allows."""

from typing import Any

import numpy as np
from jax import lax

from jax_fp8._src.core.formats import BF16, F16, F32, is_fp8

_LEVELS = ("DEFAULT", "HIGH", "HIGHEST")
_FP8_ALGORITHMS = (
    "ANY_F8_ANY_F8_F32",
    "ANY_F8_ANY_F8_F32_FAST_ACCUM",
    "ANY_F8_ANY_F8_ANY",
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM",
)
_FAST = ("DEFAULT", "ANY_F8_ANY_F8_F32_FAST_ACCUM", "ANY_F8_ANY_F8_ANY_FAST_ACCUM")
# By operand type, components of each operand, and number of products.
_WIDE_ALGORITHMS = {
    (BF16, 1, 1): "BF16_BF16_F32",
    (BF16, 1, 3): "BF16_BF16_F32_X3",
    (BF16, 1, 6): "BF16_BF16_F32_X6",
    (BF16, 1, 9): "BF16_BF16_F32_X9",
    (BF16, 2, 3): "BF16_BF16_F32_X3",
    (BF16, 3, 6): "BF16_BF16_F32_X6",
    (BF16, 3, 9): "BF16_BF16_F32_X9",
    (F16, 1, 1): "F16_F16_F32",
    (F32, 1, 1): "F32_F32_F32",
}
_KNOWN = {
    *_LEVELS,
    *_FP8_ALGORITHMS,
    *_WIDE_ALGORITHMS.values(),
    "TF32_TF32_F32",
    "TF32_TF32_F32_X3",
}


def _algorithm_name(algorithm: lax.DotAlgorithm) -> str | None:
    lhs, rhs, accumulator = (np.dtype(t) for t in algorithm[:3])
    counts = algorithm.lhs_component_count, algorithm.num_primitive_operations
    if accumulator != F32 or algorithm.lhs_component_count != algorithm.rhs_component_count:
        return None
    if is_fp8(lhs) and is_fp8(rhs) and counts == (1, 1):
        return _FP8_ALGORITHMS[algorithm.allow_imprecise_accumulation]
    return _WIDE_ALGORITHMS.get((lhs, *counts)) if lhs == rhs else None


def precision_name(precision: Any) -> str | None:
    """The FFI attribute for a jaxpr's `precision`, or None if no kernel implements it."""
    if precision is None:
        return "DEFAULT"
    # A DotAlgorithm is a tuple too, so it comes before the pair of Precisions.
    if isinstance(precision, lax.DotAlgorithm):
        return _algorithm_name(precision)
    if isinstance(precision, tuple):
        return max((each.name for each in precision), key=_LEVELS.index)
    return precision.name if precision.name in _KNOWN else None


def needs_fp8_operands(precision: Any) -> bool:
    return precision_name(precision) in _FP8_ALGORITHMS


def favours_speed(precision: Any) -> bool:
    """Whether an accelerator may keep short FP8 sums, and round a scaled operand to bf16."""
    return precision_name(precision) in _FAST


def allows_quantizing(precision: Any) -> bool:
    """False where an algorithm names a wide operand type."""
    return precision_name(precision) in (*_LEVELS, *_FP8_ALGORITHMS)


def obstacle(precision: Any, lhs_dtype: Any, rhs_dtype: Any) -> str | None:
    """Why the kernels cannot honour `precision` on operands of these dtypes."""
    name = precision_name(precision)
    if name is None:
        return f"no kernel implements {precision}; use a Precision or an algorithm with f32 sums"
    if name in _FP8_ALGORITHMS and not (is_fp8(lhs_dtype) and is_fp8(rhs_dtype)):
        return f"{name} needs two FP8 operands; quantize both, or use another precision"
    return None
