"""An array that is constant on blocks, held as one value a block."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import F32

Shape = tuple[int, ...]
# A size for each axis, or None for the whole axis. The last block of an axis may be partial.
Block = tuple[int | None, ...]

T = TypeVar("T")


def permuted(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple([values[i] for i in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def inserted(values: Sequence[T], position: int, value: T) -> tuple[T, ...]:
    return (*values[:position], value, *values[position:])


def removed(values: Sequence[T], position: int) -> tuple[T, ...]:
    return (*values[:position], *values[position + 1 :])


def replaced(values: Sequence[T], position: int, value: T) -> tuple[T, ...]:
    return (*values[:position], value, *values[position + 1 :])


def other_axes(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def grid_shape(shape: Shape, block: Block) -> Shape:
    return tuple(1 if b is None else -(-n // b) for n, b in zip(shape, block, strict=True))


def broadcast_block(grid: Shape) -> Block:
    """The block under which an array of shape `grid` broadcasts."""
    return tuple(None if n == 1 else 1 for n in grid)


def common_size(a: int | None, b: int | None) -> int | None:
    """The largest block size that divides both. Only 1 is known to divide a symbolic size."""
    return 1 if compat.is_symbolic((a, b)) else math.gcd(a or 0, b or 0) or None


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of old and of new axes that hold the same elements. Axes of size 1 are in none."""
    if 0 in old:
        return
    olds, news = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    # A run ends wherever both shapes have covered the same number of elements.
    old_ends = itertools.accumulate(permuted(old, olds), operator.mul)
    new_ends = list(itertools.accumulate(permuted(new, news), operator.mul))
    old_start = new_start = 0
    for old_stop, end in enumerate(old_ends, 1):
        if end in new_ends:
            new_stop = new_ends.index(end) + 1
            yield olds[old_start:old_stop], news[new_start:new_stop]
            old_start, new_start = old_stop, new_stop


def _run_length(sizes: Shape, block: Block) -> int | None:
    """The longest aligned runs of the flattened axes that each lie in one block."""
    run = 1
    for axis in reversed(range(len(sizes))):
        size = block[axis]
        if size is not None and size < sizes[axis]:
            return run * (size if axis == 0 else math.gcd(size, sizes[axis]))
        run *= sizes[axis]
    return None


