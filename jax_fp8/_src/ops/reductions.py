"""Reductions over FP8, bf16, f16 and Fp8Arrays. Any NaN gives NaN, and -0 is below +0."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_fp8._src.array.fp8_array import Fp8Array, source_of, to_operand
from jax_fp8._src.core.formats import BF16, F16, F32, is_floating, is_fp8, is_one_of
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.stand_ins import original
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.scaled_reduce import reduce_operand

Axis = int | Sequence[int] | None

_PLAIN: dict[str, Any] = {
    "max": jnp.max,
    "min": jnp.min,
    "absmax": lambda x, *args, **options: jnp.max(jnp.abs(x), *args, **options),
    "sum": jnp.sum,
}


def _kinds(kind: str) -> tuple[str, ...]:
    return ("min", "max") if kind == "minmax" else (kind,)


def _with_initial(kind: str, result: Array, initial: ArrayLike) -> Array:
    if kind == "sum":
        return result + jnp.asarray(initial, F32)
    # Comparing before the cast lets -inf start a max in a format that has no infinities.
    a, b = result.astype(F32), jnp.asarray(initial, F32)
    return (lax.min(a, b) if kind == "min" else lax.max(a, b)).astype(result.dtype)


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def _run(kind: str, x: Operand, axis: Any, keepdims: bool, initial: Any) -> list[Array]:
    # jnp's own check of the axes and of `initial`, with its errors.
    plain = functools.partial(_PLAIN[_kinds(kind)[0]], axis=axis, keepdims=keepdims)
    shape = jax.eval_shape(plain, jax.ShapeDtypeStruct(x.shape, F32), initial=initial).shape
    axes = range(x.ndim) if axis is None else [each % x.ndim for each in axis]
    if 0 in x.shape:
        dtype = F32 if kind == "sum" else x.dtype
        filled = jnp.full(shape, 0 if initial is None else initial, F32).astype(dtype)
        return [filled for _ in _kinds(kind)]
    results = [
        each if keepdims else lax.squeeze(each, axes) for each in reduce_operand(kind, x, axes)
    ]
    if initial is None:
        return results
    return [_with_initial(k, each, initial) for k, each in zip(_kinds(kind), results, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(plain: Any, results: list[Array], wide: Array) -> list[Array]:
    """`results`, with the derivative of `plain(wide)`. Nothing else reads `wide`."""
    return results


@_with_derivative.defjvp
def _with_derivative_jvp(plain: Any, primals: Any, tangents: Any) -> Any:
    return _with_derivative(plain, *primals), jax.jvp(plain, primals[1:], tangents[1:])[1]


def _reduce(
    kind: str, a: Any, axis: Axis, keepdims: bool, initial: Any, dtype: DTypeLike | None = None
) -> list[Array]:
    """`dtype` is what jnp sums in, for an array that has no kernel."""
    a = original(a)
    axis = None if axis is None else tuple(np.ravel(axis).tolist())

    def plain(x: Array) -> list[Array]:
        return [_PLAIN[k](x, axis, keepdims=keepdims, initial=initial) for k in _kinds(kind)]

    if isinstance(a, Fp8Array) and a.offset is not None:
        return _reduce(kind, a.dequantize(F32 if kind == "sum" else None), axis, keepdims, initial)
    if isinstance(a, Fp8Array):
        results = _run(kind, to_operand(a), axis, keepdims, initial)
        if source_of(a) is None:
            return results
        return _with_derivative(plain, results, a.dequantize(results[0].dtype))
    a = jnp.asarray(a)
    if is_fp8(a.dtype):
        freeze(a)
    elif not is_one_of(a.dtype, (BF16, F16)):
        if kind == "sum":
            return [jnp.sum(a, axis, dtype, keepdims=keepdims, initial=initial)]
        if not is_floating(a.dtype):
            return plain(a)
        # XLA's own extremes can drop a NaN.
        has_nan = jnp.isnan(a).any(axis, keepdims=keepdims)
        return [jnp.where(has_nan, jnp.nan, each) for each in plain(a)]
    return _run(kind, Operand.of(a), axis, keepdims, initial)


def max(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: ArrayLike | None = None
) -> Array:
    """The largest element."""
    return _reduce("max", a, axis, keepdims, initial)[0]


def min(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: ArrayLike | None = None
) -> Array:
    """The smallest element."""
    return _reduce("min", a, axis, keepdims, initial)[0]


def absmax(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: ArrayLike | None = None
) -> Array:
    """The largest magnitude."""
    return _reduce("absmax", a, axis, keepdims, initial)[0]


def minmax(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: ArrayLike | None = None
) -> tuple[Array, Array]:
    """The smallest and the largest element, in one pass."""
    smallest, largest = _reduce("minmax", a, axis, keepdims, initial)
    return smallest, largest


def sum(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
) -> Array:
    """The sum, accumulated in f32 in a fixed order, then cast to `dtype` if one is given."""
    total = _reduce("sum", a, axis, keepdims, initial, dtype)[0]
    return total if dtype is None else total.astype(dtype)
