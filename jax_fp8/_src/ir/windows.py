"""Reads `dynamic_update_slice` and `.at[].set` as windows and their starts, for `Write`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Shape, other_axes, permuted, replaced
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import WRITES


class Windows(NamedTuple):
    # The update, transposed to this order and reshaped to this shape, is `WriteArgs.update`.
    order: tuple[int, ...]
    shape: Shape
    starts: Array
    axes: tuple[int, ...]
    all_fit: bool

    def arrange(self, update: Any) -> Any:
        """For an array or an Operand."""
        return update.transpose(self.order).reshape(self.shape)

    def part_of(self, small: Array) -> Array:
        """What each window covers of an array that broadcasts against the one that is written."""
        part = small[None]
        for column, axis in enumerate(self.axes):
            if small.shape[axis] > 1:
                shape = replaced((1,) * part.ndim, axis + 1, self.shape[axis + 1])
                index = self.starts[..., column] + lax.broadcasted_iota(jnp.int32, shape, axis + 1)
                whole = compat.placed_as(part, (None,) * part.ndim)
                part = jnp.take_along_axis(whole, index, axis + 1, mode="clip")
        return part

    def in_entry(self, index: Array) -> "Windows":
        """The same windows in one entry of a stack."""
        starts = self.starts[:, None]
        column = jnp.broadcast_to(index, (*starts.shape[:-1], 1))
        return self._replace(
            shape=(self.shape[0], 1, *self.shape[1:]),
            starts=jnp.concatenate([column, starts], -1),
            axes=(0, *(axis + 1 for axis in self.axes)),
        )


def is_write(node: Node) -> bool:
    """`.at[].apply` is a scatter too, with a function in place of its update."""
    return node.name in WRITES and node.params.get("update_jaxpr") is None


def update_position(node: Node) -> int:
    return 1 if node.name == "dynamic_update_slice" else 2


def index_inputs(node: Node) -> list[Var]:
    return node.inputs[2:] if node.name == "dynamic_update_slice" else node.inputs[1:2]


def update_axes(node: Node) -> dict[int, int]:
    """For each axis of the array that the update has too, the update's axis."""
    rank = len(node.output.shape)
    if node.name == "dynamic_update_slice":
        return {axis: axis for axis in range(rank)}
    numbers = node.params["dimension_numbers"]
    kept = other_axes(rank, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    scattered = other_axes(len(node.inputs[2].shape), numbers.update_window_dims)
    batch = permuted(scattered, numbers.scatter_indices_batching_dims)
    pairs = zip(
        (*kept, *numbers.operand_batching_dims), (*numbers.update_window_dims, *batch), strict=True
    )
    return dict(sorted(pairs))


def window_shape(node: Node) -> Shape:
    update, axes = node.inputs[update_position(node)], update_axes(node)
    return tuple(update.shape[axes[a]] if a in axes else 1 for a in range(len(node.output.shape)))


def windows_of(node: Node, indices: Sequence[Array]) -> Windows:
    shape, window, own = node.output.shape, window_shape(node), update_axes(node)
    update = node.inputs[update_position(node)].shape
    counted = other_axes(len(update), tuple(own.values()))
    count = math.prod(permuted(update, counted))
    if node.name == "dynamic_update_slice":
        leading, columns, clamps = (1,) * (1 + len(shape)), dict(enumerate(indices)), True
    else:
        leading, columns = _scattered_starts(node, indices[0], count)
        clamps = node.params["mode"] == lax.GatherScatterMode.CLIP

    starts = {}
    for axis, (size, width) in enumerate(zip(shape, window, strict=True)):
        if axis in columns and not clamps:
            starts[axis] = _clamped(columns[axis], -1, size)
        elif width != size:
            starts[axis] = _clamped(columns.get(axis, 0), 0, size - width)
    stacked = [jnp.broadcast_to(each, leading)[..., None] for each in starts.values()]
    joined = jnp.concatenate(stacked, -1) if stacked else jnp.zeros((*leading, 0), jnp.int32)
    return Windows((*counted, *own.values()), (count, *window), joined, tuple(starts), clamps)


def _scattered_starts(node: Node, indices: Array, count: int) -> tuple[Shape, dict[int, Array]]:
    """The shape of one column of `WriteArgs.starts`, and the column of each indexed axis."""
    numbers, shape = node.params["dimension_numbers"], node.output.shape
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    paired = [batch[axis] for axis in sorted(batch)]
    last = indices.ndim - 1
    leading = (count, *(size if axis in batch else 1 for axis, size in enumerate(shape)))
    ordered = lax.transpose(indices, (*other_axes(last, paired), *paired, last))
    axes = numbers.scatter_dims_to_operand_dims
    return leading, {axis: ordered[..., i].reshape(leading) for i, axis in enumerate(axes)}


def _clamped(index: Any, low: int, high: Any) -> Array:
    """In int32, from any integer dtype."""
    index = jnp.asarray(index)
    if index.dtype.itemsize < 4:
        index = index.astype(jnp.int32)
    low = max(low, jnp.iinfo(index.dtype).min)
    first, last = (jnp.asarray(each, index.dtype) for each in (low, high))
    return lax.clamp(first, index, last).astype(jnp.int32)
