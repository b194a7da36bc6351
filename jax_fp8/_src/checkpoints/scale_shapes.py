"""Which elements of a weight each value of its scale covers."""

import math
import re
from dataclasses import replace

import numpy as np

from jax_fp8._src.checkpoints import block_advice, layouts
from jax_fp8._src.checkpoints.config import MX, PER_COLUMN, PER_ROW, PER_TENSOR, Config
from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.entries import Readable
from jax_fp8._src.checkpoints.layouts import Layout, UnevenBlock
from jax_fp8._src.checkpoints.refusals import LayoutError, Remedy
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Block, Shape, broadcast_block, grid_shape

_DEEPSEEK: Block = (128, 128)
# Models that stack their experts as (expert, in, out).
_TRANSPOSED_EXPERTS = re.compile(r"llama4|gpt_oss")


def fit_scale(
    name: str, weight: Readable, scale: Tensor, config: Config, layout: Layout
) -> tuple[Readable, Block | None]:
    """The scale with the weight's rank, and its block, which is None if it broadcasts."""
    if scale.dtype == np.uint8 and scale.packed_type is None:
        scale = replace(scale, dtype=formats.E8M0)
    if scale.dtype not in formats.SCALES:
        raise LayoutError(f"the scale {scale} must be f32, bf16, f16 or E8M0")
    if scale.shape in ((), (1,)):
        return replace(scale, shape=(1,) * len(weight.shape)), None

    order = layout.scale_order
    if layout.block is not None:
        block = layouts.of_rank(layout.block, weight)
    elif order == layouts.TILED:
        block = layouts.of_rank(MX, weight)
    else:
        block = _settled_block(name, weight, scale, config, order)
    if order is None:
        grid = layouts.grid_of(weight.shape, block)
        _check_experts_order(weight, scale, config, grid)
        if layout.may_be_tiled:
            _check_not_tiled(scale, grid)
    values, even = layouts.as_even_grid(weight, scale, block, order)
    return values, even if set(even) - {1, None} else None


def _settled_block(
    name: str, weight: Readable, scale: Tensor, config: Config, order: str | None
) -> UnevenBlock:
    readings = _readings(name, weight.shape, scale, config, order)
    if len(readings) == 1:
        return readings[0]
    if readings:
        raise LayoutError(
            f"the scale {scale} could cover {weight} in blocks of any of {readings}",
            *map(block_advice.block_remedy, readings),
        )
    if block := _block_by_convention(name, weight.shape, scale, config):
        return block
    if None in config.blocks:
        cause = (
            f"the block size of {weight} is missing: its scale {scale} fits no published layout, "
            "and no config.json gives a weight_block_size"
        )
    else:
        blocks = " or ".join(map(str, config.blocks))
        cause = (
            f"the scale {scale} does not fit {weight} in blocks of {blocks}, "
            f"which {config.file} gives"
        )
    raise LayoutError(cause, *block_advice.remedies(weight, scale, config))


def _readings(
    name: str, shape: Shape, scale: Tensor, config: Config, order: str | None
) -> list[Block]:
    """The blocks that give this scale's shape, less those that mean the same as an earlier one."""
    may_be_transposed = order is not None or _is_modelopt_stack(shape, scale)
    distinct: dict[Block, Block] = {}
    for block in _candidates(name, shape, scale, config):
        grid = grid_shape(shape, block)
        spellings = _spellings(grid, block)
        if may_be_transposed:
            spellings += [layouts.transposed(grid), _modelopt_spelling(layouts.transposed(grid))]
        if scale.shape in spellings:
            meaning = tuple(None if n == 1 else size for n, size in zip(grid, block, strict=True))
            distinct.setdefault(meaning, block)
    return list(distinct.values())


