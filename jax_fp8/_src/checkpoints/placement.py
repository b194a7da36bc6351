"""Where each array goes, and reading it to there with one tensor on the host at a time."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.array.fp8_array import Fp8Array, held_by, is_fp8_array
from jax_fp8._src.array.layouts import laid_out
from jax_fp8._src.checkpoints import patterns, trees
from jax_fp8._src.checkpoints.entries import Entry, Readable, Scaled, Value
from jax_fp8._src.core.blocks import inverse, permuted
from jax_fp8._src.core.formats import BYTE
from jax_fp8._src.ops import sharding as leaf_shardings

# A mesh is refused, but it is callable and must not pass for a function.
_PLACEMENT_TYPES = (Sharding, jax.P, jax.Device, jax.sharding.Mesh)


def plan(shardings: Any, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """For each array, shardings that fit its leaves, or None for the default device."""
    arrays = {name: entry for name, entry in entries.items() if not isinstance(entry, Value)}
    if shardings is None or isinstance(shardings, _PLACEMENT_TYPES) or is_fp8_array(shardings):
        given = dict.fromkeys(arrays, shardings)
    elif callable(shardings) and jax.tree.leaves(shardings) == [shardings]:
        given = {name: shardings(name, entry.shape) for name, entry in arrays.items()}
    else:
        given = _by_name(shardings, arrays)
    placements = {}
    for name, entry in arrays.items():
        try:
            placements[name] = None if given[name] is None else _of_leaves(entry, given[name])
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cannot place {name!r}, of shape {entry.shape}: {error}") from None
    return placements


def _by_name(shardings: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    """An array takes its own entry, or else its subtree's, or else the first pattern's."""
    leaves, _ = trees.named_leaves(shardings, lambda x: x is None or is_fp8_array(x))
    given = {}
    for name in names:
        path = name
        while path and path not in leaves:
            path = path.rpartition("/")[0]
        if path in leaves:
            given[name] = leaves[path]
    # JAX sorts a dict's keys, so the patterns' order comes from the dict itself.
    for pattern in shardings if isinstance(shardings, Mapping) else ():
        if isinstance(pattern, str) and pattern in leaves:
            for name in patterns.matching(pattern, names):
                given.setdefault(name, leaves[pattern])
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"shardings has nothing for {len(missing)} of the arrays, such as {missing[0]!r}. "
            "Add them, or in a dict, a last entry '*' for all others"
        )
    return given


def _concrete(placement: Any) -> Sharding:
    if isinstance(placement, Sharding):
        return placement
    if isinstance(placement, Format):
        return _concrete(placement.sharding)
    if isinstance(placement, jax.Device):
        return make_single_device_sharding(placement)
    if not isinstance(placement, jax.P):
        raise TypeError(f"{placement!r} is not a sharding, a PartitionSpec, a device or None")
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        raise ValueError(f"{placement} needs a mesh: use jax.set_mesh, or pass a NamedSharding")
    return NamedSharding(mesh, placement)


def _checked(sharding: Sharding, tensor: Any) -> Sharding:
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(tensor.shape):
        raise ValueError(f"it has too few axes for {sharding.spec}")
    sharding.shard_shape(tensor.shape)  # Raises if an axis does not divide among its devices.
    return sharding


def _of_leaves(entry: Readable | Scaled, placement: Any) -> Any:
    if not isinstance(entry, Scaled):
        return _checked(_concrete(placement), entry)
    axes = inverse(entry.order)
    rest = [jax.ShapeDtypeStruct(permuted(x.shape, axes), x.dtype) for x in entry.leaves[1:]]
    abstract = _joined(entry, [jax.ShapeDtypeStruct(entry.shape, BYTE), *rest])
    if not is_fp8_array(placement):
        placement = leaf_shardings.shardings(abstract, _concrete(placement))
    elif held_by(placement).encoding != held_by(abstract).encoding:
        raise ValueError(
            "its shardings were made for an Fp8Array with another format, block, dtype or offset; "
            "pass those of the wide array"
        )
    if not is_fp8_array(placement):
        return placement
    return jax.tree.map(lambda each, leaf: _checked(_concrete(each), leaf), placement, abstract)


def _joined(entry: Scaled, leaves: list[Any]) -> Fp8Array:
    """The plan has checked that the leaves fit. Doing so again is slow for many tensors."""
    block = entry.block and permuted(entry.block, inverse(entry.order))
    kind = entry.is_cache, entry.offset is not None
    encoding = Encoding.of(entry.data.dtype, block, entry.shape, entry.dtype, *kind)
    return Fp8Array.tree_unflatten(encoding, leaves)


def read(entry: Entry, placement: Any) -> Any:
    if isinstance(entry, Value):
        return entry.value
    if not isinstance(entry, Scaled):
        return _placed(entry.read(), placement)
    places = jax.tree.leaves(placement) if is_fp8_array(placement) else itertools.repeat(placement)
    leaves = []
    for stored, place in zip(entry.leaves, places, strict=False):
        values = stored.read().view(BYTE) if stored is entry.data else stored.read()
        placed = _placed(values.transpose(inverse(entry.order)), place)
        leaves.append(laid_out(placed, entry.order))
    return _joined(entry, leaves)


def _placed(values: np.ndarray, sharding: Sharding | None) -> jax.Array | np.ndarray:
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # JAX would narrow it.
    if sharding is None:
        array = jax.device_put(values, may_alias=True)
    else:
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    # Waiting frees each host buffer before the next is read, where the device is not the CPU.
    return jax.block_until_ready(array)
