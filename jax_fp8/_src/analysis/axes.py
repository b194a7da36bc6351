"""Follows axes back through the transposes, reshapes and broadcasts between two steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Shape, inverse, permuted
from jax_fp8._src.core.formats import FLOATS, is_one_of, is_wide
from jax_fp8._src.core.primitive_moves import RESHAPES
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import Trait, having

Makers = Mapping[Var, Node]
_IDLE = having(Trait.IDLE)


@dataclass(eq=False)
class Axis:
    """One index, wherever it appears. A reshape that cuts through it splits it for good."""

    size: int
    may_split: bool = True
    parts: tuple["Axis", ...] = ()


# For each axis of an array, the indices that make it up. An axis of size 1 has none.
View = tuple[tuple[Axis, ...], ...]


def new_view(shape: Shape) -> View:
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def unsplit(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The finest indices that these are made of so far."""
    return tuple(part for axis in axes for part in (unsplit(axis.parts) or (axis,)))


def flattened(view: View) -> tuple[Axis, ...]:
    return unsplit([axis for group in view for axis in group])


def _regrouped(view: View, shape: Shape) -> View | None:
    waiting, groups = list(reversed(flattened(view))), []
    for size in shape:
        group: list[Axis] = []
        while (missing := size // math.prod(axis.size for axis in group)) > 1:
            axis = waiting.pop()
            if missing % axis.size:
                if axis.size % missing or not axis.may_split:
                    return None
                axis.parts = Axis(missing), Axis(axis.size // missing)
                waiting.append(axis.parts[1])
                axis = axis.parts[0]
            group.append(axis)
        groups.append(tuple(group))
    return tuple(groups)


class Seen(NamedTuple):
    """A variable, and the indices along its axes."""

    var: Var
    view: View

    def key(self) -> Any:
        """Equal for the same elements under the same indices."""
        return self.var, tuple(map(unsplit, self.view))

    def input(self, node: Node, position: int) -> "Seen":
        """An input of the elementwise node that made it, which may broadcast."""
        var = node.inputs[position]
        sizes = zip(var.shape, self.view, strict=False)
        return Seen(var, tuple(() if size == 1 else group for size, group in sizes))

    def splits_shards(self) -> bool:
        """Whether an explicit mesh could not say where its finest indices lie."""
        aval = self.var.aval
        return any(
            group and unsplit(group)[0].size % compat.shard_count(aval.sharding.mesh, entry)
            for group, entry in zip(self.view, compat.partitions(aval), strict=True)
        )

    def arranged(self, x: Any, order: Sequence[Axis]) -> Any:
        """Its array or Operand with an axis for each of `order`, of size 1 if it lacks that one."""
        own = flattened(self.view)
        x = x.reshape(tuple(axis.size for axis in own))
        x = x.transpose(tuple(own.index(axis) for axis in order if axis in own))
        return x.reshape(tuple(axis.size if axis in own else 1 for axis in order))


def is_strided(cut: Node) -> bool:
    return any(stride != 1 for stride in cut.params["strides"] or ())


def origin(makers: Makers, seen: Seen, *, through_casts: bool = True) -> Seen:
    """The earliest variable that has the same elements. Roundings to bf16 and f16 are dropped."""
    while (node := makers.get(seen.var)) is not None:
        view = _view_before(node, seen.view, through_casts)
        if view is None:
            break
        seen = Seen(node.inputs[0], view)
    return seen


def made_by(makers: Makers, seen: Seen, *names: str) -> tuple[Node | None, Seen]:
    """Its origin, and the node that made that if it has one of these names."""
    seen = origin(makers, seen)
    node = makers.get(seen.var)
    return (node if node is not None and node.name in names else None), seen


def _view_before(node: Node, view: View, through_casts: bool) -> View | None:
    if node.name in _IDLE:
        return view
    if node.name == "convert_element_type":
        is_cast = is_wide(node.output.dtype) and is_one_of(node.inputs[0].dtype, FLOATS)
        return view if is_cast and through_casts else None
    if node.name == "transpose":
        return permuted(view, inverse(node.params["permutation"]))
    if node.name == "broadcast_in_dim":
        sizes = zip(node.inputs[0].shape, node.params["broadcast_dimensions"], strict=True)
        return tuple(() if size == 1 else view[axis] for size, axis in sizes)
    if node.name == "tile":
        pairs = zip(node.params["reps"], node.inputs[0].shape, strict=True)
        repeated = _regrouped(view, tuple(size for pair in pairs for size in pair))
        return None if repeated is None else repeated[1::2]
    if node.name == "squeeze" or (node.name in RESHAPES and node.params["dimensions"] is None):
        return _regrouped(view, node.inputs[0].shape)
    return None
