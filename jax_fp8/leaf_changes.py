"""Works out what a transformation did to an `Fp8Array`'s leaves, and whether that spoilt it.

JAX's transformations see only the leaves, whose axes are in stored order and may be cut into
blocks. Each array remembers its data's shape, so the next one made from its tree can tell which
axes were mapped, sharded or joined in between.
"""

import math
import warnings
import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_fp8 import compat, formats
from jax_fp8.blocks import Shape, grid_shape, removed, replaced, shard_of_blocks
from jax_fp8.storage import Fault, Memo, Storage, StoredSpec

_SPELLING_FOR_BLOCKS = (
    "Use q[...], jax_fp8.split or jax_fp8.concatenate. For shard_map, take in_specs from "
    "jax_fp8.shardings(params, specs), or put rewrite outside it."
)
_SPELLING_FOR_ORDER = (
    "Use q[...], jax_fp8.stack or jax_fp8.concatenate, or put rewrite outside the transformation. "
    "For shard_map, take in_specs from jax_fp8.shardings(params, specs). Or store it in logical "
    "order, with jax_fp8.prepack(q, ()) or quantize_params(..., prepack=False)."
)
_PASSED_TWICE = (
    "one Fp8Array was passed to shard_map twice, with different specs that cut its blocks. "
    "Pass jax.tree.map(lambda leaf: leaf, q) as one of them, which copies nothing."
)
LOST_AXIS = (
    "a permuted axis of a prepacked or transposed Fp8Array was mapped, sliced away or reshaped; "
    f"only its leading stack axes can be. {_SPELLING_FOR_ORDER}"
)

# Data that some array reads in this way. A tree that serves as a template may be given it.
_sound: weakref.WeakValueDictionary[tuple[int, Storage], Any] = weakref.WeakValueDictionary()


def new_memo(storage: Storage, data: Any, placement: StoredSpec | None = None) -> Memo:
    if not storage.is_plain and isinstance(data, jax.Array | np.ndarray):
        _sound[id(data), storage] = data
    return Memo(getattr(data, "shape", None), placement=placement)


def explicit_placement(data: Any) -> StoredSpec | None:
    if not isinstance(data, jax.Array):
        return None
    aval = jax.typeof(data)
    return compat.partitions(aval) if aval.sharding.mesh.explicit_axes else None


def read_leaves(storage: Storage, memo: Memo, data: Any, scale: Any) -> tuple[Storage, Memo, Any]:
    """The storage, the memo and the scale of an array that is unflattened from these leaves."""
    given = memo.take_specs()
    specs = given if given or memo.placement is None else {memo.placement}
    if not formats.is_fp8(getattr(data, "dtype", None)) or not hasattr(scale, "shape"):
        # Shardings, masks and the like. They pass on what is known of the real leaves.
        return storage, Memo(memo.shape, spec=memo.spec), scale
    old, new = memo.shape, data.shape
    if old == new:
        placement = explicit_placement(data) if specs else None
        return storage, new_memo(storage, data, placement if placement in specs else None), scale

    if old is None or compat.is_symbolic(old, new) or _sound.get((id(data), storage)) is data:
        pass  # A deserialized tree, an exported function's result, or a template.
    elif storage.fault is not None:
        storage = storage._replace(fault=None) if new == storage.fault.shape else storage
    elif len(new) != len(old):
        storage = _after_new_rank(storage, old, data, scale)
    elif fitting := [spec for spec in specs if _is_shard(old, new, spec)]:
        storage, scale = _local_blocks(storage, new, fitting, scale)
    else:
        # Leaving a shard_map by specs from `shardings`, the leaves grow along the axes meant.
        grew = math.prod(new) > math.prod(old)
        storage = _after_new_sizes(storage, old, new, order_is_known=bool(given) and grew)
    return storage, new_memo(storage, data), scale


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _after_new_sizes(storage: Storage, old: Shape, new: Shape, order_is_known: bool) -> Storage:
    order, block = storage.full_order(len(new)), storage.full_block(len(new))
    changed = [axis for axis in range(len(new)) if new[axis] != old[axis]]
    permuted = [axis for axis in changed if len(order) == len(new) and order[axis] != axis]
    if permuted and not order_is_known:
        _warn(
            f"axis {permuted[0]} of an Fp8Array's leaves was sharded, sliced, joined or moved, but "
            f"it is prepacked or transposed, so that is the array's axis {order[permuted[0]]}. "
            + _SPELLING_FOR_ORDER
        )
    # Leaves that were transposed keep their blocks whole.
    if block is None or sorted(old) == sorted(new):
        return storage
    for axis in changed:
        if message := _cut_block(block[axis], old[axis], new[axis]):
            return storage._replace(fault=Fault(message, old))
    return storage


