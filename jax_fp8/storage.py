"""How an `Fp8Array`'s leaves are to be read, and whether a transformation has spoilt that.

JAX's transformations see only the leaves, whose axes are in stored order and may be cut into
blocks. Each array remembers its data's shape, so the next one made from its tree can tell which
axes were mapped, sharded or joined in between.
"""

import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_fp8 import compat
from jax_fp8.blocks import Block, Shape, other_axes, permuted, replaced, shard_of_blocks

_SPELLING_FOR_BLOCKS = (
    "Use q[...], jax_fp8.split or jax_fp8.concatenate. For shard_map, take in_specs from "
    "jax_fp8.shardings(params, specs), or put rewrite outside it."
)
_SPELLING_FOR_ORDER = (
    "Use q[...], jax_fp8.stack or jax_fp8.concatenate, and for shard_map "
    "jax_fp8.shardings(params, specs). To use its leaves, first store it in logical order with "
    "jax_fp8.prepack(q, ()), or pass prepack=False to quantize_params."
)


class Fault(NamedTuple):
    """Why the leaves no longer make an array. It is raised when the array is used."""

    message: str
    # The shape at which its blocks are whole again. None if the axes themselves are unknown.
    mended_at: Shape | None = None


class Memo:
    """What travels with a tree's structure without being part of it, so all memos are equal.

    `shard_map` tells nobody which specs it was given, but it compares their tree with the
    argument's just before it splits the leaves. That is when a memo from `shardings` is noted.
    """

    __slots__ = ("matched_spec", "shape", "spec")

    def __init__(self, shape: Shape | None, spec: tuple[Any, ...] | None = None) -> None:
        self.shape = shape
        # In a tree from `shardings`, the mesh axes of each stored axis.
        self.spec = spec
        self.matched_spec: tuple[Any, ...] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Memo):
            return False
        self.matched_spec, other.matched_spec = other.spec, self.spec
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Memo"


class Storage(NamedTuple):
    """The static part of the pytree.

    `block` and `order` describe the trailing stored axes, so leading ones can come and go.
    """

    block: Block | None
    order: tuple[int, ...]
    dtype: np.dtype
    fault: Fault | None = None

    @classmethod
    def of(cls, block: Block | None, order: tuple[int, ...], dtype: np.dtype) -> "Storage":
        """Leading entries that say nothing are dropped, so that equal arrays have equal trees."""
        while block and block[0] == 1:
            block = block[1:]
        while order and order[0] == 0:
            order = tuple(axis - 1 for axis in order[1:])
        return cls(block, order, dtype)

    def full_order(self, ndim: int) -> tuple[int, ...]:
        """The logical axis at each stored axis."""
        leading = ndim - len(self.order)
        return (*range(leading), *(leading + axis for axis in self.order))

    def full_block(self, ndim: int) -> Block | None:
        return None if self.block is None else ((1,) * ndim + self.block)[len(self.block) :]


def after_change(storage: Storage, memo: Memo, data: Any, scale: Any) -> tuple[Storage, Any]:
    """The storage and the scale of an array whose data no longer has the memo's shape."""
    old, new = memo.shape, data.shape
    # An exported function's results were symbolic, and that is no change.
    if old is None or compat.is_symbolic(old, new):
        return storage, scale
    if storage.fault is not None:
        return storage._replace(fault=None) if new == storage.fault.mended_at else storage, scale
    if len(new) != len(old):
        return _after_new_rank(storage, old, data), scale
    spec = memo.matched_spec
    if spec is not None and _is_shard(old, new, spec):
        return _local_blocks(storage, new, spec, scale)

    order, block = storage.full_order(len(new)), storage.full_block(len(new))
    for axis in range(len(new)):
        if new[axis] == old[axis]:
            continue
        if order[axis] != axis and spec is None:
            _warn(
                f"axis {axis} of an Fp8Array's leaves was sharded, sliced or joined, but it is "
                f"prepacked or transposed, so that is the array's axis {order[axis]}. "
                + _SPELLING_FOR_ORDER
            )
        if block is not None and (message := _cut_block(block[axis], old[axis], new[axis])):
            storage = storage._replace(fault=Fault(f"along axis {order[axis]}, {message}", old))
    return storage, scale


def _warn(message: str) -> None:
    # Past after_change, tree_unflatten and JAX's own function.
    warnings.warn(message, stacklevel=5)


def _cut_block(size: int | None, old: int, new: int) -> str | None:
    """Why an axis in blocks of `size` cannot go from one length to the other, if it cannot."""
    if size is None or max(old, new) <= size or (old % size == 0 and new % size == 0):
        return None
    change = f"an Fp8Array's leaves went from {old} to {new} elements in blocks of {size}"
    joined_after_partial_block = new > old and old % size != 0
    sharded = new < old and jax.sharding.get_abstract_mesh().manual_axes
    if joined_after_partial_block or sharded:
        return f"{change}, which puts elements under the wrong scales. {_SPELLING_FOR_BLOCKS}"
    _warn(f"{change}, which is right only if no block was cut through. {_SPELLING_FOR_BLOCKS}")
    return None


def _after_new_rank(storage: Storage, old: Shape, data: Any) -> Storage:
    order, block = storage.full_order(len(old)), storage.full_block(len(old))
    axis = compat.mapped_axis(data, old)
    if axis is not None and order[axis] == axis:
        kept = other_axes(len(old), [axis])
        order = tuple(each - (each > axis) for each in permuted(order, kept))
        return Storage.of(block and permuted(block, kept), order, storage.dtype)
    count = len(storage.order)
    if axis is None and (count == 0 or data.shape[-count:] == old[-count:]):
        return storage
    message = (
        "an axis of a prepacked or transposed Fp8Array was mapped, sliced away or added among its "
        f"stored axes, {order}; only its leading stack axes can be. {_SPELLING_FOR_ORDER}"
    )
    return storage._replace(fault=Fault(message))


def _is_shard(whole: Shape, local: Shape, spec: tuple[Any, ...]) -> bool:
    """Whether `local` is a device's part within the present `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    names = [compat.mesh_axes(entry) for entry in spec]
    if len(names) != len(whole) or not set().union(*names) <= set(mesh.manual_axes):
        return False
    counts = [math.prod(mesh.shape[name] for name in each) for each in names]
    return whole == tuple(n * count for n, count in zip(local, counts, strict=True))


def _local_blocks(
    storage: Storage, local: Shape, spec: tuple[Any, ...], scale: Array
) -> tuple[Storage, Array]:
    """Picks this device's part of a scale that was replicated because shards cut its blocks."""
    block = storage.full_block(len(local))
    if block is None:
        return storage, scale
    for axis, (size, length, entry) in enumerate(zip(block, local, spec, strict=True)):
        if size and entry and scale.shape[axis] > 1 and scale.shape[axis] * size != length:
            scale = shard_of_blocks(scale, axis, size, length, compat.mesh_axes(entry))
            block = replaced(block, axis, math.gcd(size, length))
    return Storage.of(block, storage.order, storage.dtype), scale
