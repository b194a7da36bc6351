"""Conversions between wide arrays and scaled FP8: jax_fp8_quantize."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, Blocks, Shape, grid_shape, inverse, permuted
from jax_fp8._src.core.formats import BF16, BYTE, E8M0, F16, F32, largest
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import magnitude_bits
from jax_fp8._src.primitives import kept_casts
from jax_fp8._src.primitives.base import Target
from jax_fp8._src.primitives.batching import batched_operand
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, KernelOp, byte_formats
from jax_fp8._src.primitives.reduce import Reduce, ReduceArgs, grid_aval, reduce_blocks
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard, operand_axes
from jax_fp8._src.primitives.straight_through import is_wrapped

_SMALLEST_SCALE = np.float32(2.0**-126)


def scale_from_absmax(absmax: Array, dtype: np.dtype, scale_dtype: np.dtype) -> Array:
    """Rounds up, so that the block's largest element still fits."""
    absmax = absmax.astype(F32)
    scale = jnp.maximum(absmax * np.float32(1 / largest(dtype)), _SMALLEST_SCALE)
    if scale_dtype == F16:
        scale = jnp.minimum(scale, largest(F16))
        nearest = lax.optimization_barrier(scale.astype(F16))
        bits = lax.bitcast_convert_type(nearest, jnp.uint16) + (nearest.astype(F32) < scale)
        scale = lax.bitcast_convert_type(bits, F16).astype(F32)
    elif scale_dtype != F32:
        dropped = 0xFFFF if scale_dtype == BF16 else 0x7FFFFF
        scale = lax.bitcast_convert_type((magnitude_bits(scale) + dropped) & ~dropped, F32)
    return jnp.where(jnp.isfinite(absmax), scale, jnp.nan).astype(scale_dtype)


def reciprocal(x: Array) -> Array:
    """1 / x in f32, where XLA would flush a subnormal x or a subnormal result to zero."""
    if x.dtype == E8M0:
        smallest = lax.bitcast_convert_type(x, jnp.uint8) == 0
        return jnp.where(smallest, np.float32(2.0**127), 1 / x.astype(F32))
    x = x.astype(F32)
    bits = magnitude_bits(x)
    # A subnormal's bits are its value in units of 2^-149. Rounding up keeps the way back finite.
    of_tiny = 2.0**126 / lax.optimization_barrier(bits.astype(F32) * 2.0**-23)
    units = jnp.ceil(2.0**63 / lax.optimization_barrier(jnp.abs(x) * 2.0**-86))
    of_huge = lax.bitcast_convert_type(units.astype(jnp.uint32), F32)
    extreme = jnp.copysign(jnp.where(bits < 1 << 23, of_tiny, of_huge), x)
    return jnp.where((bits < 1 << 23) | (jnp.abs(x) > 2.0**126), extreme, 1 / x)


def _times(x: Array, factor: Array) -> Array:
    """x * factor, with a subnormal x not flushed to zero as XLA would."""
    bits = magnitude_bits(x)
    tiny = bits < 1 << 23
    # The 2^-149 is shared between the two. If the factor then underflows, the code is zero anyway.
    lifted = jnp.where(tiny, jnp.copysign(bits.astype(F32), x) * 2.0**-23, x)
    return lifted * jnp.where(tiny, factor * 2.0**-126, factor)


def merged_axes(shape: Shape, block: Block, axes: Sequence[int]) -> tuple[int, int | None] | None:
    """The size and block of adjacent axes as one axis, if their blocks are blocks of it."""
    sizes = permuted(block, axes)
    size = math.prod(permuted(shape, axes))
    if all(each is None for each in sizes):
        return size, None
    last = sizes[-1] or shape[axes[-1]]
    fits = len(axes) == 1 or (last and shape[axes[-1]] % last == 0)
    return (size, last) if fits and all(each == 1 for each in sizes[:-1]) else None


def as_matrices(shape: Shape, block: Block, order: Sequence[int]) -> tuple[Shape, Block] | None:
    """A shape and block in which `order` swaps the last two axes, if there is one."""
    first = next((axis for axis, source in enumerate(order) if axis != source), None)
    if first is None:
        return None
    rows, columns = range(first, order[first]), range(order[first], len(order))
    tall, wide = (merged_axes(shape, block, axes) for axes in (rows, columns))
    if tuple(order[first:]) != (*columns, *rows) or not (tall and wide):
        return None
    return (*shape[:first], tall[0], wide[0]), (*block[:first], tall[1], wide[1])


