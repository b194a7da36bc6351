"""Turns a wide model's shardings into those of its FP8 leaves."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.array.layouts import keeping_layout
from jax_fp8._src.core import compat


def shardings(params8: Any, wide_shardings: Any, *, mesh: Any = None) -> Any:
    """The shardings or specs that the wide model uses, as a tree that fits `params8`'s leaves.

    `wide_shardings` may be a prefix of the tree. The data is split as the wide array is. A scale
    or an offset follows where the shards are whole blocks, and is replicated elsewhere. For bare
    specs that depends on the mesh: `mesh`, or else the context's, or else the one that the array is
    on. A prepacked leaf that stays on its devices gets a `Format`, which keeps its layout.
    """

    def of_subtree(path: Any, wide: Any, subtree: Any) -> Any:
        def of_leaf(rest: Any, leaf: Any) -> Any:
            if not is_fp8_array(leaf):
                return wide
            return _of_array(leaf, wide, mesh, jax.tree_util.keystr((*path, *rest)))

        return jax.tree.map_with_path(of_leaf, subtree, is_leaf=is_fp8_array)

    def is_placement(x: Any) -> bool:
        return x is None or is_fp8_array(x)

    return jax.tree.map_with_path(of_subtree, wide_shardings, params8, is_leaf=is_placement)


def _of_array(q: Fp8Array, wide: Any, mesh: Any, name: str) -> Any:
    is_meshless = isinstance(wide, jax.sharding.Sharding) and not isinstance(wide, NamedSharding)
    if wide is None or isinstance(wide, jax.Device) or (is_meshless and wide.num_devices == 1):
        return _on_one_device(q, wide)
    if not isinstance(wide, NamedSharding | jax.P):
        raise TypeError(
            f"params8{name} needs the wide array's NamedSharding or PartitionSpec; "
            f"got {type(wide).__name__}"
        )
    spec = wide.spec if isinstance(wide, NamedSharding) else wide
    if len(spec) > q.ndim:
        raise ValueError(f"params8{name} has shape {q.shape}, which is too few axes for {spec}")
    mesh = wide.mesh if isinstance(wide, NamedSharding) else _mesh_for(q, mesh)
    entries = compat.padded_spec(spec, q.ndim)
    unknown = {axis for entry in entries for axis in compat.mesh_axes(entry)} - set(mesh.axis_names)
    if unknown and not mesh.empty:
        raise ValueError(f"params8{name} has {spec}, but the mesh's axes are {mesh.axis_names}")

    (codes, scale, *offset), encoding = q.tree_flatten()
    scale_spec, block = [], q.block or (1,) * q.ndim
    for entry, length, scales, size in zip(entries, q.shape, scale.shape, block, strict=True):
        # Without a mesh, JAX will say so if whole blocks do not divide among the devices.
        count = 1 if mesh.empty else compat.shard_count(mesh, entry)
        follows = scales > 1 and size is not None and length % (size * count) == 0
        scale_spec.append(entry if follows else None)

    def placed(leaf: Any, entries: Any) -> Any:
        own = spec.update(partitions=tuple(entries))
        return own if isinstance(wide, jax.P) else keeping_layout(leaf, wide.update(spec=own))

    leaves = [placed(codes, entries), placed(scale, scale_spec)]
    for leaf in offset:
        sizes = zip(entries, leaf.shape, strict=True)
        leaves.append(placed(leaf, [None if size == 1 else entry for entry, size in sizes]))
    return Fp8Array.tree_unflatten(encoding, leaves)


def _on_one_device(q: Fp8Array, wide: Any) -> Any:
    if not isinstance(wide, jax.sharding.Sharding):
        return wide
    placed = jax.tree.map(lambda leaf: keeping_layout(leaf, wide), q)
    return wide if all(each is wide for each in jax.tree.leaves(placed)) else placed


def _mesh_for(q: Fp8Array, given: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh() if given is None else given
    return jax.typeof(jax.tree.leaves(q)[0]).sharding.mesh if mesh.empty else mesh
