"""How an `Fp8Array`'s leaves are to be read: the static part of its pytree.

JAX's transformations change the leaves and leave this as it is. So it says enough to tell, from the
leaves' shapes alone, whether each element is still under its own scale.
"""

import json
from typing import NamedTuple

import numpy as np

from jax_fp8._src.core import compat, formats
from jax_fp8._src.core.blocks import Block, Shape, broadcast_block, grid_shape

# For an axis whose length was symbolic, and so may end in a partial block of any length.
ANY_LENGTH = -1
# Version 1 described FP8 data in stored order.
TEXT_VERSION = 2


class Blocking(NamedTuple):
    """How the elements along one axis share scales."""

    size: int | None
    # The axis's length, if its last block is partial. No other length then has the same blocks.
    length: int | None = None

    @classmethod
    def of(cls, size: int | None, length: int) -> "Blocking":
        if size is None or length % size == 0:
            return cls(size)
        return cls(size, ANY_LENGTH if compat.is_symbolic([length]) else length)

    def fits(self, length: int, scales: int) -> bool:
        if (scales,) != grid_shape((length,), (self.size,)):
            return False
        if self.size in (None, 1) or self.length == ANY_LENGTH or compat.is_symbolic([length]):
            return True
        if self.length is None:
            return length % self.size == 0
        # Any part of a lone block is under that block's scale.
        return length == self.length or (self.length < self.size and scales == 1)


_EACH = Blocking(1)


class Encoding(NamedTuple):
    format: np.dtype  # Of the codes.
    # Of the trailing axes, so that leading ones can come and go. None if the scale broadcasts.
    blocking: tuple[Blocking, ...] | None
    dtype: np.dtype
    # Whether `rewrite` writes to it in place, as it does to what `quantize_cache` makes.
    is_cache: bool = False
    # Whether there is a third leaf.
    has_offset: bool = False

    @classmethod
    def of(
        cls,
        format: np.dtype,
        block: Block | None,
        shape: Shape,
        dtype: np.dtype,
        is_cache: bool = False,
        has_offset: bool = False,
    ) -> "Encoding":
        blocking = None if block is None else tuple(map(Blocking.of, block, shape))
        # Leading entries that say nothing are dropped, so that equal arrays have equal trees.
        while blocking and blocking[0] == _EACH:
            blocking = blocking[1:]
        return cls(format, blocking, dtype, is_cache, has_offset)

    def to_text(self) -> str:
        """For serializers that cannot carry Python objects."""
        fields = {
            "version": TEXT_VERSION,
            "format": self.format.name,
            "blocking": self.blocking,
            "dtype": self.dtype.name,
            "cache": self.is_cache,
            "offset": self.has_offset,
        }
        return json.dumps(fields)

    @classmethod
    def from_text(cls, text: str | bytes) -> "Encoding":
        fields = json.loads(text)
        if (version := fields["version"]) != TEXT_VERSION:
            raise ValueError(f"this Fp8Array was stored in format {version}; upgrade jax_fp8")
        entries = fields["blocking"]
        blocking = None if entries is None else tuple(Blocking(*each) for each in entries)
        format, dtype = np.dtype(fields["format"]), np.dtype(fields["dtype"])
        return cls(format, blocking, dtype, fields["cache"], fields["offset"])

    @property
    def leaf_names(self) -> tuple[str, ...]:
        """The pytree's keys. With the format among them, Orbax cannot read bytes as another's."""
        names = f"codes_{formats.short_name(self.format)}", "scales"
        return (*names, "offset") if self.has_offset else names

    def by_position(self, ndim: int) -> tuple[Blocking, ...] | None:
        """An entry for each axis, if none but leading ones came or went."""
        if self.blocking is None or len(self.blocking) > ndim:
            return None
        return (_EACH,) * (ndim - len(self.blocking)) + self.blocking

    def block_for(self, shape: Shape, grid: Shape) -> Block | None:
        """The block under which scales of shape `grid` fit codes of `shape`, if there is one."""
        if len(shape) != len(grid):
            return None
        if self.blocking is None:
            block = broadcast_block(grid)
            return block if grid == grid_shape(shape, block) else None
        blocking = self.by_position(len(shape))
        if blocking is None or not all(map(Blocking.fits, blocking, shape, grid)):
            blocking = _by_shape(self.blocking, shape, grid)
        return None if blocking is None else tuple(each.size for each in blocking)

    def describe_block(self) -> str:
        if self.blocking is None:
            return "a scale that broadcasts"
        lengths = [each.length for each in self.blocking if each.length not in (None, ANY_LENGTH)]
        partial = f", with a partial one at the end of {lengths} elements" if lengths else ""
        return f"blocks of {tuple(each.size for each in self.blocking)}{partial}"


def _by_shape(
    blocking: tuple[Blocking, ...], shape: Shape, grid: Shape
) -> tuple[Blocking, ...] | None:
    """Finds each entry's axis again, after `vmap` or `tree.map` has added, removed or moved others.

    An axis that is cut into blocks must still be there: no one index takes an element and its
    scale.
    """
    sized = [each for each in blocking if each.size not in (1, None)]
    whole = [each for each in blocking if each.size is None]
    found: dict[int, Blocking] = {}
    # An axis of one element fits almost any entry, so it is offered last.
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] == 1)
    for each in (*sized, *whole):
        fitting = (a for a in axes if a not in found and each.fits(shape[a], grid[a]))
        if (axis := next(fitting, None)) is not None:
            found[axis] = each
        elif each.size is not None:
            return None
        elif any(grid[a] == 1 for a, other in found.items() if other.size is not None):
            # The axis that passed for a lone block may be this one, and the blocked one gone.
            return None
    entries = tuple(found.get(axis, _EACH) for axis in range(len(shape)))
    return entries if all(map(Blocking.fits, entries, shape, grid)) else None