def _swapped(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*values[:-2], values[-1], values[-2])


def _conversion(
    x: Operand, order: Sequence[int], dtypes: Sequence[np.dtype], attributes: dict[str, Any]
) -> Call:
    """Converts the stored array `x.data`, and puts its axis `order[i]` at axis i of each result."""
    shape, block = x.stored_shape, x.block
    finals = [permuted(each, order) for each in (shape, grid_shape(shape, block))]
    data, scale = x.taken().data, x.scale
    matrices = as_matrices(shape, block, order)
    if matrices:
        shape, block = matrices
        data = data.reshape(shape)
        scale = None if scale is None else scale.reshape(grid_shape(shape, block))
        # The block and the scale follow the FP8 array.
        if not x.is_fp8:
            scale = None if scale is None else jnp.swapaxes(scale, -1, -2)
            block = _swapped(block)
        shape, attributes = _swapped(shape), {**attributes, "transposed": 1}
    if scale is not None or len(dtypes) == 2:
        attributes = {**attributes, "block": targets.int_array(block)}
    shapes = (shape, grid_shape(shape, block))
    results = [jax.ShapeDtypeStruct(*each) for each in zip(shapes, dtypes, strict=False)]

    def finish(outputs: Sequence[Array]) -> list[Array]:
        if matrices:
            return [each.reshape(final) for each, final in zip(outputs, finals, strict=False)]
        return [lax.transpose(each, order) for each in outputs]

    operands = [data] if scale is None else [data, scale]
    return Call(targets.QUANTIZE, operands, results, attributes, finish, formats=byte_formats(x))


def _labels(x: Operand, results: Sequence[tuple[Sequence[int], Block | None]]) -> AxisLabels:
    names = [f"i{axis}" for axis in range(x.ndim)]
    axes = [Axes(permuted(names, order), block) for order, block in results]
    return AxisLabels(dict(zip(names, x.shape, strict=True)), operand_axes(x, names), axes)


