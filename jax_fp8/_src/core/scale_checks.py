"""Checks that a user's block, scale and offset fit their data."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Block, Shape, broadcast_block, grid_shape
from jax_fp8._src.core.recipes import checked_block


def block_of_rank(block: Sequence[int | None], ndim: int) -> Block:
    """Checks a user's block, and matches it to the trailing axes."""
    sizes = checked_block(block)
    if len(sizes) > ndim:
        raise ValueError(f"block {sizes} has {len(sizes)} entries, but the array has {ndim} axes")
    return (1,) * (ndim - len(sizes)) + sizes


def scale_of_rank(scale: ArrayLike, shape: Shape, block: Block | None) -> Array:
    """Checks a user's scale against the data, and gives it the data's rank."""
    is_number = isinstance(scale, int | float) or getattr(scale, "weak_type", False)
    values = jnp.asarray(scale, formats.F32 if is_number else None)
    formats.checked(values.dtype, formats.SCALES, "the scale's dtype")
    if values.ndim > len(shape):
        raise ValueError(f"a scale of shape {values.shape} has more axes than its data, {shape}")
    values = lax.expand_dims(values, range(len(shape) - values.ndim))
    check_fit(values.shape, shape, block)
    return values


def check_fit(scale: Shape, shape: Shape, block: Block | None) -> None:
    if block is not None and scale != grid_shape(shape, block):
        raise ValueError(
            f"data of shape {shape} in blocks of {block} needs a scale of shape "
            f"{grid_shape(shape, block)}; got {scale}"
        )
    if block is None and not broadcasts(scale, shape):
        raise ValueError(
            f"a scale of shape {scale} does not broadcast against data of shape {shape}; "
            "pass block= if it has one value a block"
        )


def offset_of_rank(offset: ArrayLike, shape: Shape) -> Array:
    """Checks a user's offset against the data, and gives it the data's rank."""
    is_number = isinstance(offset, int | float) or getattr(offset, "weak_type", False)
    values = jnp.asarray(offset, formats.F32 if is_number else None)
    formats.checked(values.dtype, formats.WIDE, "the offset's dtype")
    values = lax.expand_dims(values, range(len(shape) - values.ndim))
    check_offset(values.shape, shape)
    return values


def broadcasts(small: Shape, shape: Shape) -> bool:
    return len(small) == len(shape) and small == grid_shape(shape, broadcast_block(small))


def check_offset(offset: Shape, shape: Shape) -> None:
    if not broadcasts(offset, shape):
        raise ValueError(
            f"an offset of shape {offset} does not broadcast against data of shape {shape}"
        )
