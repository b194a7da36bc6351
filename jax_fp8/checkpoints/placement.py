"""Where each array goes, and reading it to there with one tensor on the host at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from jax_fp8.array import Fp8Array, is_fp8_array
from jax_fp8.checkpoints import patterns, trees
from jax_fp8.checkpoints.entries import Entry, Readable, Scaled, Value
from jax_fp8.ops import sharding as leaf_shardings
from jax_fp8.storage import Memo, Storage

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
    if isinstance(placement, jax.Device):
        return make_single_device_sharding(placement)
    if not isinstance(placement, jax.P):
        raise TypeError(f"{placement!r} is not a sharding, a PartitionSpec, a device or None")
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        raise ValueError(f"{placement} needs a mesh: use jax.set_mesh, or pass a NamedSharding")
    return NamedSharding(mesh, placement)


def _checked(sharding: Sharding, tensor: Readable) -> Sharding:
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(tensor.shape):
        raise ValueError(f"it has too few axes for {sharding.spec}")
    sharding.shard_shape(tensor.shape)  # Raises if an axis does not divide among its devices.
    return sharding


def _of_leaves(entry: Readable | Scaled, placement: Any) -> Any:
    if not isinstance(entry, Scaled):
        return _checked(_concrete(placement), entry)
    leaves = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (entry.data, entry.scale)]
    abstract = _joined(entry, *leaves)
    if not is_fp8_array(placement):
        placement = leaf_shardings.shardings(abstract, _concrete(placement))
    elif _storage(placement) != _storage(abstract):
        raise ValueError(
            "its shardings were made for an Fp8Array with another block, order or dtype; "
            "pass those of the wide array"
        )
    if not is_fp8_array(placement):
        return placement
    placement = jax.tree.map(_concrete, placement)
    for sharding, tensor in zip(jax.tree.leaves(placement), (entry.data, entry.scale), strict=True):
        _checked(sharding, tensor)
    return placement


def _storage(q: Fp8Array) -> Storage:
    _, (storage, _) = q.tree_flatten()
    return storage


def _joined(entry: Scaled, data: Any, scale: Any) -> Fp8Array:
    """The plan has checked that the leaves fit. Doing so again is slow for many tensors."""
    storage = Storage.of(entry.block, entry.order, entry.dtype, entry.is_cache)
    return Fp8Array.tree_unflatten((storage, Memo(None)), (data, scale))


def read(entry: Entry, placement: Any) -> Any:
    if isinstance(entry, Value):
        return entry.value
    if not isinstance(entry, Scaled):
        return _read_tensor(entry, placement)
    if not is_fp8_array(placement):
        return _joined(
            entry, _read_tensor(entry.data, placement), _read_tensor(entry.scale, placement)
        )
    of_data, of_scale = jax.tree.leaves(placement)
    q = _joined(entry, _read_tensor(entry.data, of_data), _read_tensor(entry.scale, of_scale))
    # Nothing moves. The array learns that its logical axes were meant, as `shard_map` must know.
    return jax.device_put(q, placement)


def _read_tensor(tensor: Readable, sharding: Sharding | None) -> jax.Array | np.ndarray:
    values = tensor.read()
    if jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype:
        return values  # JAX would narrow it.
    if sharding is None:
        array = jax.device_put(values, may_alias=True)
    else:
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    # Waiting frees each host buffer before the next is read, where the device is not the CPU.
    return jax.block_until_ready(array)