@dataclass(frozen=True)
class Quantize(KernelOp[Operand], name="fp8_quantize"):
    """Binds a wide Operand, whose `block` is the result's and whose scale, if any, is given.

    Gives the data, then the scale if it is computed, both with logical axis `order[i]` at axis i.
    """

    dtype: np.dtype
    scale_dtype: np.dtype
    order: tuple[int, ...]
    clips: bool = False
    # Whether the data is given as bytes, which have no derivative.
    as_bytes: bool = False

    def apply(self, x: Operand) -> Operand:
        data, *computed = self.bind(x)
        moves = x.stored_axes(self.order)
        scale = computed[0] if x.scale is None else lax.transpose(x.scale, moves)
        block, byte_format = permuted(x.block, moves), self.dtype if self.as_bytes else None
        return Operand(data, scale, None, block, self.order, x.dtype, byte_format)

    @property
    def _data_dtype(self) -> np.dtype:
        return BYTE if self.as_bytes else self.dtype

    def _block(self, x: Operand) -> Block:
        return permuted(x.block, x.stored_axes(self.order))

    def result_avals(self, x: Operand) -> list[Any]:
        data = x.transpose(self.order).aval().update(dtype=self._data_dtype)
        if x.scale is not None:
            return [data]
        return [data, grid_aval(data, self._block(x), self.scale_dtype)]

    def reference(self, platform: str | None, x: Operand) -> list[Array]:
        wide, scales = x.taken().data.astype(F32), self._scales(x)
        factors = scales.map(reciprocal).map(lax.optimization_barrier)
        scaled = _times(wide, factors.broadcastable())
        valid = ~jnp.isnan(scaled) if self.clips else jnp.isfinite(wide) & ~jnp.isnan(scaled)
        codes = lax.bitcast_convert_type(self._saturated(scaled), jnp.uint8)
        nan_code = np.array(np.nan, self.dtype).view(np.uint8)
        return self._results(x, jnp.where(valid, codes, nan_code), scales)

    def default(self, device: Device, x: Operand) -> Sequence[Array]:
        """A GPU keeps subnormals and NaN by itself, so there one chain of plain steps does it."""
        if not device.is_gpu:
            return self.reference(device.platform, x)
        wide, scales = kept_casts.as_f32(x.taken().data), self._scales(x)
        if x.scale is not None and not self.clips:
            # A computed scale is NaN in such a block already.
            wide = jnp.where(jnp.isfinite(wide), wide, jnp.nan)
        scaled = wide * scales.map(lambda scale: 1 / scale.astype(F32)).broadcastable()
        # If the codes are transposed later, XLA would rather transpose an f32 copy of x.
        codes = device.row_major(kept_casts.opaque_bits(self._saturated(scaled)))
        return self._results(x, codes, scales)

    def _scales(self, x: Operand) -> Blocks:
        """As they were given, or else computed."""
        if x.stored_scales is not None:
            return x.stored_scales
        absmax = reduce_blocks("absmax", x.taken().data, x.block)
        values = scale_from_absmax(absmax, self.dtype, self.scale_dtype)
        return Blocks(values, x.block, x.stored_shape)

    def _saturated(self, scaled: Array) -> Array:
        return jnp.clip(scaled, -largest(self.dtype), largest(self.dtype)).astype(self.dtype)

    def _results(self, x: Operand, codes: Array, scales: Blocks) -> list[Array]:
        order = x.stored_axes(self.order)
        data = lax.bitcast_convert_type(lax.transpose(codes, order), self._data_dtype)
        return [data] if x.scale is not None else [data, lax.transpose(scales.values, order)]

    def call(self, x: Operand) -> Call:
        dtypes = (self._data_dtype, self.scale_dtype) if x.scale is None else (self._data_dtype,)
        call = _conversion(x, x.stored_axes(self.order), dtypes, {"clips": 1} if self.clips else {})
        return call._replace(formats=[self.dtype]) if self.as_bytes else call

    def labels(self, x: Operand) -> AxisLabels:
        scale = [(self.order, self._block(x))] if x.scale is None else []
        return _labels(x, [(self.order, None), *scale])

    def on_shard(self, shard: Shard, x: Operand) -> Sequence[Array]:
        axes = Axes(tuple(f"i{axis}" for axis in x.order), x.block)
        if x.scale is not None or not any(shard.cuts(*step) for step in axes.steps()):
            return self.on_device(shard.device, x)
        data, reduce = x.taken().data, Reduce("absmax", shard.fine_block(axes))
        run = reduce.default if data.dtype == F32 else reduce.on_device
        (local_absmax,) = run(shard.device, ReduceArgs(data))
        absmax = shard.merge(local_absmax, axes, functools.partial(reduce_blocks, "absmax"))
        scale = scale_from_absmax(absmax, self.dtype, self.scale_dtype)
        (data,) = self.on_device(shard.device, shard.localize(x.replace(scale=scale), axes))
        return [data, lax.transpose(scale, x.stored_axes(self.order))]

    def batch(self, mapped: Any, x: Operand, axes: Any) -> tuple[Sequence[Array], int]:
        x = batched_operand(x, axes, mapped.size)
        if x.scale is None:
            x = x.replace(
                block=tuple(1 if a == 0 else b for a, b in zip(x.order, x.block, strict=True))
            )
        return dataclasses.replace(self, order=(0, *(axis + 1 for axis in self.order))).bind(x), 0

    def jvp(self, x: Operand, tangent: Operand) -> tuple[Sequence[Array], Sequence[Any]]:
        """As a cast's, with no gradient through the scale. An Fp8Array keeps a better one."""
        results = self.bind(x)
        if tangent.data is None or self.as_bytes:
            return results, [None] * len(results)
        _, *computed = results
        scale = x.scale
        if scale is None:
            scale = lax.transpose(computed[0], inverse(x.stored_axes(self.order)))
        wide = x.replace(data=tangent.data, scale=reciprocal(scale)).widened()
        data_tangent = lax.transpose(wide, self.order).astype(self.dtype)
        return results, [data_tangent, *(None for _ in computed)]


@functools.partial(jax.jit, inline=True)
def _less(x: Array, offset: Array) -> Array:
    return x.astype(F32) - offset.astype(F32)


def quantize_around(op: Quantize, x: Operand, offset: Array | None) -> Operand:
    """`op.apply`, on what is left of an array in logical order once the offset is taken away."""
    if offset is None:
        return op.apply(x)
    return op.apply(x.replace(data=_less(x.data, offset))).replace(offset=offset)