def _candidates(name: str, shape: Shape, scale: Tensor, config: Config) -> list[Block]:
    if len(shape) < 2:
        return []
    stack = (1,) * (len(shape) - 2)
    blocks = [block for block in config.blocks if block is not None]
    if None in config.blocks:
        blocks += [PER_TENSOR, PER_ROW, _DEEPSEEK]
        if scale.dtype == formats.E8M0:
            blocks.append(MX)
        if name.endswith("gate_up_proj") and scale.shape == (shape[0], 2, 1):
            # transformers joins an expert's two matrices, and keeps the one scale of each.
            blocks.append((max(1, shape[-2] // 2), None))
    if stack and PER_ROW in blocks:
        # Llama 4 stacks its experts as (expert, in, out).
        blocks.append(PER_COLUMN)
    candidates = [stack + block for block in blocks]
    if stack and math.prod(scale.shape) == 1 and PER_TENSOR in blocks:
        candidates.append(broadcast_block((1,) * len(shape)))
    if len(stack) > 1 and PER_ROW in blocks:
        # A convolution's output channels.
        candidates.append((1,) + (None,) * (len(shape) - 1))
    return candidates


def _spellings(grid: Shape, block: Block) -> list[Shape]:
    """The shapes in which exporters write a grid of scales."""
    without_whole_axes = tuple(n for n, size in zip(grid, block, strict=True) if size is not None)
    return [grid, without_whole_axes, _modelopt_spelling(grid)]


def _modelopt_spelling(grid: Shape) -> Shape:
    return (*grid[:-1], 1, grid[-1], 1)


def _block_by_convention(
    name: str, shape: Shape, scale: Tensor, config: Config
) -> UnevenBlock | None:
    """Layouts of a matrix that no config states, but that an exporter's own rule settles."""
    if len(shape) != 2 or 0 in scale.shape:
        return None
    rows, columns = shape
    if scale.dtype == formats.E8M0 and scale.shape == grid_shape(shape, MX):
        return MX
    # Kohya's trainers view a weight as (rows, blocks, size), so no block is partial.
    is_kohya = scale.name.endswith("scale_weight") and len(scale.shape) == 3
    if is_kohya and scale.shape[::2] == (rows, 1) and columns % scale.shape[1] == 0:
        return 1, columns // scale.shape[1]
    # These two names stand for whole matrices one after another. Others interleave their heads.
    parts: Shape = ()
    if name.endswith("qkv_proj.weight"):
        parts = config.qkv_rows or ()
    elif name.endswith("gate_up_proj.weight"):
        parts = (rows // 2,) * 2
    if scale.shape == (len(parts),) and sum(parts) == rows:
        return parts, None
    return None


def _check_not_tiled(scale: Tensor, grid: Shape) -> None:
    if scale.dtype == formats.E8M0 and layouts.fits_tiles(scale, grid):
        raise LayoutError(
            f"the order of the scale {scale} is not settled: the file is ComfyUI's, which tiles "
            "MXFP8 scales, but no record says that this one is MXFP8",
            Remedy("ComfyUI runs it as MXFP8", "scale_order", repr(layouts.TILED)),
            Remedy("it lies in plain rows", "scale_order", repr(layouts.ROW_MAJOR)),
        )


def _is_modelopt_stack(shape: Shape, scale: Tensor) -> bool:
    return len(shape) == 3 and len(scale.shape) == 5 and scale.shape[2::2] == (1, 1)


def _check_experts_order(weight: Readable, scale: Tensor, config: Config, grid: Shape) -> None:
    """ModelOpt measures (in, out) experts transposed, and then reshapes the grid to encode them."""
    if not _is_modelopt_stack(weight.shape, scale) or 1 in grid[1:]:
        return
    if scale.shape != _modelopt_spelling(layouts.transposed(grid)):
        return
    is_square = grid[1] == grid[2]
    types = config.model_types
    if is_square and types and not any(map(_TRANSPOSED_EXPERTS.search, types)):
        return
    raise LayoutError(
        f"the order of the scale {scale} is not settled. For experts such as {weight}, ModelOpt "
        "measures the blocks of the transposed weight. Version 0.49 then encodes the weight by "
        "that grid without transposing it, which clips some blocks beyond repair, so export "
        "them again with a scale a channel or a tensor",
        Remedy("you accept what that version clipped", "scale_order", repr(layouts.ROW_MAJOR)),
        Remedy("the exporter did transpose the grid", "scale_order", repr(layouts.COLUMN_MAJOR)),
    )
