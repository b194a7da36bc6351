"""The tensors of one safetensors file.

`safetensors` parses and checks the header. Its NumPy loader has no FP8 types, and its byte-level
one copies the whole file twice, so each tensor is read here, into memory that JAX can adopt.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jax_fp8 import formats
from jax_fp8.blocks import Shape
from jax_fp8.checkpoints.extras import require

DTYPES: dict[str, np.dtype] = {
    "F8_E4M3": formats.E4M3FN,
    "F8_E5M2": formats.E5M2,
    "F8_E4M3FNUZ": formats.E4M3FNUZ,
    "F8_E5M2FNUZ": formats.E5M2FNUZ,
    "F8_E8M0": formats.E8M0,
    "BF16": formats.BF16,
    "BOOL": formats.BOOL,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

# XLA's CPU client copies a host buffer that is less aligned than this.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies, and how to view its bytes."""

    name: str
    file: Path
    offset: int
    dtype: np.dtype
    shape: Shape
    # The file's name for a type that NumPy lacks, such as F4. The tensor is then its bytes.
    packed_type: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.packed_type or self.dtype}{list(self.shape)}, in {self.file})"

    def read(self) -> np.ndarray:
        padded = np.empty(self.nbytes + _ALIGNMENT, np.uint8)
        buffer = padded[-padded.ctypes.data % _ALIGNMENT :][: self.nbytes]
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(buffer.data) != self.nbytes:
                raise ValueError(f"{self.file} was truncated while {self.name!r} was being read")
        return buffer.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Header:
    file: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_header(file: Path) -> Header:
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(file, "np", backend="pread") as opened:
            metadata = opened.metadata() or {}
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is truncated, or is not a safetensors file ({error}). A pickled checkpoint "
            "or a Git LFS pointer cannot be loaded"
        ) from None

    # The library has checked that the tensors follow each other without gaps up to the file's end.
    offset = file.stat().st_size
    tensors = []
    for name, tag, shape in reversed(entries):
        if tag in DTYPES:
            dtype, packed_type = DTYPES[tag], None
        else:
            dtype, packed_type, shape = DTYPES["U8"], tag, _shape_in_bytes(shape, tag)
        offset -= math.prod(shape) * dtype.itemsize
        tensors.append(Tensor(name, file, offset, dtype, shape, packed_type))
    return Header(file, {tensor.name: tensor for tensor in reversed(tensors)}, metadata)


def _shape_in_bytes(shape: Shape, tag: str) -> Shape:
    """A tag's first number is its width in bits. Rows are kept where each is whole bytes."""
    bits = int(re.findall(r"\d+", tag)[0])
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    return (math.prod(shape) * bits // 8,)
