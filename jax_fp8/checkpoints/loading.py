"""`load`: plan from the headers alone, so that errors come early, and then read."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_fp8 import formats
from jax_fp8.array import Fp8Array, from_stored
from jax_fp8.checkpoints import published, saved_format
from jax_fp8.checkpoints.container import Tensor
from jax_fp8.checkpoints.extras import require
from jax_fp8.checkpoints.hub import local_path
from jax_fp8.checkpoints.scaled import Scaled
from jax_fp8.checkpoints.shards import read_headers

_SECONDS_BEFORE_PROGRESS_BAR = 2.0


def load(path: str | os.PathLike[str], dtype: DTypeLike | None = None) -> dict[str, Any]:
    """Reads a safetensors file, an index, a folder or a Hugging Face name into a flat dict.

    An FP8 weight and its scale become one `Fp8Array` under the weight's name. It stands for
    `dtype`, else the dtype that the file or the config gives, else bf16. Every other tensor keeps
    its name and its dtype; 64-bit ones are NumPy arrays unless JAX has 64-bit types enabled.
    """
    wide = None if dtype is None else formats.checked(dtype, formats.WIDE, "dtype")
    entries = _plan(local_path(path))
    arrays = {}
    with require("tqdm.auto").tqdm(
        desc="Loading",
        total=sum(entry.nbytes for entry in entries.values()),
        unit="B",
        unit_scale=True,
        delay=_SECONDS_BEFORE_PROGRESS_BAR,
    ) as progress:
        for name, entry in entries.items():
            arrays[name] = _read(entry) if isinstance(entry, Tensor) else _read_scaled(entry, wide)
            progress.update(entry.nbytes)
    return arrays


def _plan(source: Path) -> dict[str, Tensor | Scaled]:
    entries: dict[str, Tensor | Scaled] = {}
    foreign: dict[str, Tensor] = {}
    for header in read_headers(source):
        if saved_format.VERSION_KEY in header.metadata:
            entries |= saved_format.plan(header)
        else:
            foreign |= header.tensors
    if foreign:
        entries |= published.plan(foreign, source if source.is_dir() else source.parent)
    return entries


def _read(tensor: Tensor) -> jax.Array | np.ndarray:
    values = tensor.read()
    if jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype:
        return values  # JAX would narrow it.
    # Waiting frees each host buffer before the next is read, where the device is not the CPU.
    return jax.block_until_ready(jax.device_put(values, may_alias=True))


def _read_scaled(entry: Scaled, dtype: np.dtype | None) -> Fp8Array:
    data, scale = _read(entry.data), _read(entry.scale)
    try:
        wide = dtype or entry.dtype
        return from_stored(data, scale, entry.block, entry.order, wide, entry.is_cache)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {entry.data}: {error}") from None
