"""Grouped products as batched ones, for devices whose own multiplies every row by every expert.

Each group's rows are cut into tiles of one length. Every expert multiplies its first tile, and so
is read where it lies. Tiles past the first, which only crowded experts have, come afterwards.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.blocks import replaced
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.vector_product import vector_products

# Takes [tiles, rows, K] and [tiles, columns, K], and gives [tiles, rows, columns].
Multiply = Callable[[Operand, Operand], Array]

# A shorter tile saves no time, since reading its expert takes longer than multiplying.
_SHORTEST_TILE = 48
# Copying an expert for a later tile takes as long as multiplying this many rows by it.
_ROWS_FOR_A_COPY = 640


def _tile_length(rows: int, experts: int, *, copies_experts: bool) -> int:
    """First tiles hold at most 1.5 times the rows, and later ones at most the rows once more."""
    mean = rows / experts
    length = 1.5 * mean
    if copies_experts:
        length = min(length, math.sqrt(_ROWS_FOR_A_COPY * mean))
    # FP8 tensor cores take multiples of 16.
    return min(max(int(length) // 16 * 16, _SHORTEST_TILE), rows)


class _Tiles(NamedTuple):
    rows: int
    length: int
    # Of each group's rows, and of its later tiles among all of those.
    starts: Array
    ends: Array
    later_starts: Array
    later_ends: Array

    @classmethod
    def of(cls, group_sizes: Array, rows: int, length: int) -> "_Tiles":
        ends = _group_ends(group_sizes, rows)
        sizes = jnp.diff(ends, prepend=0)
        later = jnp.maximum(sizes - 1, 0) // length
        later_ends = jnp.cumsum(later)
        return cls(rows, length, ends - sizes, ends, later_ends - later, later_ends)

    @property
    def most_later(self) -> int:
        return (self.rows - 1) // self.length

    def later(self, numbers: Array) -> tuple[Array, Array]:
        """The group and the first row of these later tiles."""
        groups = _group_of(numbers, self.later_ends)
        return groups, self.starts[groups] + (numbers - self.later_starts[groups] + 1) * self.length

    def row_numbers(self, starts: Array) -> Array:
        return starts[:, None] + jnp.arange(self.length, dtype=np.int32)


def _group_ends(group_sizes: Array, rows: int) -> Array:
    return jnp.minimum(jnp.cumsum(jnp.clip(group_sizes, 0, rows)), rows)


def _group_of(numbers: Array, ends: Array) -> Array:
    """A number past the last group counts as its."""
    return (numbers[:, None] >= ends[:-1]).sum(axis=1, dtype=np.int32)


def _entries(x: Operand, numbers: Array) -> Operand:
    """Those of the operand's first axis, with their scales."""
    x, (axis,) = x.taken(), x.stored_axes([0])
    # As bytes, since XLA would move FP8 as f16.
    x = x.as_bytes()
    data = jnp.take(x.data, numbers, axis, mode="clip")
    if x.scale is None or not x.scale_varies_along([0]):
        return x.replace(data=data, block=replaced(x.block, axis, None))
    scale = jnp.take(x.scale, numbers // (x.block[axis] or 1), axis, mode="clip")
    return x.replace(data=data, scale=scale, block=replaced(x.block, axis, 1))


def rows_by_experts(
    device: Device, multiply: Multiply, x: Operand, experts: Operand, group_sizes: Array
) -> Array:
    """[rows, K] by [experts, columns, K]. Rows past the last group give zeros."""
    (rows, k), count = x.shape, experts.shape[0]
    numbers, ends = jnp.arange(rows, dtype=np.int32), _group_ends(group_sizes, rows)
    groups, is_live = _group_of(numbers, ends), numbers[:, None] < ends[-1]
    if rows < count:
        # XLA makes the look-up part of the sum, so only the chosen experts are read.
        product = vector_products(device, x.widened()[:, None], _entries(experts, groups))[:, 0]
        return jnp.where(is_live, product, 0)

    tiles = _Tiles.of(group_sizes, rows, _tile_length(rows, count, copies_experts=True))

    def products(starts: Array, weights: Operand) -> Array:
        """A tile runs on into the next group's rows, whose results are not used."""
        tiled = _entries(x, tiles.row_numbers(starts).ravel())
        return lax.collapse(multiply(tiled.reshape((len(starts), tiles.length, k)), weights), 0, 2)

    place = numbers - tiles.starts[groups]
    first = products(tiles.starts, experts)
    product = jnp.take(first, groups * tiles.length + place, 0, mode="clip")
    if tiles.most_later:
        owners, starts = tiles.later(jnp.arange(tiles.most_later, dtype=np.int32))
        later = products(starts, _entries(experts, owners))
        at = (tiles.later_starts[groups] - 1) * tiles.length + place
        is_first = place[:, None] < tiles.length
        product = jnp.where(is_first, product, jnp.take(later, at, 0, mode="clip"))
    return jnp.where(is_live, product, 0)


def along_rows(multiply: Multiply, matrices: Sequence[Array], group_sizes: Array) -> Array:
    """For each group, `lhs[rows].T @ rhs[rows]`."""
    rows, count = matrices[0].shape[0], group_sizes.shape[0]
    tiles = _Tiles.of(group_sizes, rows, _tile_length(rows, count, copies_experts=False))

    def products(starts: Array, ends: Array) -> Array:
        numbers = tiles.row_numbers(starts)

        def tiled(matrix: Array) -> Operand:
            # Zeros on both sides, since another group's row could hold a NaN.
            bits = lax.bitcast_convert_type(matrix, f"uint{8 * matrix.dtype.itemsize}")
            taken = jnp.take(bits, numbers, 0, mode="clip")
            own = jnp.where((numbers < ends[:, None])[..., None], taken, 0)
            return Operand.of(lax.bitcast_convert_type(own, matrix.dtype)).transpose((0, 2, 1))

        return multiply(*map(tiled, matrices))

    def add_later_tile(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """A group's sum runs in f32. Unlike a scatter's, its order is fixed."""
        results, total = state
        groups, starts = tiles.later(number[None])
        group = groups[0]
        total = jnp.where(number == tiles.later_starts[group], results[group].astype(F32), total)
        total += products(starts, tiles.ends[groups])[0].astype(F32)
        return lax.dynamic_update_index_in_dim(
            results, total.astype(results.dtype), group, 0
        ), total

    results = products(tiles.starts, tiles.ends)
    if not tiles.most_later:
        return results
    state = results, jnp.zeros(results.shape[1:], F32)
    return lax.fori_loop(np.int32(0), tiles.later_ends[-1], add_later_tile, state)[0]
