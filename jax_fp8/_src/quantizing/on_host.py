"""Arrays in NumPy, where a new shape costs no compilation."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.core.blocks import Block, Shape

_PIECE = 1 << 18


def codes_and_scales(q: Fp8Array) -> tuple[np.ndarray, np.ndarray]:
    """Views of the data and the scale."""
    on_host = jax.tree.map(np.asarray, q)
    return np.asarray(on_host.data), np.asarray(on_host.scale)


def spread(scales: np.ndarray, block: Block | None, shape: Shape) -> np.ndarray:
    """The scales in f32, so that they broadcast to `shape`."""
    scales = scales.astype(np.float32)
    for axis, size in enumerate(block or ()):
        if size is not None and 1 < scales.shape[axis] < shape[axis]:
            scales = scales.take(np.arange(shape[axis]) // size, axis)
    return scales


def values_of(q: Fp8Array) -> np.ndarray:
    """In f32."""
    codes, scales = codes_and_scales(q)
    table = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
    values = table[codes.view(np.uint8)] * spread(scales, q.block, q.shape)
    return values if q.offset is None else values + np.asarray(q.offset, np.float32)


def in_pieces(x: Any) -> Iterator[np.ndarray]:
    """The elements in double precision, a cache's worth at a time."""
    flat = (values_of(x) if is_fp8_array(x) else np.asarray(x)).reshape(-1)
    dtype = np.complex128 if np.iscomplexobj(flat) else np.float64
    return (flat[start : start + _PIECE].astype(dtype) for start in range(0, flat.size, _PIECE))


def in_rows(x: Any, axis: int) -> Iterator[np.ndarray]:
    """The same, as matrices of whole vectors along this axis."""
    rows = np.moveaxis(np.asarray(x), axis, -1).reshape(-1, x.shape[axis])
    count = max(_PIECE // rows.shape[1], 1)
    return (rows[start : start + count].astype(np.float64) for start in range(0, len(rows), count))
