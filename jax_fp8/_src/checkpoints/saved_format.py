"""The layout that `save` writes. Every version must stay readable: see docs/checkpoints.md."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, cache_form, held_by
from jax_fp8._src.array.layouts import memory_order
from jax_fp8._src.checkpoints import trees
from jax_fp8._src.checkpoints.container import DTYPES, Header, Tensor
from jax_fp8._src.checkpoints.entries import Entry, Scaled, Value
from jax_fp8._src.checkpoints.json_files import MALFORMED, parse
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.scale_checks import block_of_rank, check_fit, check_offset

# A file has the oldest version that holds it, so that the most releases read it. Version 2 adds
# trees, and 3 adds offsets and e3m4.
FLAT_VERSION, TREE_VERSION, NEWEST_VERSION = "1", "2", "3"
VERSION_KEY = "jax_fp8.version"
_ARRAYS_KEY = "jax_fp8.arrays"
_TREE_KEY = "jax_fp8.tree"
# safetensors has no tag for e3m4. Such tensors are bytes, and this lists their names.
_E3M4_KEY = "jax_fp8.e3m4"
_DTYPE_NAMES = {dtype.name for dtype in (*DTYPES.values(), formats.E3M4)}
_ARRAY_TYPES = (Fp8Array, jax.Array, np.ndarray, np.generic)
# transformers refuses a file whose metadata names no framework.
FRAMEWORK = {"format": "pt"}


def encode(tree: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The file's tensors and metadata."""
    if _is_flat(tree):
        if "__metadata__" in tree:
            raise TypeError("a name must be a string other than '__metadata__'")
        arrays, metadata = tree, {VERSION_KEY: FLAT_VERSION}
    else:
        if type(tree) in trees.VALUE_TYPES:
            raise TypeError(f"save takes a path and then a tree of arrays; got {tree!r}")
        leaves, structure = trees.named_leaves(tree)
        description = trees.describe(structure, iter(leaves.items()))
        arrays = {n: leaf for n, leaf in leaves.items() if type(leaf) not in trees.VALUE_TYPES}
        metadata = {VERSION_KEY: TREE_VERSION, _TREE_KEY: json.dumps(description)}

    tensors: dict[str, np.ndarray] = {}
    records: dict[str, dict[str, Any]] = {}

    def add(name: str, part: str, values: Any) -> str:
        free = f"{name}.fp8_{part}"
        while free in arrays or free in tensors:
            free += "_"
        tensors[free] = on_host(name, values)
        return free

    for name, array in arrays.items():
        if not isinstance(array, Fp8Array):
            tensors[name] = on_host(name, array)
            continue
        array = checked(name, array)
        # As it lies in memory, so that it is loaded so again.
        (codes, scale, *offset), encoding = array.tree_flatten()
        order = memory_order(codes)
        tensors[name] = on_host(name, np.asarray(codes).transpose(order)).view(encoding.format)
        records[name] = {
            "scale": add(name, "scale", np.asarray(scale).transpose(order)),
            "block": None if array.block is None else permuted(array.block, order),
            "order": order,
            "dtype": array.dtype.name,
        }
        if cache_form(array) is not None:
            records[name]["cache"] = True
        for leaf in offset:
            records[name]["offset"] = add(name, "offset", np.asarray(leaf).transpose(order))
            metadata[VERSION_KEY] = NEWEST_VERSION
    if untagged := [name for name, tensor in tensors.items() if tensor.dtype == formats.E3M4]:
        tensors |= {name: tensors[name].view(formats.BYTE) for name in untagged}
        metadata |= {VERSION_KEY: NEWEST_VERSION, _E3M4_KEY: json.dumps(untagged)}
    return tensors, {**FRAMEWORK, **metadata, _ARRAYS_KEY: json.dumps(records)}


def _is_flat(tree: Any) -> bool:
    if not isinstance(tree, Mapping) or trees.is_frozen_dict(type(tree)):
        return False
    return all(isinstance(k, str) and isinstance(v, _ARRAY_TYPES) for k, v in tree.items())


