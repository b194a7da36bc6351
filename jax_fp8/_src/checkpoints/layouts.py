"""How a weight's scales lie in a file, and how to read them as a grid of equal blocks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.entries import Derived, Readable
from jax_fp8._src.checkpoints.refusals import LayoutError, Remedy
from jax_fp8._src.core.blocks import Block, Shape, grid_shape
from jax_fp8._src.core.recipes import checked_block

# A block, in which an axis may list the size of each of its blocks.
UnevenBlock = tuple[int | tuple[int, ...] | None, ...]

ROW_MAJOR, COLUMN_MAJOR, TILED = SCALE_ORDERS = "row-major", "column-major", "tiled"
# cuBLAS takes block scales in tiles of 128 rows by 4 columns, with the rows in 4 runs of 32.
_TILE_ROWS, _TILE_COLUMNS, _RUN = 128, 4, 32


@dataclass(frozen=True)
class Layout:
    """What the file or the user states of one weight. None is what nobody stated."""

    block: UnevenBlock | None = None
    scale_order: str | None = None
    shape: Shape | None = None  # Without the stored weight's padding.
    dtype: np.dtype | None = None
    # Whether the file's exporter tiles block scales, which can then have their logical shape.
    may_be_tiled: bool = False
    # Whether a record says that the weight has a scale.
    is_scaled: bool = False


def checked_uneven_block(block: Any) -> UnevenBlock:
    if not isinstance(block, tuple | list):
        raise TypeError(f"a block has an int, None or a list of ints an axis; got {block!r}")
    return tuple(map(_checked_axis, block))


def _checked_axis(sizes: Any) -> Any:
    if not isinstance(sizes, tuple | list):
        return checked_block([sizes])[0]
    if not sizes or None in sizes:
        raise ValueError(f"a list of block sizes must hold one or more ints; got {sizes}")
    return checked_block(sizes)


def of_rank(block: UnevenBlock, weight: Readable) -> UnevenBlock:
    if len(block) > len(weight.shape):
        raise LayoutError(f"the block {block} has more axes than {weight}")
    block = (1,) * (len(weight.shape) - len(block)) + block
    for length, sizes in zip(weight.shape, block, strict=True):
        if isinstance(sizes, tuple) and sum(sizes) != length:
            raise LayoutError(f"the blocks of {weight} add up to {sum(sizes)}, and not to {length}")
    return block


def grid_of(shape: Shape, block: UnevenBlock) -> Shape:
    return tuple(
        len(sizes) if isinstance(sizes, tuple) else grid_shape((length,), (sizes,))[0]
        for length, sizes in zip(shape, block, strict=True)
    )


def transposed(grid: Shape) -> Shape:
    return (*grid[:-2], *reversed(grid[-2:]))


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def fits_tiles(scale: Tensor, grid: Shape) -> bool:
    return len(grid) == 2 and math.prod(scale.shape) == math.prod(_in_whole_tiles(grid))


def _in_whole_tiles(grid: Shape) -> Shape:
    down, across = grid_shape(grid, (_TILE_ROWS, _TILE_COLUMNS))
    return down * _TILE_ROWS, across * _TILE_COLUMNS


def _untiled(values: np.ndarray, grid: Shape) -> np.ndarray:
    rows, columns = _in_whole_tiles(grid)
    tiles = values.reshape(
        rows // _TILE_ROWS, columns // _TILE_COLUMNS, _RUN, _TILE_ROWS // _RUN, _TILE_COLUMNS
    )
    return tiles.transpose(0, 3, 2, 1, 4).reshape(rows, columns)[: grid[0], : grid[1]]


def _fits(scale: Tensor, grid: Shape, order: str | None) -> bool:
    if order == TILED:
        return fits_tiles(scale, grid)
    if order is None and len(scale.shape) == len(grid):
        return scale.shape == grid
    if order is None:
        return _squeezed(scale.shape) == _squeezed(grid)
    return math.prod(scale.shape) == math.prod(grid)


def _misfit(weight: Readable, scale: Tensor, block: UnevenBlock, order: str | None) -> LayoutError:
    grid = grid_of(weight.shape, block)
    remedies = [
        Remedy(f"the file holds that grid in {other} order", "scale_order", repr(other))
        for other in SCALE_ORDERS
        if _fits(scale, grid, other)
    ]
    return LayoutError(
        f"the scale {scale} does not fit {weight} in blocks of {block}, which make a grid of "
        f"{grid}" + (f" in {order} order" if order else ""),
        *remedies,
    )


def as_even_grid(
    weight: Readable, scale: Tensor, block: UnevenBlock, order: str | None
) -> tuple[Readable, Block]:
    """The scale in row-major order with the weight's rank, and the block that each value covers.

    Uneven blocks become smaller, equal ones that repeat their scale, so nothing is rounded.
    """
    grid = grid_of(weight.shape, block)
    if not _fits(scale, grid, order):
        raise _misfit(weight, scale, block, order)
    # The last block of an axis may be partial, so its size does not count.
    even = tuple(math.gcd(*b[:-1]) or None if isinstance(b, tuple) else b for b in block)
    if even == block and order in (None, ROW_MAJOR):
        return replace(scale, shape=grid), even

    def rearrange(values: np.ndarray) -> np.ndarray:
        if order == TILED:
            values = _untiled(values, grid)
        elif order == COLUMN_MAJOR and len(grid) >= 2:
            values = values.reshape(transposed(grid)).swapaxes(-1, -2)
        else:
            values = values.reshape(grid)
        for axis, (sizes, size) in enumerate(zip(block, even, strict=True)):
            if isinstance(sizes, tuple):
                values = values.repeat(grid_shape(sizes, (size,) * len(sizes)), axis)
        return values

    return Derived(scale, grid_shape(weight.shape, even), scale.dtype, rearrange), even


def unpadded(weight: Tensor, shape: Shape | None) -> Readable:
    if shape is None or shape == weight.shape:
        return weight
    return Derived(weight, shape, weight.dtype, lambda values: values[tuple(map(slice, shape))])
