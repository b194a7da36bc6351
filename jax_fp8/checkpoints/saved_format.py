"""The layout that `save` writes. Every version must stay readable: see docs/checkpoints.md."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8 import formats
from jax_fp8.array import Fp8Array, cache_form, from_stored, stored_order
from jax_fp8.blocks import permuted
from jax_fp8.checkpoints.container import DTYPES, Header, Tensor
from jax_fp8.checkpoints.scaled import Scaled

VERSION = 1
VERSION_KEY = "jax_fp8.version"
_ARRAYS_KEY = "jax_fp8.arrays"
_DTYPE_NAMES = {dtype.name for dtype in DTYPES.values()}


def encode(arrays: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The file's tensors and metadata."""
    tensors: dict[str, np.ndarray] = {}
    records: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"a name must be a string other than '__metadata__'; got {name!r}")
        if not isinstance(array, Fp8Array):
            tensors[name] = _on_host(name, array)
            continue
        scale_name = f"{name}.fp8_scale"
        while scale_name in arrays or scale_name in tensors:
            scale_name += "_"
        order = stored_order(array)
        block = None if array.block is None else permuted(array.block, order)
        try:
            # A tree operation may have left leaves that `load` would refuse.
            data, scale = jax.tree.leaves(array)
            data, scale = jax.tree.leaves(from_stored(data, scale, block, order, array.dtype))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot save {name!r}: {error}") from None
        tensors[name], tensors[scale_name] = _on_host(name, data), _on_host(name, scale)
        records[name] = {
            "scale": scale_name,
            "block": block,
            "order": order,
            "dtype": array.dtype.name,
        }
        if cache_form(array) is not None:
            records[name]["cache"] = True
    # transformers refuses a file whose metadata names no framework.
    metadata = {"format": "pt", VERSION_KEY: str(VERSION), _ARRAYS_KEY: json.dumps(records)}
    return tensors, metadata


def _on_host(name: str, array: Any) -> np.ndarray:
    if not isinstance(array, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"save takes a flat dict of arrays and Fp8Arrays; {name!r} is a {type(array).__name__}"
        )
    if array.dtype.name not in _DTYPE_NAMES:
        raise TypeError(f"{name!r} has dtype {array.dtype}, which safetensors cannot hold")
    # safetensors writes from the data pointer, whatever the strides.
    return np.asarray(array, order="C")


def plan(header: Header) -> dict[str, Tensor | Scaled]:
    version = header.metadata[VERSION_KEY]
    if version != str(VERSION):
        raise ValueError(
            f"{header.file} has format version {version}, and this jax_fp8 reads up to version "
            f"{VERSION}; upgrade jax_fp8"
        )
    entries: dict[str, Tensor | Scaled] = dict(header.tensors)
    try:
        for name, record in json.loads(header.metadata[_ARRAYS_KEY]).items():
            entries[name] = Scaled(
                header.tensors[name],
                header.tensors[record["scale"]],
                None if record["block"] is None else tuple(record["block"]),
                tuple(record["order"]),
                formats.checked(record["dtype"], formats.WIDE, "dtype"),
                record.get("cache") is True,
            )
            del entries[record["scale"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the metadata of {header.file} does not describe its tensors: {error!r}"
        ) from None
    return entries
