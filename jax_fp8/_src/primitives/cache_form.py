"""How a cache is held: bytes in logical order, and an f32 scale for each vector along an axis."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, replaced
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.quantize import Quantize

_FROZEN = (
    "a write to an FP8 cache cannot be differentiated. Give the function a wide cache, or put "
    "jax.lax.stop_gradient around what is written."
)


class CacheForm(NamedTuple):
    axis: int
    dtype: np.dtype  # Of the codes.

    def block(self, ndim: int) -> Block:
        return replaced((1,) * ndim, self.axis, None)

    def quantize(self, vectors: Array) -> Operand:
        freeze(vectors, _FROZEN)
        op = Quantize(self.dtype, F32, tuple(range(vectors.ndim)), as_bytes=True)
        return op.apply(Operand.of(vectors).replace(block=self.block(vectors.ndim)))

    def can_hold(self, x: Operand) -> bool:
        """Whether the operand can take this form without being quantized again."""
        return x.format == self.dtype and not x.scale_varies_along([self.axis])

    def holding(self, x: Operand) -> Operand:
        x = x.as_bytes().taken().stored_as(range(x.ndim))
        scales = x.scales_or_ones().refine(self.block(x.ndim))
        return x.with_scales(scales.map(lambda values: values.astype(F32)))

    def typed_as(self, x: Operand, aval: Any) -> Operand:
        """Split across devices as an array of this type is, which a loop's carry must stay."""
        assert x.scale is not None
        spec = compat.partitions(aval)
        scale = compat.placed_as(x.scale, replaced(spec, self.axis, None))
        placed = x.placed(spec).replace(scale=scale, dtype=aval.dtype)
        return placed.varied(tuple(aval.manual_axis_type.varying))
