"""Reduces a scaled operand: the codes within each block first, and the scales afterwards."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core.blocks import inverse
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.reduce import Reduce, ReduceArgs, reduce_blocks


def reduce_operand(kind: str, x: Operand, axes: Sequence[int]) -> list[Array]:
    """Keeps the reduced axes. An extreme has the dtype that `x` stands for, and a sum is f32."""
    stored, data, scales = x.stored_axes(axes), x.taken().data, x.stored_scales
    whole = tuple(None if axis in stored else 1 for axis in range(x.ndim))
    if scales is None:
        results = Reduce(kind, whole, x.byte_format).bind(ReduceArgs(data))
    else:
        block = tuple(x.block[axis] if axis in stored else 1 for axis in range(x.ndim))
        scale = scales.refine(block).values.astype(F32)
        # A negative scale swaps a block's ends, so both are needed. They also show any NaN.
        op = Reduce("minmax" if kind in ("min", "max") else kind, block, x.byte_format)
        codes = op.bind(ReduceArgs(data))
        parts = [each.astype(F32) * scale for each in codes]
        results = [_finish(each, parts, whole) for each in Reduce(kind, whole).kinds]
    dtype = F32 if kind == "sum" else x.dtype
    return [lax.transpose(each, inverse(x.order)).astype(dtype) for each in results]


def _finish(kind: str, parts: Sequence[Array], whole: tuple[int | None, ...]) -> Array:
    return reduce_blocks(kind, jnp.stack(parts), (None, *whole))[0]
