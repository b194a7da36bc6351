"""The tensors of one safetensors file.

The `safetensors` library has no FP8 types for NumPy, and opens files only by path. So the header
and the tensors are read here, from one version of the file, into memory that JAX can adopt.
"""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints import json_files, limits
from jax_fp8._src.checkpoints.files import Version
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Shape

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
_LENGTH_BYTES = 8
_MOST_AXES = 64  # NumPy's.


def aligned_bytes(count: int) -> np.ndarray:
    padded = np.empty(count + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:count]


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where a tensor lies, and how to view its bytes."""

    name: str
    version: Version
    offset: int
    dtype: np.dtype
    shape: Shape
    # The file's name for a type that NumPy lacks, such as F4. The tensor is then its bytes.
    packed_type: str | None = None

    @property
    def file(self) -> Path:
        return self.version.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.packed_type or self.dtype}{list(self.shape)}, in {self.file})"

    def read(self) -> np.ndarray:
        buffer = aligned_bytes(self.nbytes)
        with self.version.reading(self.offset) as stream:
            if stream.readinto(buffer.data) != self.nbytes:
                raise ValueError(f"{self.file} was truncated while {self.name!r} was being read")
        return buffer.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Header:
    file: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_header(file: Path, keep_open: ExitStack | None = None) -> Header:
    version = Version(file, keep_open)
    with version.reading(0) as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        start = _LENGTH_BYTES + length
        if start > version.size:
            raise _not_safetensors(file, "its header would end past its end")
        limits.check(length, limits.HEADER_BYTES, "bytes of header", file)
        text = stream.read(length)
    # Counted in the text, since parsing a million records takes seconds.
    limits.check(text.count(b'"data_offsets"'), limits.TENSORS, "tensors", file)
    try:
        records = json_files.parse(text)
        metadata = records.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        tensors = [_tensor(name, record, version, start) for name, record in records.items()]
        tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
        _check_no_gaps(tensors, start, version.size)
    except json_files.MALFORMED as error:
        raise _not_safetensors(file, f"{type(error).__name__}: {error}") from None
    return Header(file, {tensor.name: tensor for tensor in tensors}, metadata)


def _not_safetensors(file: Path, cause: str) -> ValueError:
    return ValueError(
        f"{file} is truncated, or is not a safetensors file ({cause}). A pickled checkpoint "
        "or a Git LFS pointer cannot be loaded"
    )


def _tensor(name: str, record: Any, version: Version, start: int) -> Tensor:
    tag, shape, (first, end) = record["dtype"], tuple(record["shape"]), record["data_offsets"]
    if len(shape) > _MOST_AXES or not all(type(n) is int and n >= 0 for n in (*shape, first, end)):
        raise ValueError(f"the shape or the offsets of {name!r} are malformed")
    if tag in DTYPES:
        tensor = Tensor(name, version, start + first, DTYPES[tag], shape)
    else:
        tensor = Tensor(name, version, start + first, DTYPES["U8"], _in_bytes(shape, tag), tag)
    if tensor.nbytes != end - first:
        raise ValueError(f"{name!r} has {end - first} bytes, and its shape needs {tensor.nbytes}")
    return tensor


def _in_bytes(shape: Shape, tag: str) -> Shape:
    """A tag's first number is its width in bits. Rows are kept where each is whole bytes."""
    if not (width := re.search(r"\d+", tag)):
        raise ValueError(f"the dtype {tag!r} is unknown")
    bits = int(width[0])
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    return (math.prod(shape) * bits // 8,)


def _check_no_gaps(tensors: list[Tensor], start: int, size: int) -> None:
    """The format has each byte after the header in exactly one tensor."""
    for tensor in tensors:
        if tensor.offset != start:
            raise ValueError(f"{tensor.name!r} does not begin where the tensor before it ends")
        start += tensor.nbytes
    if start != size:
        raise ValueError(f"it has {size} bytes, and its header describes {start}")