def checked(name: str, q: Fp8Array) -> Fp8Array:
    """A tree operation may have left leaves that `load` would refuse."""
    try:
        held_by(q).check()
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot save {name!r}: {error}") from None
    return q


def on_host(name: str, array: Any) -> np.ndarray:
    if not isinstance(array, _ARRAY_TYPES):
        raise TypeError(f"save takes a tree of arrays; {name!r} is a {type(array).__name__}")
    if array.dtype.name not in _DTYPE_NAMES:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        raise TypeError(
            f"{name!r} has dtype {array.dtype}, which safetensors cannot hold"
            + ("; save its jax.random.key_data" if is_key else "")
        )
    # safetensors writes from the data pointer, whatever the strides.
    return np.asarray(array, order="C")


def holds_tree(header: Header) -> bool:
    version = header.metadata.get(VERSION_KEY)
    return version == TREE_VERSION or (version == NEWEST_VERSION and _TREE_KEY in header.metadata)


def description(header: Header) -> Any:
    """Of a tree, in a header that `plan` has accepted."""
    return parse(header.metadata[_TREE_KEY])


def plan(header: Header) -> dict[str, Entry]:
    version = header.metadata[VERSION_KEY]
    if version not in (FLAT_VERSION, TREE_VERSION, NEWEST_VERSION):
        raise ValueError(
            f"{header.file} has format version {version}, and this jax_fp8 reads up to version "
            f"{NEWEST_VERSION}; upgrade jax_fp8"
        )
    try:
        tensors = _with_formats(header)
        entries: dict[str, Entry] = dict(tensors)
        for name, record in parse(header.metadata[_ARRAYS_KEY]).items():
            entries[name] = scaled = _scaled(tensors, name, record)
            for part in scaled.stored[1:]:
                del entries[part.name]
        return _tree_entries(description(header), entries) if holds_tree(header) else entries
    except MALFORMED as error:
        raise ValueError(
            f"the metadata of {header.file} does not describe its tensors: {error!r}"
        ) from None


def _with_formats(header: Header) -> dict[str, Tensor]:
    tensors = dict(header.tensors)
    for name in parse(header.metadata.get(_E3M4_KEY, "[]")):
        formats.checked(tensors[name].dtype, (formats.BYTE,), f"the dtype of {name!r}")
        tensors[name] = dataclasses.replace(tensors[name], dtype=formats.E3M4)
    return tensors


def _scaled(tensors: Mapping[str, Tensor], name: str, record: Mapping[str, Any]) -> Scaled:
    data, scale = tensors[name], tensors[record["scale"]]
    formats.checked(data.dtype, formats.FP8, f"the dtype of {name!r}")
    formats.checked(scale.dtype, formats.SCALES, f"the dtype of {scale.name!r}")
    rank, order = len(data.shape), tuple(record["order"])
    block = None if record["block"] is None else block_of_rank(record["block"], rank)
    check_fit(scale.shape, data.shape, block)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} is not an order of {rank} axes")
    dtype = formats.checked(record["dtype"], formats.WIDE, "dtype")
    is_cache = record.get("cache") is True
    if "offset" not in record:
        return Scaled((data, scale), data, scale, block, order, dtype, is_cache)
    offset = tensors[record["offset"]]
    formats.checked(offset.dtype, formats.WIDE, f"the dtype of {offset.name!r}")
    check_offset(offset.shape, data.shape)
    return Scaled((data, scale, offset), data, scale, block, order, dtype, is_cache, offset)


def _tree_entries(tree: Any, arrays: Mapping[str, Entry]) -> dict[str, Entry]:
    entries = {
        leaf["name"]: Value(leaf["value"]) if "value" in leaf else arrays[leaf["name"]]
        for leaf in trees.leaf_records(tree)
    }
    if unplaced := arrays.keys() - entries.keys():
        raise ValueError(f"the tree has no place for {min(unplaced)!r}")
    return entries
