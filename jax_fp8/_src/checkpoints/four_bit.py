"""MXFP4 and NVFP4 weights, read as FP8: every E2M1 value is an E4M3 value.

Two codes share a byte, the first in its low half. MXFP4 has an E8M0 scale for each 32 codes. NVFP4
has an E4M3 scale for each 16, and a second scale over those.
"""

import re
from dataclasses import replace

import numpy as np

from jax_fp8._src.checkpoints import layouts
from jax_fp8._src.checkpoints.config import Config
from jax_fp8._src.checkpoints.container import Tensor, aligned_bytes
from jax_fp8._src.checkpoints.entries import Derived, Readable, Scaled
from jax_fp8._src.checkpoints.layouts import Layout, transposed
from jax_fp8._src.checkpoints.pairing import Group
from jax_fp8._src.checkpoints.refusals import LayoutError, Remedy
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Shape

_MX_BLOCK, _NV_BLOCK = 32, 16
# gpt-oss's experts, under transformers' names and OpenAI's. Each block has an axis of its own.
_GPT_OSS = re.compile(r"(.*(?:_proj(?=_)|mlp[12]_weight(?=\.)))[._](blocks|scales)")

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_CODES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(formats.E4M3FN)
_BYTES = np.arange(256)
# The two E4M3 codes of each byte, as one word.
_PAIRS = np.stack([_CODES[_BYTES & 15], _CODES[_BYTES >> 4]], -1).view(np.uint16).ravel()
# NumPy widens indices to eight bytes, so a tensor is looked up this many at a time.
_PIECE = 1 << 16


def usual_name(tensor: Tensor) -> str | None:
    """The name that a part of an FP4 weight would have in FP8."""
    if tensor.dtype not in (np.uint8, formats.E8M0):
        return None
    if part := _GPT_OSS.fullmatch(tensor.name):
        return part[1] if part[2] == "blocks" else f"{part[1]}_scale"
    return tensor.name.removesuffix("_packed") if tensor.name.endswith("weight_packed") else None


def is_fp4(tensor: Tensor, config: Config) -> bool:
    """Bytes beside scales could as well be integers, so their shapes alone are not believed."""
    if tensor.packed_type is not None:
        return tensor.packed_type == "F4" and len(tensor.shape) >= 2
    if tensor.dtype not in (np.uint8, np.int8) or len(tensor.shape) < 2:
        return False
    is_weight = tensor.name.endswith(("weight", "weight_packed", "_proj"))
    return _is_gpt_oss(tensor) or (config.has_fp4 and is_weight)


def _is_gpt_oss(tensor: Tensor) -> bool:
    is_named = _GPT_OSS.fullmatch(tensor.name) is not None and tensor.name.endswith("blocks")
    return is_named and len(tensor.shape) >= 3 and tensor.shape[-1] == _MX_BLOCK // 2


def entry(group: Group, layout: Layout, dtype: np.dtype) -> Scaled:
    """Stored with the blocks along the last axis, whatever the logical order."""
    packed, scale = group.stored[0], group.scale
    assert scale is not None
    if scale.dtype == np.uint8 and scale.packed_type is None:
        scale = replace(scale, dtype=formats.E8M0)
    size = _block_size(packed, scale, group.second_scale)

    if _is_gpt_oss(packed):
        packed = replace(packed, shape=(*packed.shape[:-2], packed.shape[-2] * packed.shape[-1]))
    shape, axes = packed.shape, tuple(range(len(packed.shape)))
    block = (*(1 for _ in axes[1:]), size)
    grid: Readable
    # Llama 4 and gpt-oss have experts of (expert, in, out). ModelOpt packs them along `in` as they
    # lie, and transformers packs their transposes.
    if len(shape) == 3 and scale.shape == (shape[0], 2 * shape[1] / size, shape[2]):
        data, grid, order = _unpacked(_turned(packed)), _turned(scale), transposed(axes)
    else:
        data = _unpacked(packed)
        _check_order_is_known(scale, layouts.grid_of(data.shape, block), layout)
        grid, _ = layouts.as_even_grid(data, scale, block, layout.scale_order)
        order = transposed(axes) if packed.name.endswith("_proj_blocks") else axes
    if group.second_scale is not None:
        grid = _with_second_scale(grid, group.second_scale)
    return Scaled(group.stored, data, grid, block, order, dtype)


def _block_size(packed: Tensor, scale: Tensor, second: Tensor | None) -> int:
    if scale.dtype == formats.E8M0 and second is None:
        return _MX_BLOCK
    if scale.dtype == formats.E4M3FN and second is not None:
        return _NV_BLOCK
    has = f"the scale {scale} and " + ("no second scale" if second is None else str(second))
    raise LayoutError(
        f"{packed} is neither MXFP4, with E8M0 scales, nor NVFP4, with E4M3 scales and a second "
        f"scale over them: it has {has}"
    )


def _turned(tensor: Tensor) -> Derived:
    return Derived(tensor, transposed(tensor.shape), tensor.dtype, np.matrix_transpose)


def _unpacked(packed: Readable) -> Derived:
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])

    def unpack(values: np.ndarray) -> np.ndarray:
        flat = values.view(np.uint8).ravel()
        pairs = aligned_bytes(2 * flat.size).view(np.uint16)
        for start in range(0, flat.size, _PIECE):
            piece = slice(start, start + _PIECE)
            np.take(_PAIRS, flat[piece], out=pairs[piece], mode="clip")
        return pairs.view(formats.E4M3FN).reshape(shape)

    return Derived(packed, shape, formats.E4M3FN, unpack)


def _check_order_is_known(scale: Tensor, grid: Shape, layout: Layout) -> None:
    if layout.may_be_tiled and layout.scale_order is None and layouts.fits_tiles(scale, grid):
        raise LayoutError(
            f"the order of the scale {scale} is not settled: in a single file such as this, "
            "ModelOpt tiles the scales of FP4 on request, and leaves no record of it",
            Remedy(
                "it was exported with enable_swizzle_layout", "scale_order", repr(layouts.TILED)
            ),
            Remedy("it was not", "scale_order", repr(layouts.ROW_MAJOR)),
        )


def _with_second_scale(grid: Readable, second: Tensor) -> Derived:
    """ModelOpt's second scale multiplies, and compressed-tensors' divides. Either rounds once."""
    experts = grid.shape[:-2]
    fits = second.shape in ((), (1,), experts, (*experts, 1, 1))
    if not (fits and formats.is_wide(second.dtype)):
        raise LayoutError(f"the scale {second} must be one float, or one for each expert")
    apply = np.divide if second.name.endswith("_global_scale") else np.multiply

    def combine(first: np.ndarray) -> np.ndarray:
        factor = second.read().astype(np.float32)
        factor = factor.reshape((*experts, 1, 1) if factor.size != 1 else ())
        return apply(first.astype(np.float32), factor)

    return Derived(grid, grid.shape, formats.F32, combine)
