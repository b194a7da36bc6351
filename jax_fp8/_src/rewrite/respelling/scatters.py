"""Writes through a reshape, or of less than a vector, as writes of whole vectors in place."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.axes import Seen, View, flattened, new_view, unsplit
from jax_fp8._src.analysis.page_tables import index_columns
from jax_fp8._src.core.blocks import Shape, permuted, removed, replaced, reshape_groups
from jax_fp8._src.ir.graph import Node, Var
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
    window, shape = window_shape(node), node.output.shape
    is_part = window[form.axis] != shape[form.axis]
    if is_part and removed(window, form.axis) == removed(shape, form.axis):
        return None  # A part of every vector, as when some channels are rotated, is arithmetic.
    if is_part and numbers and form.axis in numbers.scatter_dims_to_operand_dims:
        (indices,) = index_inputs(node)
        view = (*new_view(indices.shape[:-1]), ())
        columns = index_columns(site.makers, Seen(indices, view))
        column = numbers.scatter_dims_to_operand_dims.index(form.axis)
        if flattened(view) and (not columns or flattened(columns[column].view)):
            has_elements = columns and not numbers.update_window_dims
            return _by_elements(site, node, columns, column, view) if has_elements else None
    target = _unviewed(site, node) or node.inputs[0]
    own_form = site.forms[target]
    if own_form is None or not (is_part or target is not node.inputs[0]):
        return None

    def write(array: Array, *inputs: Array) -> Array:
        windows, starts, fits = _windows(node, inputs)
        if target.shape != shape:
            array = array.reshape(target.shape)
            windows, starts, fits = _reshaped(windows, starts, fits, shape, target.shape)
        if is_part:
            windows = _patched(array, windows, starts, fits, own_form.axis)
        return _scatter(array, windows, starts, fits).reshape(shape)

    return Spelling(write, node.inputs)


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


def _patched(array: Array, parts: Array, starts: Starts, fits: Array, axis: int) -> Array:
    """Whole vectors, with the same part of each replaced. It takes that axis out of `starts`."""
    first = starts.pop(axis)[0]
    axes = tuple(sorted(starts))
    numbers = lax.GatherDimensionNumbers(tuple(range(1, parts.ndim)), (), axes)
    sizes = replaced(parts.shape[1:], axis, array.shape[axis])
    old = lax.gather(
        array, _corners(starts, fits, array.ndim)[:, axes], numbers, sizes, mode="clip"
    )
    return lax.dynamic_update_slice_in_dim(old, parts, first, axis + 1)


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


def _unviewed(site: Site, write: Node) -> Var | None:
    """The array whose reshaped view this writes to, as by a flat slot. XLA would copy that."""
    view = site.makers.get(write.inputs[0])
    while view and is_write(view):
        view = site.makers.get(view.inputs[0])
    if view is None or view.name != "reshape" or view.params["dimensions"] is not None:
        return None
    window, shape = window_shape(write), write.output.shape
    # In each group of axes that are merged or split, a window must be whole, or else one line.
    for _, axes in reshape_groups(view.inputs[0].shape, shape):
        is_cut = permuted(window, axes) != permuted(shape, axes)
        if is_cut and math.prod(permuted(window, axes[:-1])) != 1:
            return None
    return view.inputs[0] if site.forms[view.inputs[0]] else None


def _reshaped(
    windows: Array, given: Starts, fits: Array, view: Shape, shape: Shape
) -> tuple[Array, Starts, Array]:
    """Windows of a view, as windows of the array of this shape."""
    starts, widths = Starts(), dict[int, int]()
    for own, viewed in reshape_groups(shape, view):
        sizes, last = permuted(shape, own), viewed[-1]
        if not any(axis in given for axis in viewed):
            widths |= zip(own, sizes, strict=True)
        elif len(own) == len(viewed) == 1:
            starts[own[0]], widths[own[0]] = given[last], windows.shape[last + 1]
        else:
            # Each place of the window's line becomes a window of its own.
            width, lines = windows.shape[last + 1], jnp.moveaxis(windows, last + 1, 1)
            windows = lax.expand_dims(lines.reshape(-1, *lines.shape[2:]), [last + 1])
            given = {axis: x.repeat(width) for axis, x in given.items()}
            starts = {axis: x.repeat(width) for axis, x in starts.items()}
            steps, fits = jnp.tile(jnp.arange(width), len(fits)), fits.repeat(width)
            corner = tuple(given.get(axis, 0 * steps) for axis in viewed)
            flat = jnp.ravel_multi_index(corner, permuted(view, viewed), mode="clip") + steps
            starts |= zip(own, jnp.unravel_index(flat.astype(np.int32), sizes), strict=True)
    return windows.reshape(-1, *(widths.get(axis, 1) for axis in range(len(shape)))), starts, fits
