"""Reads keys or values as pages that a gather takes from a pool."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jax_fp8._src.analysis.axes import Axis, Makers, Seen, flattened, new_view, origin, unsplit
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import other_axes, permuted
from jax_fp8._src.ir.graph import Node


class Paging(NamedTuple):
    """Position p is place p % size of the page that entry p // size of the table names."""

    # The pool's indexed axes lie side by side, and together number its pages.
    indexed: tuple[int, ...]
    # Those of them that have one index throughout the table, as a layer's number is.
    fixed: tuple[int, ...]
    pool: Seen
    page: Axis
    place: Axis
    # Without the last axis of the gather's indices, which has an index for each indexed axis.
    table: Seen
    entry: Axis
    # What an entry that is out of range reads: "clamp", "zeros" or "nan".
    stray: str


def find_paging(makers: Makers, vectors: Seen, position: Axis) -> Paging | None:
    """`vectors` is as early as it can be with the position in one piece."""
    cut = Axis(position.size)
    view = tuple(tuple(cut if x is position else x for x in unsplit(g)) for g in vectors.view)
    gathered = origin(makers, Seen(vectors.var, view))
    node = makers.get(gathered.var)
    if node is None or not _takes_pages(node) or (stray := _stray(node)) is None:
        return None
    pool, indices = node.inputs
    numbers = node.params["dimension_numbers"]
    indexed, parts = tuple(numbers.start_index_map), unsplit([cut])
    table = permuted(gathered.view, other_axes(len(gathered.view), numbers.offset_dims))
    kept = other_axes(len(pool.shape), numbers.collapsed_slice_dims)
    groups = dict(zip(kept, permuted(gathered.view, numbers.offset_dims), strict=True))

    page = Axis(int(np.prod(permuted(pool.shape, indexed))), may_split=False)
    groups[indexed[0]] = (page,)
    own = tuple(groups.get(axis, ()) for axis in range(len(pool.shape)))
    # A page may be one position, or a whole sequence.
    entry, place = (next((x for x in parts if x in flattened(v)), Axis(1)) for v in (table, own))
    if parts != tuple(axis for axis in (entry, place) if axis.size > 1):
        return None
    entry.may_split = place.may_split = False
    entries = Seen(indices, (*table, ()))
    fixed = fixed_axes(makers, node)
    return Paging(indexed, fixed, Seen(pool, own), page, place, entries, entry, stray)


def fixed_axes(makers: Makers, gather: Node) -> tuple[int, ...]:
    """Of several that it indexes, those that have the same index throughout."""
    indices, indexed = gather.inputs[1], gather.params["dimension_numbers"].start_index_map
    if compat.is_symbolic(indices.shape) or 0 in indices.shape:
        return ()
    columns = index_columns(makers, Seen(indices, (*new_view(indices.shape[:-1]), ())))
    return tuple(indexed[i] for i, column in enumerate(columns) if not flattened(column.view))


def index_columns(makers: Makers, indices: Seen) -> list[Seen]:
    """Each indexed axis's own indices, if they were joined."""
    join = makers.get(indices.var)
    while join and join.name in ("pvary", "convert_element_type"):
        join = makers.get(join.inputs[0])
    if join is None or join.name != "concatenate" or len(join.inputs) != indices.var.shape[-1]:
        return []
    is_by_column = join.params["dimension"] == len(indices.view) - 1
    return [_uncast(makers, Seen(var, indices.view)) for var in join.inputs if is_by_column]


def _uncast(makers: Makers, seen: Seen) -> Seen:
    """With 64-bit types, JAX narrows each index."""
    seen = origin(makers, seen)
    while (cast := makers.get(seen.var)) and cast.name == "convert_element_type":
        seen = origin(makers, seen.input(cast, 0))
    return seen


def _takes_pages(node: Node) -> bool:
    if node.name != "gather":
        return False
    (pool, indices), numbers = node.inputs, node.params["dimension_numbers"]
    indexed = tuple(numbers.start_index_map)
    if not indexed or numbers.operand_batching_dims or compat.is_symbolic(pool.shape):
        return False
    whole = tuple(1 if axis in indexed else size for axis, size in enumerate(pool.shape))
    is_split = any(permuted(compat.partitions(pool.aval), indexed)) or any(
        compat.partitions(indices.aval)[-2:]
    )
    return (
        indexed == tuple(range(indexed[0], indexed[0] + len(indexed)))
        and tuple(node.params["slice_sizes"]) == whole
        and np.can_cast(indices.dtype, np.int32)
        and not is_split
    )


def _stray(gather: Node) -> str | None:
    if gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return "clamp"
    fill = gather.params["fill_value"]
    return "nan" if fill != fill else "zeros" if fill == 0 else None