def _block_of_runs(sizes: Shape, run: int | None) -> Block:
    """The largest block of these axes that lies within aligned runs of their flattening."""
    if run is None:
        return (None,) * len(sizes)
    if len(sizes) == 1:
        return (run,)
    if run % sizes[-1] == 0:
        return (*_block_of_runs(sizes[:-1], run // sizes[-1]), None)
    return (*(1,) * (len(sizes) - 1), math.gcd(run, sizes[-1]))


def _fitted_run(sizes: Shape, run: int | None) -> int | None:
    if run is None:
        return None
    return math.prod(b or n for n, b in zip(sizes, _block_of_runs(sizes, run), strict=True))


def _shared_blocks(old: Shape, block: Block, new: Shape) -> tuple[Block, Block]:
    """For axes that hold the same elements: the largest blocks of each that coincide."""
    if len(old) == len(new) == 1:
        return block, block
    if compat.is_symbolic(old, new):
        size = None if set(block) == {None} else 1
        return (size,) * len(old), (size,) * len(new)
    run = _run_length(old, block)
    # Shrink the run until it is a block of both the old axes and the new.
    while run != (fitted := _fitted_run(new, _fitted_run(old, run))):
        run = fitted
    return _block_of_runs(old, run), _block_of_runs(new, run)


def _repeat(values: Array, axis: int, repeats: int, count: int) -> Array:
    """The first `count` of each element repeated. Unlike jnp's, it works on an explicit mesh."""
    total = values.shape[axis] * repeats
    if total != count:
        values = _unsharded_along(values, axis)
    repeated = jnp.broadcast_to(
        lax.expand_dims(values, [axis + 1]), inserted(values.shape, axis + 1, repeats)
    )
    merged = repeated.reshape(replaced(values.shape, axis, total))
    return lax.slice_in_dim(merged, 0, count, axis=axis)


def shard_of_blocks(values: Array, axis: int, size: int, length: int, mesh_axes: Any) -> Array:
    """This device's `length` elements of an axis, in blocks of `gcd(size, length)`.

    `values` has all of the axis's blocks, and the axis is split across these manual mesh axes.
    """
    starts = lax.axis_index(mesh_axes) * length + jnp.arange(0, length, math.gcd(size, length))
    return jnp.take(values, starts // size, axis, mode="clip")


def _unsharded_along(values: Array, axis: int) -> Array:
    """An explicit mesh refuses a slice that does not divide among its devices."""
    return compat.placed_as(values, replaced(compat.partitions(jax.typeof(values)), axis, None))


@dataclass(frozen=True)
class Blocks:
    values: Array
    block: Block
    shape: Shape

    @classmethod
    def broadcast(cls, values: Array, shape: Shape) -> "Blocks":
        if values.ndim < len(shape):
            values = lax.expand_dims(values, range(len(shape) - values.ndim))
        return cls(values, broadcast_block(values.shape), shape)

    def refine(self, block: Block) -> "Blocks":
        """The same array in smaller blocks, whose sizes divide the present ones."""
        values = self.values
        for axis, count in enumerate(grid_shape(self.shape, block)):
            if values.shape[axis] == count:
                continue
            if values.shape[axis] == 1:
                values = jnp.broadcast_to(values, replaced(values.shape, axis, count))
            else:
                repeats = (self.block[axis] or 0) // (block[axis] or 1)
                values = _repeat(values, axis, repeats, count)
        return Blocks(values, block, self.shape)

    def dense_along(self, axes: Sequence[int]) -> "Blocks":
        return self.refine(tuple(1 if i in axes else b for i, b in enumerate(self.block)))

    def broadcastable(self) -> Array:
        """The smallest array that broadcasts to this one."""
        if set(self.block) <= {1, None}:
            return self.values
        return self.dense_along([i for i, n in enumerate(self.values.shape) if n != 1]).values

    def varies_along(self, axes: Sequence[int]) -> bool:
        return any(self.values.shape[axis] != 1 for axis in axes)

    def map(self, function: Callable[[Array], Array]) -> "Blocks":
        return Blocks(function(self.values), self.block, self.shape)

    def combine(self, other: "Blocks", function: Callable[[Array, Array], Array]) -> "Blocks":
        """Applies `function` in f32, in the largest blocks on which both are constant."""
        block = tuple(map(common_size, self.block, other.block))
        a, b = (each.refine(block).values.astype(F32) for each in (self, other))
        return Blocks(function(a, b), block, self.shape)

    def transpose(self, order: Sequence[int]) -> "Blocks":
        values = lax.transpose(self.values, order)
        return Blocks(values, permuted(self.block, order), permuted(self.shape, order))

    def broadcast_to(self, shape: Shape) -> "Blocks":
        """Grows axes of size 1."""
        sizes = zip(self.block, self.shape, shape, strict=True)
        return Blocks(self.values, tuple(b if old == new else None for b, old, new in sizes), shape)

    def reverse(self, axes: Sequence[int]) -> "Blocks":
        """A partial last block would come first, so blocks shrink until there is none."""
        block = self.block
        for axis in axes:
            if self.varies_along([axis]):
                block = replaced(block, axis, common_size(block[axis], self.shape[axis]))
        return self.refine(block).map(lambda values: lax.rev(values, axes))

    def reshape(self, shape: Shape) -> "Blocks":
        """Blocks that the new axes cut through are refined first."""
        if 0 in shape:
            return Blocks.broadcast(jnp.ones((), self.values.dtype), shape)
        old_block = dict(enumerate(self.block))
        new_block: dict[int, int | None] = dict.fromkeys(range(len(shape)))
        for sources, targets in reshape_groups(self.shape, shape):
            old, new = permuted(self.shape, sources), permuted(shape, targets)
            before, after = _shared_blocks(old, permuted(self.block, sources), new)
            old_block.update(zip(sources, before, strict=True))
            new_block.update(zip(targets, after, strict=True))
        values, block = self.refine(tuple(old_block.values())).values, tuple(new_block.values())
        return Blocks(values.reshape(grid_shape(shape, block)), block, shape)

    def slice(self, axis: int, start: int, limit: int, stride: int = 1) -> "Blocks":
        size, length = self.block[axis], -((start - limit) // stride)
        shape = replaced(self.shape, axis, length)
        if size is None or shape == self.shape:
            return Blocks(self.values, self.block, shape)
        values = _unsharded_along(self.values, axis)
        if length == 0:
            return Blocks(lax.slice_in_dim(values, 0, 0, 1, axis), self.block, shape)
        # Only the blocks that the slice touches are refined.
        first, end = start // size, -(-limit // size)
        values = lax.slice_in_dim(values, first, end, 1, axis)
        start, limit = start - first * size, limit - first * size
        if end - first == 1:
            return Blocks(values, self.block, shape)
        step = (common_size(size, start) or 1) if stride == 1 else 1
        block = replaced(self.block, axis, step)
        values = Blocks(values, self.block, replaced(shape, axis, limit)).refine(block).values
        values = lax.slice_in_dim(values, start // step, -(-limit // step), stride, axis)
        return Blocks(values, block, shape)

    def block_at(self, axis: int, index: Array) -> Array:
        """The block of each index along an axis. One that is out of range stays so."""
        index = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
        if self.block[axis] == 1:
            return index
        inside = index // (self.block[axis] or self.shape[axis])
        return jnp.where(index < self.shape[axis], inside, self.values.shape[axis])

    def dynamic_slice(self, axis: int, start: Array, length: int) -> "Blocks":
        shape = replaced(self.shape, axis, length)
        if shape == self.shape:
            return self
        if not self.varies_along([axis]):
            return Blocks(self.values, replaced(self.block, axis, None), shape)
        if length == 1:
            source, start = self, self.block_at(axis, jnp.asarray(start))
        else:
            source = self.dense_along([axis])
        values = _unsharded_along(source.values, axis)
        values = lax.dynamic_slice_in_dim(values, start, length, axis, allow_negative_indices=False)
        return Blocks(values, source.block, shape)
