"""Blocks that would explain a scale's shape. They are offered to the user, and never assumed."""

import itertools
from collections.abc import Iterator

from jax_fp8._src.checkpoints.config import MX, Config
from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.entries import Readable
from jax_fp8._src.checkpoints.layouts import TILED, fits_tiles
from jax_fp8._src.checkpoints.refusals import Remedy
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Shape, grid_shape

_MOST_REMEDIES = 3
_MOST_SHARDS = 64
_USUAL_SIZE = 128


def block_remedy(block: object) -> Remedy:
    return Remedy(f"its blocks are {block}", "blocks", str(block))


def remedies(weight: Readable, scale: Tensor, config: Config) -> list[Remedy]:
    shape = weight.shape
    is_mx_matrix = scale.dtype == formats.E8M0 and len(shape) == 2
    if is_mx_matrix and fits_tiles(scale, grid_shape(shape, MX)):
        return [Remedy("it is MXFP8 in cuBLAS's padded tiles", "scale_order", repr(TILED))]
    if len(shape) == 2 and len(scale.shape) == 1 and scale.shape[0] not in shape:
        rows = ", ".join(f"rows_{part}" for part in range(min(scale.shape[0], 4)))
        rows += ", ..." if scale.shape[0] > 4 else ""
        condition = "it joins matrices that have one scale each"
        return [Remedy(condition, "blocks", f"([{rows}], None)")]

    stated = {size for block in config.blocks for size in block or () if size and size > 1}
    found = []
    for grid in _grids(shape, scale.shape):
        sizes = [_sizes(n, count, sorted(stated)) for n, count in zip(shape, grid, strict=True)]
        blocks = itertools.product(*sizes)
        found += [f"({', '.join(each)})" for each in itertools.islice(blocks, _MOST_REMEDIES)]
    if not found or len(shape) < 2:
        return [Remedy("you know its blocks", "blocks", "(rows, columns)")]
    return [block_remedy(block) for block in found[:_MOST_REMEDIES]]


def _grids(shape: Shape, stored: Shape) -> Iterator[Shape]:
    """The grids of the weight's rank that the scale's shape could spell."""
    if len(stored) == len(shape):
        yield stored
    elif stored[len(shape) :] == (1,):
        yield stored[:-1]
    elif len(stored) == len(shape) + 2 and stored[-3] == stored[-1] == 1:
        yield (*stored[:-3], stored[-2])
    elif len(stored) == len(shape) - 1:
        yield (*stored, 1)
        yield (*stored[:-1], 1, *stored[-1:])


def _sizes(length: int, count: int, stated: list[int]) -> list[str]:
    """Ways to cut an axis into `count` blocks, as Python."""
    if count == 1:
        return ["None"]
    if not 0 < count <= length:
        return []
    known = stated or [_USUAL_SIZE]
    if fitting := [str(size) for size in known if -(-length // size) == count]:
        return fitting
    # Each shard of a tensor-parallel model may have been quantized alone.
    ways = [
        f"([{size}] * {length // shards // size} + [{length // shards % size}]) * {shards}"
        for size in known
        for shards in range(2, _MOST_SHARDS + 1)
        if length % shards == 0
        and length // shards > size
        and -(-length // shards // size) * shards == count
    ]
    if length % count == 0:
        return [*ways, str(length // count)] if stated else [str(length // count), *ways]
    powers = (2**exponent for exponent in range(length.bit_length()))
    return [*ways, *(str(size) for size in powers if -(-length // size) == count)]
