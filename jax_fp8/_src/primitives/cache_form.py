"""How a cache is held: bytes in logical order, and an f32 scale for each vector along an axis."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, Shape, replaced
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.moves import Broadcast
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.quantize import Quantize, dequantize, quantize_around

_FROZEN = (
    "a write to an FP8 cache cannot be differentiated. Give the function a wide cache, or put "
    "jax.lax.stop_gradient around what is written."
)


def freeze_written(vectors: Array) -> None:
    freeze(vectors, _FROZEN)


@dataclass(frozen=True)
class CacheForm:
    axis: int
    dtype: np.dtype  # Of the codes.

    def along(self, axis: int) -> "CacheForm":
        return dataclasses.replace(self, axis=axis)

    def block(self, ndim: int) -> Block:
        return replaced((1,) * ndim, self.axis, None)

    def quantize(self, vectors: Array, offset: Array | None = None) -> Operand:
        freeze_written(vectors)
        op = Quantize(self.dtype, F32, tuple(range(vectors.ndim)), as_bytes=True)
        x = Operand.of(vectors).replace(block=self.block(vectors.ndim))
        return quantize_around(op, x, offset)

    def repeating(self, vectors: Array, shape: Shape, offset: Array | None) -> Operand:
        """These, broadcast, with no wide array of that shape."""
        few = jnp.broadcast_shapes(vectors.shape, () if offset is None else offset.shape)
        whole = jnp.broadcast_to(vectors, replaced(few, self.axis, shape[self.axis]))
        centred = self.quantize(whole, offset).centred()
        return self.holding(Broadcast(shape).operand(centred).replace(offset=offset))

    def zeros(self, shape: Shape, dtype: np.dtype, offset: Array | None) -> Operand:
        """Around an offset they are rounded, as any vector is."""
        return self.repeating(jnp.zeros((1,) * len(shape), dtype), shape, offset)

    def around(self, x: Operand, offset: Array | None) -> Operand:
        """A cache under another offset. Only vectors whose offset changes are rounded again."""
        if x.offset is offset:
            return x
        old, new = (jnp.zeros((1,) * x.ndim, F32) if y is None else y for y in (x.offset, offset))
        moved = self.quantize(dequantize(x.replace(offset=old - new, dtype=F32)))
        stays = jnp.all(old == new, self.axis, keepdims=True)
        assert x.scale is not None and moved.scale is not None
        data, scale = jnp.where(stays, x.data, moved.data), jnp.where(stays, x.scale, moved.scale)
        return x.replace(data=data, scale=scale, offset=offset)

    def can_hold(self, x: Operand) -> bool:
        """Whether the operand can take this form without being quantized again."""
        return x.format == self.dtype and not x.scale_varies_along([self.axis])

    def holding(self, x: Operand) -> Operand:
        x = x.as_bytes().taken().stored_as(range(x.ndim))
        if x.offset is not None and x.offset.dtype != F32:
            x = x.replace(offset=x.offset.astype(F32))
        scales = x.scales_or_ones().refine(self.block(x.ndim))
        return x.with_scales(scales.map(lambda values: values.astype(F32)))

    def typed_as(self, x: Operand, aval: Any) -> Operand:
        """Split across devices as an array of this type is, which a loop's carry must stay."""
        assert x.scale is not None
        spec = compat.partitions(aval)
        scale = compat.placed_as(x.scale, replaced(spec, self.axis, None))
        placed = x.placed(spec).replace(scale=scale, dtype=aval.dtype)
        # The offset's own type shows whether the devices that split the positions still share it.
        varied = placed.centred().varied(tuple(aval.manual_axis_type.varying))
        return varied.replace(offset=placed.offset)
