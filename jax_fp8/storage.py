"""How an `Fp8Array`'s leaves are to be read: the static part of its pytree."""

from typing import Any, NamedTuple

import numpy as np

from jax_fp8.blocks import Block, Shape, inserted, removed

# The mesh axes of each stored axis.
StoredSpec = tuple[Any, ...]


class Fault(NamedTuple):
    """Why the leaves no longer make an array. It is raised when the array is used."""

    message: str
    # The data's shape before the change. If that comes back, the change was undone.
    shape: Shape
    # Whether even the array's shape is unknown.
    hides_axes: bool = False


class Storage(NamedTuple):
    """`block` and `order` describe the trailing stored axes, so leading ones can come and go."""

    block: Block | None
    order: tuple[int, ...]
    dtype: np.dtype
    fault: Fault | None = None
    # Whether `rewrite` writes to it in place, as it does to what `quantize_cache` makes.
    is_cache: bool = False

    @classmethod
    def of(
        cls, block: Block | None, order: tuple[int, ...], dtype: np.dtype, is_cache: bool = False
    ) -> "Storage":
        """Leading entries that say nothing are dropped, so that equal arrays have equal trees."""
        while block and block[0] == 1:
            block = block[1:]
        while order and order[0] == 0:
            order = tuple(axis - 1 for axis in order[1:])
        return cls(block, order, dtype, is_cache=is_cache)

    @property
    def is_plain(self) -> bool:
        """Whether no axis is permuted or cut into blocks, so that any change is taken rightly."""
        return not self.order and set(self.block or ()) <= {1, None}

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise ValueError(self.fault.message)

    def full_order(self, ndim: int) -> tuple[int, ...]:
        """The logical axis at each stored axis."""
        leading = ndim - len(self.order)
        return (*range(leading), *(leading + axis for axis in self.order))

    def full_block(self, ndim: int) -> Block | None:
        return None if self.block is None else ((1,) * ndim + self.block)[len(self.block) :]

    def with_axis(self, axis: int, ndim: int) -> "Storage":
        """From `ndim` axes, with one more that has this place both logically and as stored."""
        order = [each + (each >= axis) for each in self.full_order(ndim)]
        block = self.full_block(ndim)
        grown = None if block is None else inserted(block, axis, 1)
        return Storage.of(grown, inserted(order, axis, axis), self.dtype, self.is_cache)

    def without_axis(self, axis: int, ndim: int) -> "Storage | None":
        """The reverse of that. None if this stored axis is another logical one."""
        order, block = self.full_order(ndim), self.full_block(ndim)
        if order[axis] != axis:
            return None
        order = tuple(each - (each > axis) for each in removed(order, axis))
        shrunk = None if block is None else removed(block, axis)
        return Storage.of(shrunk, order, self.dtype, self.is_cache)


class Memo:
    """What travels with a tree's structure without being part of it, so all memos are equal.

    It also overhears `shard_map`, which tells nobody its specs. That function flattens all of its
    arguments; flattens each again and compares it with its tree of specs; and then unflattens the
    shards. So specs that were compared since two flattenings in a row are the present call's.
    There are several if one array is passed several times.
    """

    __slots__ = ("_taken", "_was_just_compared", "compared_specs", "placement", "shape", "spec")

    def __init__(
        self,
        shape: Shape | None,
        *,
        spec: StoredSpec | None = None,
        placement: StoredSpec | None = None,
    ) -> None:
        self.shape = shape  # Of the data.
        self.spec = spec  # Of the data, in a tree from `shardings`.
        self.placement = placement  # On an explicit mesh, if it was chosen by logical axes.
        self.compared_specs: tuple[StoredSpec, ...] = ()
        self._was_just_compared, self._taken = False, 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Memo):
            return False
        for memo, spec in (self, other.spec), (other, self.spec):
            if spec is not None:
                memo.compared_specs += (spec,)
                memo._was_just_compared = True
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Memo"

    def note_flattening(self) -> None:
        if not self._was_just_compared:
            self.compared_specs, self._taken = (), 0
        self._was_just_compared = False

    def take_specs(self) -> set[StoredSpec]:
        """Those that may apply to the array being unflattened. Each comparison vouches for one."""
        if self._taken == len(self.compared_specs):
            return set()
        self._taken += 1
        return set(self.compared_specs)
