"""The elementary ways in which a step moves elements, applied to FP8 data, its scale and offset.

A move never widens the data, and reads it in the order in which it is stored.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import (
    Blocks,
    Shape,
    common_size,
    other_axes,
    permuted,
    removed,
    replaced,
    reshape_groups,
)
from jax_fp8._src.core.formats import BYTE, F32
from jax_fp8._src.core.operand import Operand

# For each axis of an array, the axes of some earlier array that it is made of.
Lineage = tuple[frozenset[int], ...]


class NeedsWidening(Exception):
    """The step cannot be taken in FP8. The message says what would let it."""


class Move(ABC):
    @abstractmethod
    def operand(self, x: Operand) -> Operand: ...

    def lineage(self, axes: Lineage) -> Lineage:
        return axes


class Rearrangement(Move):
    """A move that is known while tracing, and so applies to any array held in blocks."""

    @abstractmethod
    def blocks(self, blocks: Blocks) -> Blocks: ...


@dataclass(frozen=True)
class Retype(Move):
    """Changes the dtype, the sharding or the derivative, and leaves each element in its place."""

    function: Callable[[Operand], Operand]

    def operand(self, x: Operand) -> Operand:
        return self.function(x)


@dataclass(frozen=True)
class Transpose(Rearrangement):
    permutation: Sequence[int]

    def operand(self, x: Operand) -> Operand:
        return x.transpose(self.permutation)

    def blocks(self, blocks: Blocks) -> Blocks:
        return blocks.transpose(self.permutation)

    def lineage(self, axes: Lineage) -> Lineage:
        return permuted(axes, self.permutation)


@dataclass(frozen=True)
class Reshape(Rearrangement):
    old: Shape
    new: Shape

    def operand(self, x: Operand) -> Operand:
        return x.reshape(self.new)

    def blocks(self, blocks: Blocks) -> Blocks:
        return blocks.reshape(self.new)

    def lineage(self, axes: Lineage) -> Lineage:
        moved: list[frozenset[int]] = [frozenset()] * len(self.new)
        for sources, targets in reshape_groups(self.old, self.new):
            for target in targets:
                moved[target] = frozenset().union(*permuted(axes, sources))
        return tuple(moved)


@dataclass(frozen=True)
class NewAxes(Rearrangement):
    """Axis i becomes axis `places[i]` of `rank`, and the others have size 1."""

    places: Sequence[int]
    rank: int

    def _placed(self, values: Sequence[Any], fill: Any) -> tuple[Any, ...]:
        known = dict(zip(self.places, values, strict=True))
        return tuple(known.get(axis, fill) for axis in range(self.rank))

    def operand(self, x: Operand) -> Operand:
        return x.reshape(self._placed(x.shape, 1))

    def blocks(self, blocks: Blocks) -> Blocks:
        values = lax.expand_dims(blocks.values, other_axes(self.rank, self.places))
        return Blocks(values, self._placed(blocks.block, None), self._placed(blocks.shape, 1))

    def lineage(self, axes: Lineage) -> Lineage:
        return self._placed(axes, frozenset())


@dataclass(frozen=True)
class DropAxis(Move):
    """Removes an axis of size 1."""

    axis: int

    def operand(self, x: Operand) -> Operand:
        return x.reshape(removed(x.shape, self.axis))

    def lineage(self, axes: Lineage) -> Lineage:
        return removed(axes, self.axis)


@dataclass(frozen=True)
class Broadcast(Rearrangement):
    """Grows axes of size 1."""

    shape: Shape

    def operand(self, x: Operand) -> Operand:
        if x.shape == self.shape:
            return x
        data = jnp.broadcast_to(x.taken().data, permuted(self.shape, x.order))
        return _with_data(x, data, self.blocks)

    def blocks(self, blocks: Blocks) -> Blocks:
        return blocks.broadcast_to(self.shape)


@dataclass(frozen=True)
class Slice(Rearrangement):
    starts: Sequence[int]
    limits: Sequence[int]
    strides: Sequence[int]

    def operand(self, x: Operand) -> Operand:
        starts, limits, strides = (
            permuted(each, x.order) for each in (self.starts, self.limits, self.strides)
        )
        sizes = tuple(limit - start for start, limit in zip(starts, limits, strict=True))
        if set(strides) == {1} and (entry := _stack_entry(x, starts, sizes)):
            return _with_scales(entry, x, self.blocks)
        return _with_data(x, lax.slice(x.taken().data, starts, limits, strides), self.blocks)

    def blocks(self, blocks: Blocks) -> Blocks:
        for axis, bounds in enumerate(zip(self.starts, self.limits, self.strides, strict=True)):
            blocks = blocks.slice(axis, *bounds)
        return blocks


@dataclass(frozen=True)
class DynamicSlice(Move):
    starts: Sequence[Array]
    sizes: Shape

    def operand(self, x: Operand) -> Operand:
        starts, sizes = permuted(self.starts, x.order), permuted(self.sizes, x.order)
        if entry := _stack_entry(x, starts, sizes):
            return _with_scales(entry, x, self._scales)
        data = lax.dynamic_slice(x.taken().data, starts, sizes, allow_negative_indices=False)
        return _with_data(x, data, self._scales)

    def _scales(self, scales: Blocks) -> Blocks:
        for axis, (start, size) in enumerate(zip(self.starts, self.sizes, strict=True)):
            scales = scales.dynamic_slice(axis, start, size)
        return scales


@dataclass(frozen=True)
class Reverse(Move):
    axes: Sequence[int]

    def operand(self, x: Operand) -> Operand:
        data = lax.rev(x.taken().data, x.stored_axes(self.axes))
        return _with_data(x, data, lambda scales: scales.reverse(self.axes))


@dataclass(frozen=True)
class Gather(Move):
    """`lax.gather`, with its parameters, for a result of `rank` axes."""

    indices: Any
    params: dict[str, Any]
    rank: int

    def _windows(self, ndim: int) -> dict[int, int]:
        """For each axis that reaches the result, the result's axis."""
        numbers = self.params["dimension_numbers"]
        kept = other_axes(ndim, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        return dict(zip(kept, numbers.offset_dims, strict=True))

    def lineage(self, axes: Lineage) -> Lineage:
        known = {place: axes[axis] for axis, place in self._windows(len(axes)).items()}
        return tuple(known.get(axis, frozenset()) for axis in range(self.rank))

    def operand(self, x: Operand) -> Operand:
        fill, numbers = self.params["fill_value"], self.params["dimension_numbers"]
        if not (fill is None or fill == 0 or math.isnan(fill)):
            raise NeedsWidening("only a fill value of zero or NaN folds")
        batching = sorted(
            zip(
                x.stored_axes(numbers.operand_batching_dims),
                numbers.start_indices_batching_dims,
                strict=True,
            )
        )
        stored = lax.GatherDimensionNumbers(
            numbers.offset_dims,
            tuple(sorted(x.stored_axes(numbers.collapsed_slice_dims))),
            x.stored_axes(numbers.start_index_map),
            tuple(axis for axis, _ in batching),
            tuple(axis for _, axis in batching),
        )
        sizes = permuted(self.params["slice_sizes"], x.order)
        fills_zero = fill == 0 and self.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if x.byte_format is not None:
            code = np.array(np.nan if fill is None else fill).astype(x.byte_format)
            fill = code.view(BYTE).item()
        data = lax.gather(
            x.taken().data, self.indices, stored, sizes, mode=self.params["mode"], fill_value=fill
        )
        # The windows come out in the order in which their axes were stored.
        windows, order = self._windows(x.ndim), list(range(self.rank))
        lying = [windows[axis] for axis in x.order if axis in windows]
        for position, axis in zip(numbers.offset_dims, lying, strict=True):
            order[position] = axis
        result = x.replace(data=data, index=None, order=tuple(order)).with_scales(None)
        if (offsets := x.offsets) is not None:
            result = result.with_offsets(self._offsets(offsets, result.shape, fills_zero))
        scales = x.scales
        return result if scales is None else result.with_scales(self._scales(scales, result.shape))

    def _whole_axes(self, shape: Shape) -> list[int]:
        """Those that every window takes all of."""
        sizes, indexed = (
            self.params["slice_sizes"],
            self.params["dimension_numbers"].start_index_map,
        )
        return [a for a in self._windows(len(shape)) if sizes[a] == shape[a] and a not in indexed]

    def _offsets(self, offsets: Blocks, shape: Shape, fills_zero: bool) -> Blocks:
        """Rows that shared an offset still do, unless one of them may have to be zero."""
        rank, whole = len(offsets.shape), self._whole_axes(offsets.shape)
        if fills_zero or offsets.varies_along(other_axes(rank, whole)):
            return self._scales(offsets, shape, fill=0)
        sizes = {self._windows(rank)[axis]: offsets.values.shape[axis] for axis in whole}
        values = offsets.values.reshape([sizes.get(axis, 1) for axis in range(self.rank)])
        return Blocks.broadcast(values, shape)

    def _scales(self, scales: Blocks, shape: Shape, fill: float = 1) -> Blocks:
        numbers, sizes = self.params["dimension_numbers"], self.params["slice_sizes"]
        indexed, windows = numbers.start_index_map, self._windows(len(sizes))
        whole = self._whole_axes(scales.shape)
        # One element has one scale, so there the index can go to its block.
        single = [a for a in indexed if sizes[a] == 1]
        scales = scales.dense_along(other_axes(len(sizes), (*whole, *single)))
        columns = [
            scales.block_at(axis, self.indices[..., i]) if axis in single else self.indices[..., i]
            for i, axis in enumerate(indexed)
        ]
        values = lax.gather(
            scales.values,
            jnp.stack(columns, -1) if columns else self.indices,
            numbers,
            tuple(scales.values.shape[a] if a in whole else n for a, n in enumerate(sizes)),
            mode=self.params["mode"],
            fill_value=float(fill),
        )
        inherited = {windows[axis]: scales.block[axis] for axis in whole}
        return Blocks(values, tuple(inherited.get(axis, 1) for axis in range(self.rank)), shape)


def _with_scales(moved: Operand, x: Operand, move_scales: Callable[[Blocks], Blocks]) -> Operand:
    """An offset moves as a scale does."""
    scales, offsets = x.scales, x.offsets
    moved = moved if offsets is None else moved.with_offsets(move_scales(offsets))
    return moved if scales is None else moved.with_scales(move_scales(scales))


def _with_data(x: Operand, data: Array, move_scales: Callable[[Blocks], Blocks]) -> Operand:
    return _with_scales(x.replace(data=data, index=None), x, move_scales)


def is_stack_entry(shape: Shape, sizes: Shape) -> bool:
    """Whether a slice of these sizes is one whole entry along the first axis.

    That entry may be a pair, such as a layer's keys and values, of which the slice takes one.
    """
    if len(shape) <= 2 or 0 in shape or compat.is_symbolic(shape):
        return False
    takes_half = len(shape) > 3 and shape[1] == 2 and sizes == (1, 1, *shape[2:])
    return takes_half or sizes == (1, *shape[1:])


def _stack_entry(x: Operand, starts: Sequence[Any], sizes: Shape) -> Operand | None:
    """One whole entry along the outermost stored axis, left in its stack for a kernel to read."""
    shape = x.stored_shape
    if not is_stack_entry(shape, sizes):
        return None
    axes = 1 if sizes[1] == shape[1] else 2
    # Entries of entries are numbered along one axis, which a mesh could not split as it did them.
    is_nested = x.index is not None or axes == 2
    if is_nested and (compat.is_sharded(jax.typeof(x.data)) or shape[axes - 1] > 2):
        return None
    index = x.index
    for start, size in zip(starts[:axes], shape, strict=False):
        start = jnp.asarray(start)
        start = jnp.clip(start, 0, min(size - 1, jnp.iinfo(start.dtype).max)).astype(jnp.int32)
        index = start if index is None else index * size + start
    if not isinstance(index, jax.core.Tracer):
        # Outside jit, even giving the stack a new axis would copy all of it.
        return None
    return x.replace(data=x.data.reshape(-1, *sizes) if is_nested else x.data[:, None], index=index)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _join_codes(parts: list[Array], axis: int) -> Array:
    """As bytes, because XLA's CPU backend widens FP8 in memory to join it."""
    joined = lax.concatenate([lax.bitcast_convert_type(part, jnp.uint8) for part in parts], axis)
    return lax.bitcast_convert_type(joined, parts[0].dtype)


@_join_codes.defjvp
def _join_codes_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _join_codes(primals[0], axis), lax.concatenate(tangents[0], axis)


def _join_offsets(parts: Sequence[Operand], axis: int) -> Array | None:
    first = parts[0].offset
    if all(part.offset is first for part in parts) and (first is None or first.shape[axis] == 1):
        return first
    given = [part.offset for part in parts if part.offset is not None]
    shared = jnp.broadcast_shapes(*(replaced(offset.shape, axis, 1) for offset in given))
    offsets = []
    for part in parts:
        offset = jnp.zeros((1,) * part.ndim, F32) if part.offset is None else part.offset
        offset = compat.placed_as(offset.astype(F32), (None,) * part.ndim)
        offsets.append(jnp.broadcast_to(offset, replaced(shared, axis, part.shape[axis])))
    return lax.concatenate(offsets, axis)


def concatenate(parts: Sequence[Operand], axis: int) -> Operand:
    """Stored in the first part's order, in the largest blocks that no joint cuts through."""
    if len({part.format for part in parts}) != 1:
        raise NeedsWidening("join only arrays of one FP8 format")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if any(part.byte_format is not None for part in parts):
        parts = [part.as_bytes() for part in parts]
    first = parts[0]
    if len(parts) == 1:
        return first
    stored = [part.stored_as(first.order).taken().data for part in parts]
    data = _join_codes(stored, first.order.index(axis))
    joined = first.replace(data=data, index=None, offset=_join_offsets(parts, axis))
    if all(part.scale is None for part in parts):
        return joined
    scales = [part.scales_or_ones() for part in parts]
    sizes_by_axis = zip(*(each.block for each in scales), strict=True)
    block = tuple(functools.reduce(common_size, sizes) for sizes in sizes_by_axis)
    joints = [part.shape[axis] for part in parts[:-1]]
    block = replaced(block, axis, functools.reduce(common_size, joints, block[axis]))
    dtypes = {each.values.dtype for each in scales}
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    # Concatenation needs equal shardings, which the parts' scales need not have.
    grids = [compat.placed_as(each.refine(block).values, (None,) * first.ndim) for each in scales]
    values = lax.concatenate([grid.astype(dtype) for grid in grids], axis)
    return joined.with_scales(Blocks(values, block, joined.shape))
