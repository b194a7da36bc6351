"""Steps that put zeros or other FP8 values among an operand's elements, without widening it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.blocks import Blocks
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.moves import NeedsWidening
from jax_fp8._src.core.operand import Operand


def _codes(x: Operand) -> Array:
    if x.offset is not None:
        raise NeedsWidening("an array with an offset has no exact zero; mask the product instead")
    return x.codes()


def _rebuilt(x: Operand, codes: Array, scales: Blocks | None) -> Operand:
    return Operand.of(codes).replace(dtype=x.dtype).with_scales(scales)


def _with_finite_scales(x: Operand) -> tuple[Array, Blocks | None]:
    """Moves a NaN or infinite scale into the codes, so that a zero put beside them stays zero."""
    codes, scales = _codes(x), x.scales
    if scales is None:
        return codes, None
    finite = scales.map(lambda values: jnp.isfinite(values.astype(F32)))
    codes = jnp.where(finite.broadcastable(), codes, np.array(np.nan, codes.dtype))
    return codes, scales.map(lambda values: jnp.where(finite.values, values, jnp.ones_like(values)))


def zero_where(x: Operand, keep: Array) -> Operand:
    codes, scales = _with_finite_scales(x)
    return _rebuilt(x, jnp.where(keep, codes, jnp.zeros((), codes.dtype)), scales)


def select(mask: Blocks, if_false: Operand, if_true: Operand) -> Operand:
    codes = jnp.where(mask.broadcastable(), _codes(if_true), _codes(if_false))
    if if_false.scale is None and if_true.scale is None:
        return _rebuilt(if_true, codes, None)
    no = mask.combine(if_false.scales_or_ones(), lambda chosen, s: jnp.where(chosen, 0, s))
    yes = mask.combine(if_true.scales_or_ones(), lambda chosen, s: jnp.where(chosen, s, 0))
    return _rebuilt(if_true, codes, no.combine(yes, jnp.add))


def pad_with_zeros(x: Operand, config: Sequence[tuple[int, int, int]]) -> Operand:
    codes, scales = _with_finite_scales(x)
    codes = lax.pad(codes, jnp.zeros((), codes.dtype), config)
    if scales is not None:
        padded = [axis for axis, each in enumerate(config) if any(each) and scales.block[axis]]
        scales = scales.dense_along(padded)
        widths = [each if axis in padded else (0, 0, 0) for axis, each in enumerate(config)]
        values = lax.pad(scales.values, jnp.ones((), scales.values.dtype), widths)
        scales = Blocks(values, scales.block, codes.shape)
    return _rebuilt(x, codes, scales)