@dataclass(frozen=True)
class Form:
    """How an operand is quantized for one product. `block` is by logical axis."""

    dtype: np.dtype
    scale_dtype: np.dtype
    block: Block
    order: tuple[int, ...]

    @property
    def op(self) -> Quantize:
        return Quantize(self.dtype, self.scale_dtype, self.order)

    def blocked(self, x: Operand) -> Operand:
        return x.replace(block=permuted(self.block, x.order))

    def quantize(self, x: Operand, scale: Array | None = None) -> Operand:
        """`scale`, if it is given, is by logical axis."""
        if x.scale is not None:
            # To Quantize, a wide operand's own scale would be the one to divide by.
            x = Operand.of(x.widened()).replace(dtype=x.dtype)
        if scale is not None:
            x = x.replace(scale=lax.transpose(scale, x.order))
        return self.op.apply(self.blocked(x))

    def with_new_axis(self) -> "Form":
        """For vmap. Each example has scales of its own."""
        order = (0, *(axis + 1 for axis in self.order))
        return dataclasses.replace(self, block=(1, *self.block), order=order)

    def has_values_of(self, other: "Form") -> bool:
        return dataclasses.replace(self, order=other.order) == other

    def shrinks(self, x: Operand) -> bool:
        """Blocks of very few elements do not."""
        if compat.is_symbolic(x.shape):
            return True
        size, scales = math.prod(x.shape), math.prod(grid_shape(x.shape, self.block))
        return size + scales * self.scale_dtype.itemsize < size * x.data.dtype.itemsize


@dataclass(frozen=True)
class Dequantize(KernelOp[Operand], name="fp8_dequantize"):
    """Binds an FP8 Operand, and gives the array that it stands for."""

    # Tells the rewriter that the array is a cache, with its vectors along this axis.
    cache_axis: int | None = None
    takes_offsets = True

    def result_avals(self, x: Operand) -> list[Any]:
        return [x.aval()]

    def lower(self, target: Target, x: Operand) -> Sequence[Array]:
        if x.offset is None:
            return super().lower(target, x)
        centred = dequantize(x.centred().replace(dtype=F32))
        return [(centred + x.offset.astype(F32)).astype(x.dtype)]

    def reference(self, platform: str | None, x: Operand) -> list[Array]:
        return [x.widened().astype(x.dtype)]

    def default(self, device: Device, x: Operand) -> Sequence[Array]:
        if device.is_accelerator:
            x = kept_casts.for_loop(x)
        return self.reference(device.platform, x)

    def call(self, x: Operand) -> Call:
        return _conversion(x, inverse(x.order), [x.dtype], {})

    def labels(self, x: Operand) -> AxisLabels:
        return _labels(x, [(range(x.ndim), None)])

    def on_shard(self, shard: Shard, x: Operand) -> Sequence[Array]:
        return self.on_device(shard.device, x)

    def batch(self, mapped: Any, x: Operand, axes: Any) -> tuple[Sequence[Array], int]:
        op = self if self.cache_axis is None else Dequantize(self.cache_axis + 1)
        return op.bind(batched_operand(x, axes, mapped.size)), 0

    def jvp(self, x: Operand, tangent: Operand) -> tuple[Sequence[Array], Sequence[Any]]:
        return self.bind(x), [wide_tangent(x, tangent)]


def dequantize(operand: Operand) -> Array:
    """The array that any operand stands for."""
    is_plain = operand.scale is None and operand.offset is None
    if is_plain and (not operand.is_fp8 or operand.dtype == operand.format):
        return operand.codes().astype(operand.dtype)
    return Dequantize().bind(operand)[0]


def wide_tangent(operand: Operand, tangent: Operand) -> Array | None:
    """The tangent of the array that `operand` stands for, from those of its leaves."""
    if tangent.offset is not None:
        moved = jnp.broadcast_to(tangent.offset, operand.shape).astype(operand.dtype)
        rest = wide_tangent(operand, tangent.centred())
        return moved if rest is None else rest + moved
    operand = operand.centred()
    if is_wrapped(operand) and tangent.data is None:
        return None
    if (operand.scale is None or is_wrapped(operand)) and tangent.data is not None:
        return operand.replace(data=tangent.data).codes().astype(operand.dtype)
    parts = [
        operand.replace(**{name: leaf}).widened()
        for name, leaf in (("data", tangent.data), ("scale", tangent.scale))
        if leaf is not None
    ]
    return sum(parts[1:], parts[0]).astype(operand.dtype) if parts else None