def _cut_block(size: int | None, old: int, new: int) -> str | None:
    """Why an axis in blocks of `size` cannot go from one length to the other, if it cannot."""
    if size is None or max(old, new) <= size or (old % size == 0 and new % size == 0):
        return None
    change = f"an Fp8Array's leaves went from {old} to {new} elements in blocks of {size}"
    joined_after_partial_block = new > old and old % size != 0
    sharded = new > 0 and old % new == 0 and jax.sharding.get_abstract_mesh().manual_axes
    if joined_after_partial_block or (sharded and new < old):
        return f"{change}, which puts elements under the wrong scales. {_SPELLING_FOR_BLOCKS}"
    _warn(f"{change}, which is right only if no block was cut through. {_SPELLING_FOR_BLOCKS}")
    return None


def _after_new_rank(storage: Storage, old: Shape, data: Any, scale: Any) -> Storage:
    new, count = data.shape, len(storage.order)
    if len(old) < count:
        # It was refused by its rank alone, and may have all of its axes again.
        return storage
    readings = [each for each in _readings(storage, old, data) if _may_fit(each, data, scale)]
    if readings and readings[0] is not None:
        if any(each is None or each.order != readings[0].order for each in readings):
            _warn(
                f"a prepacked or transposed Fp8Array's leaves went from {old} to {new}. That is "
                "right if a leading axis was meant, but a permuted one is just as long. "
                + _SPELLING_FOR_ORDER
            )
        return readings[0]
    if len(new) < count:
        return storage
    if not readings and (count == 0 or new[-count:] == old[-count:]):
        return storage
    return storage._replace(fault=Fault(LOST_AXIS, old, hides_axes=True))


def _readings(storage: Storage, old: Shape, data: Any) -> list[Storage | None]:
    """The storage for each single axis that may have come or gone, from the first on."""
    new = data.shape
    if (mapped := compat.mapped_axis(data, old)) is not None:
        return [storage.without_axis(mapped, len(old))]
    added = [axis for axis in range(len(new)) if removed(new, axis) == old]
    dropped = [axis for axis in range(len(old)) if removed(old, axis) == new]
    return [
        *(storage.with_axis(axis, len(old)) for axis in added),
        *(storage.without_axis(axis, len(old)) for axis in dropped),
    ]


def _may_fit(storage: Storage | None, data: Any, scale: Any) -> bool:
    block = None if storage is None else storage.full_block(len(data.shape))
    return block is None or grid_shape(data.shape, block) == scale.shape


def _is_shard(whole: Shape, local: Shape, spec: StoredSpec) -> bool:
    """Whether `local` is a device's part within the present `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    names = [compat.mesh_axes(entry) for entry in spec]
    if len(names) != len(whole) or not set().union(*names) <= set(mesh.manual_axes):
        return False
    counts = [compat.shard_count(mesh, entry) for entry in spec]
    return whole == tuple(n * count for n, count in zip(local, counts, strict=True))


def _local_blocks(
    storage: Storage, local: Shape, specs: list[StoredSpec], scale: Array
) -> tuple[Storage, Array]:
    """Picks this device's part of a scale that was replicated because shards cut its blocks."""
    block, mesh = storage.full_block(len(local)), jax.sharding.get_abstract_mesh()
    if block is None:
        return storage, scale
    for axis, (size, length, entry) in enumerate(zip(block, local, specs[0], strict=True)):
        names = compat.mesh_axes(entry)
        if size is None or not names or scale.shape[axis] * size == length:
            continue
        whole = length * compat.shard_count(mesh, entry)
        if scale.shape[axis] != -(-whole // size):
            message = f"a shard_map split an Fp8Array's blocks. {_SPELLING_FOR_BLOCKS}"
            return storage._replace(fault=Fault(message, ())), scale
        if scale.shape[axis] > 1:
            if any(other[axis] != entry for other in specs):
                return storage._replace(fault=Fault(_PASSED_TWICE, ())), scale
            scale = shard_of_blocks(scale, axis, size, length, names)
            block = replaced(block, axis, math.gcd(size, length))
    return Storage.of(block, storage.order, storage.dtype, storage.is_cache), scale
