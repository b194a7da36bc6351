"""Reduces each block of an array of 8- or 16-bit floats: jax_fp8_reduce."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, grid_shape, inserted
from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import magnitude_bits
from jax_fp8._src.primitives import kept_casts
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, KernelOp
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard

_NAN_KEY = 0x7FC00000


def _over_blocks(function: Callable[..., Array], x: Array, block: Block, identity: Any) -> Array:
    sizes = [
        n if size is None else jax.core.min_dim(size, jax.core.max_dim(n, 1))
        for n, size in zip(x.shape, block, strict=True)
    ]
    grid = grid_shape(x.shape, block)
    padding = [
        (0, count * size - n, 0) for count, size, n in zip(grid, sizes, x.shape, strict=True)
    ]
    x = lax.pad(x, jnp.asarray(identity, x.dtype), padding)
    x = x.reshape([n for pair in zip(grid, sizes, strict=True) for n in pair])
    return function(x, axis=range(1, x.ndim, 2), initial=identity)


def _flip_negatives(bits: Array) -> Array:
    """Between f32 bits and integers that order as the floats do. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def reduce_blocks(kind: str, x: Array, block: Block) -> Array:
    """In plain JAX, for floats up to f32. Extremes go through integers, to keep NaN and -0."""
    if kind == "absmax" and x.dtype == BF16:
        # Without widening, which XLA's GPU compiler may do in memory.
        magnitudes = lax.bitcast_convert_type(x, jnp.int16) & 0x7FFF
        return lax.bitcast_convert_type(_over_blocks(jnp.max, magnitudes, block, 0), BF16)
    wide = x.astype(F32)
    if kind == "sum":
        return _over_blocks(jnp.sum, wide, block, 0)
    if kind == "absmax":
        keys = _over_blocks(jnp.max, magnitude_bits(wide), block, 0)
    else:
        keys = _flip_negatives(lax.bitcast_convert_type(wide, jnp.int32))
        keys = jnp.where(jnp.isnan(wide), _NAN_KEY, keys if kind == "max" else ~keys)
        keys = _over_blocks(jnp.max, keys, block, np.iinfo(np.int32).min)
        keys = _flip_negatives(keys if kind == "max" else ~keys)
    return lax.bitcast_convert_type(keys, F32).astype(x.dtype)


def grid_aval(aval: Any, block: Block, dtype: np.dtype) -> Any:
    """One element a block. An axis stays sharded where its shards are whole blocks."""
    local = aval.sharding.shard_shape(aval.shape) if compat.is_sharded(aval) else aval.shape
    spec = [
        axes if size and n % size == 0 else None
        for axes, size, n in zip(compat.partitions(aval), block, local, strict=True)
    ]
    return compat.reshaped(aval, grid_shape(aval.shape, block), dtype, spec)


class ReduceArgs(NamedTuple):
    array: Array


@dataclass(frozen=True)
class Reduce(KernelOp[ReduceArgs], name="fp8_reduce"):
    """Results keep the array's rank."""

    kind: str
    block: Block
    # As `Operand`'s.
    byte_format: np.dtype | None = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("min", "max") if self.kind == "minmax" else (self.kind,)

    def result_avals(self, args: ReduceArgs) -> list[Any]:
        aval = jax.typeof(args.array)
        format = aval.dtype if self.byte_format is None else self.byte_format
        dtype = F32 if self.kind == "sum" else format
        return [grid_aval(aval, self.block, dtype)] * len(self.kinds)

    def reference(self, platform: str | None, args: ReduceArgs) -> list[Array]:
        array = args.array
        if self.byte_format is not None:
            array = lax.bitcast_convert_type(array, self.byte_format)
        return [reduce_blocks(kind, array, self.block) for kind in self.kinds]

    def default(self, device: Device, args: ReduceArgs) -> Sequence[Array]:
        if device.is_accelerator:
            args = ReduceArgs(kept_casts.opaque(args.array))
        return self.reference(device.platform, args)

    def call(self, args: ReduceArgs) -> Call:
        results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.result_avals(args)]
        attributes = {"op": self.kind, "block": targets.int_array(self.block)}
        formats = [] if self.byte_format is None else [self.byte_format]
        return Call(targets.REDUCE, [args.array], results, attributes, formats=formats)

    def labels(self, args: ReduceArgs) -> AxisLabels:
        sizes = {f"i{axis}": n for axis, n in enumerate(args.array.shape)}
        results = [Axes(tuple(sizes), self.block)] * len(self.kinds)
        return AxisLabels(sizes, jax.tree.map(lambda _: Axes(tuple(sizes)), args), results)

    def on_shard(self, shard: Shard, args: ReduceArgs) -> list[Array]:
        axes = shard.labels.results[0]
        local = dataclasses.replace(self, block=shard.fine_block(axes))
        partials = local.on_device(shard.device, args)
        return [
            shard.merge(partial, axes, functools.partial(reduce_blocks, kind))
            for partial, kind in zip(partials, self.kinds, strict=True)
        ]

    def batch(self, mapped: Any, args: ReduceArgs, axes: Any) -> tuple[Sequence[Array], int]:
        op = dataclasses.replace(self, block=inserted(self.block, axes.array, 1))
        return op.bind(args), axes.array

    def jvp(self, args: ReduceArgs, tangents: ReduceArgs) -> tuple[Sequence[Array], Sequence[Any]]:
        """As jnp's: equal extremes share the derivative."""
        results = self.bind(args)
        axes = [axis for axis, size in enumerate(self.block) if size is None]
        total = functools.partial(jnp.sum, axis=axes, keepdims=True)
        x, tangent = args.array.astype(F32), tangents.array.astype(F32)
        if self.kind == "sum":
            return results, [total(tangent)]
        if self.kind == "absmax":
            x, tangent = jax.jvp(jnp.abs, (x,), (tangent,))
        hits = [(x == each.astype(F32)).astype(F32) for each in results]
        return results, [
            (total(tangent * hit) / total(hit)).astype(results[0].dtype) for hit in hits
        ]
