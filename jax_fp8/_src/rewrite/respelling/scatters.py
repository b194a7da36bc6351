"""Writes through a reshape, or of less than a vector, as writes of whole vectors in place."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.axes import Seen, View, flattened, new_view, unsplit
from jax_fp8._src.analysis.page_tables import index_columns
from jax_fp8._src.core.blocks import Shape, permuted, removed, replaced, reshape_groups
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.windows import (
    index_inputs,
    is_write,
    update_position,
    window_shape,
    windows_of,
)
from jax_fp8._src.rewrite.respelling.site import Site, Spelling

# For each axis that has one, the start of each window.
Starts = dict[int, Array]


def written(site: Site, node: Node) -> Spelling | None:
    numbers, form = node.params.get("dimension_numbers"), site.forms[node.inputs[0]]
    if form is None or not is_write(node) or (numbers and numbers.operand_batching_dims):
        return None
    if window_shape(node)[form.axis] == node.output.shape[form.axis]:
        return _through_reshape(site, node)
    if removed(window_shape(node), form.axis) == removed(node.output.shape, form.axis):
        return None  # A part of every vector, as when some channels are rotated, is arithmetic.
    if numbers is None or form.axis not in numbers.scatter_dims_to_operand_dims:
        return Spelling(functools.partial(_patch_vectors, node, form.axis), node.inputs)
    (indices,), column = index_inputs(node), numbers.scatter_dims_to_operand_dims.index(form.axis)
    view = (*new_view(indices.shape[:-1]), ())
    columns = index_columns(site.makers, Seen(indices, view))
    if not flattened(view) or (columns and not flattened(columns[column].view)):
        return Spelling(functools.partial(_patch_vectors, node, form.axis), node.inputs)
    if columns and not numbers.update_window_dims:
        return _by_elements(site, node, columns, column, view)
    return None


def _windows(node: Node, inputs: Sequence[Array]) -> tuple[Array, Starts, Array]:
    """The update as windows, their starts, and whether each fits. `inputs` follow the array."""
    position = update_position(node) - 1
    windows = windows_of(node, removed(inputs, position))
    columns = windows.starts.reshape(windows.shape[0], len(windows.axes))
    room = np.subtract(node.output.shape, windows.shape[1:])[list(windows.axes)]
    fits = ((columns >= 0) & (columns <= room.astype(np.int32))).all(-1)
    starts = {axis: columns[:, i] for i, axis in enumerate(windows.axes)}
    return windows.arrange(inputs[position]), starts, fits


def _corners(starts: Starts, fits: Array, rank: int) -> Array:
    """A start along every axis. A window that does not fit begins out of range."""
    zeros = jnp.zeros(fits.shape, np.int32)
    return jnp.where(fits[:, None], jnp.stack([starts.get(a, zeros) for a in range(rank)], -1), -1)


def _scatter(array: Array, windows: Array, starts: Starts, fits: Array) -> Array:
    axes = tuple(sorted(starts)) or (0,)
    corners = _corners(starts, fits, array.ndim)[:, axes]
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, windows.ndim)), (), axes)
    return lax.scatter(array, corners, windows, numbers, mode="drop")


def _patch_vectors(node: Node, axis: int, array: Array, *inputs: Array) -> Array:
    """Reads the vectors, replaces the same part of each, and writes them back."""
    parts, starts, fits = _windows(node, inputs)
    first = starts.pop(axis)[0]
    axes = tuple(sorted(starts))
    numbers = lax.GatherDimensionNumbers(tuple(range(1, parts.ndim)), (), axes)
    sizes = replaced(parts.shape[1:], axis, array.shape[axis])
    corners = _corners(starts, fits, array.ndim)[:, axes]
    old = lax.gather(array, corners, numbers, sizes, mode="clip")
    vectors = lax.dynamic_update_slice_in_dim(old, parts, first, axis + 1)
    return _scatter(array, vectors, starts, fits)


def _by_elements(
    site: Site, node: Node, columns: Sequence[Seen], column: int, view: View
) -> Spelling | None:
    """An index array for each axis, of which the vectors' counts along an axis of its own."""
    numbers, own = node.params["dimension_numbers"], flattened(columns[column].view)
    axis = numbers.scatter_dims_to_operand_dims[column]
    along = [i for i, group in enumerate(view) if unsplit(group) == own]
    others = {x for each in removed(columns, column) for x in flattened(each.view)}
    counts = site.known(columns[column].var)
    if len(along) != 1 or not others.isdisjoint(own) or counts is None:
        return None
    if not np.array_equal(np.ravel(counts), np.arange(node.output.shape[axis])):
        return None
    by_vectors = numbers._replace(
        update_window_dims=tuple(along),
        inserted_window_dims=tuple(a for a in numbers.inserted_window_dims if a != axis),
        scatter_dims_to_operand_dims=removed(numbers.scatter_dims_to_operand_dims, column),
    )

    def write(array: Array, indices: Array, update: Array) -> Array:
        starts = jnp.delete(lax.index_in_dim(indices, 0, along[0], keepdims=False), column, -1)
        return lax.scatter(array, starts, update, by_vectors, mode=node.params["mode"])

    return Spelling(write, node.inputs)


def _through_reshape(site: Site, node: Node) -> Spelling | None:
    """XLA copies an array whose reshaped view is written in place, as by a flat slot."""
    view, window = site.makers.get(node.inputs[0]), window_shape(node)
    if view is None or view.name != "reshape" or view.params["dimensions"] is not None:
        return None
    old, new = view.inputs[0].shape, node.output.shape
    groups = list(reshape_groups(old, new))
    # A window must be whole in each group of axes that are merged or split, or be one line of it.
    for _, targets in groups:
        is_cut = permuted(window, targets) != permuted(new, targets)
        if is_cut and math.prod(permuted(window, targets[:-1])) != 1:
            return None
    if not site.forms[view.inputs[0]] or view.output.uses != 1:
        return None
    return Spelling(functools.partial(_write_unviewed, node), [view.inputs[0], *node.inputs[1:]])


def _write_unviewed(node: Node, array: Array, *inputs: Array) -> Array:
    windows, given, fits = _windows(node, inputs)
    new, starts = node.output.shape, Starts()
    shape: Shape = (1,) * array.ndim
    for sources, targets in reshape_groups(array.shape, new):
        sizes, last = permuted(array.shape, sources), targets[-1]
        if not any(axis in given for axis in targets) or len(sources) == len(targets) == 1:
            widths = sizes if len(sources) > 1 or len(targets) > 1 else [windows.shape[last + 1]]
            starts |= {sources[0]: given[last]} if last in given else {}
            for axis, width in zip(sources, widths, strict=True):
                shape = replaced(shape, axis, width)
            continue
        # Each place of the window's line becomes a window of its own.
        width = windows.shape[last + 1]
        lines = jnp.moveaxis(windows, last + 1, 1)
        windows = lax.expand_dims(lines.reshape(-1, *lines.shape[2:]), [last + 1])
        given, starts = ({a: x.repeat(width) for a, x in each.items()} for each in (given, starts))
        steps, fits = jnp.tile(jnp.arange(width), len(fits)), fits.repeat(width)
        corner = tuple(given.get(axis, 0 * steps) for axis in targets)
        flat = jnp.ravel_multi_index(corner, permuted(new, targets), mode="clip") + steps
        starts |= zip(
            sources, (x.astype(np.int32) for x in jnp.unravel_index(flat, sizes)), strict=True
        )
    return _scatter(array, windows.reshape(-1, *shape), starts, fits).reshape(new)
