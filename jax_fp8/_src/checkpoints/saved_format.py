"""The layout that `save` writes. Every version must stay readable: see docs/checkpoints.md."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, cache_form, held_by
from jax_fp8._src.array.layouts import memory_order
from jax_fp8._src.checkpoints import trees
from jax_fp8._src.checkpoints.container import DTYPES, Header
from jax_fp8._src.checkpoints.entries import Entry, Scaled, Value
from jax_fp8._src.checkpoints.json_files import MALFORMED, parse
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.scale_checks import block_of_rank, check_fit

# A flat dict is still written as version 1, which every release reads.
FLAT_VERSION, TREE_VERSION = "1", "2"
VERSION_KEY = "jax_fp8.version"
_ARRAYS_KEY = "jax_fp8.arrays"
_TREE_KEY = "jax_fp8.tree"
_DTYPE_NAMES = {dtype.name for dtype in DTYPES.values()}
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
    for name, array in arrays.items():
        if not isinstance(array, Fp8Array):
            tensors[name] = on_host(name, array)
            continue
        scale_name = f"{name}.fp8_scale"
        while scale_name in arrays or scale_name in tensors:
            scale_name += "_"
        array = checked(name, array)
        # As it lies in memory, so that it is loaded so again.
        (codes, scale), encoding = array.tree_flatten()
        order = memory_order(codes)
        tensors[name] = on_host(name, np.asarray(codes).transpose(order)).view(encoding.format)
        tensors[scale_name] = on_host(name, np.asarray(scale).transpose(order))
        records[name] = {
            "scale": scale_name,
            "block": None if array.block is None else permuted(array.block, order),
            "order": order,
            "dtype": array.dtype.name,
        }
        if cache_form(array) is not None:
            records[name]["cache"] = True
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
    return header.metadata.get(VERSION_KEY) == TREE_VERSION


def description(header: Header) -> Any:
    """Of a tree, in a header that `plan` has accepted."""
    return parse(header.metadata[_TREE_KEY])


def plan(header: Header) -> dict[str, Entry]:
    version = header.metadata[VERSION_KEY]
    if version not in (FLAT_VERSION, TREE_VERSION):
        raise ValueError(
            f"{header.file} has format version {version}, and this jax_fp8 reads up to version "
            f"{TREE_VERSION}; upgrade jax_fp8"
        )
    entries: dict[str, Entry] = dict(header.tensors)
    try:
        for name, record in parse(header.metadata[_ARRAYS_KEY]).items():
            entries[name] = _scaled(header, name, record)
            del entries[record["scale"]]
        return _tree_entries(description(header), entries) if holds_tree(header) else entries
    except MALFORMED as error:
        raise ValueError(
            f"the metadata of {header.file} does not describe its tensors: {error!r}"
        ) from None


def _scaled(header: Header, name: str, record: Mapping[str, Any]) -> Scaled:
    data, scale = header.tensors[name], header.tensors[record["scale"]]
    formats.checked(data.dtype, formats.FP8, f"the dtype of {name!r}")
    formats.checked(scale.dtype, formats.SCALES, f"the dtype of {scale.name!r}")
    rank, order = len(data.shape), tuple(record["order"])
    block = None if record["block"] is None else block_of_rank(record["block"], rank)
    check_fit(scale.shape, data.shape, block)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} is not an order of {rank} axes")
    dtype = formats.checked(record["dtype"], formats.WIDE, "dtype")
    return Scaled((data, scale), data, scale, block, order, dtype, record.get("cache") is True)


def _tree_entries(tree: Any, arrays: Mapping[str, Entry]) -> dict[str, Entry]:
    entries = {
        leaf["name"]: Value(leaf["value"]) if "value" in leaf else arrays[leaf["name"]]
        for leaf in trees.leaf_records(tree)
    }
    if unplaced := arrays.keys() - entries.keys():
        raise ValueError(f"the tree has no place for {min(unplaced)!r}")
    return entries
