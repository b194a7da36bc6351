"""Moves a write to one layer of a stack into the stack itself.

Models take a layer out, write to it, and then put it back or stack the layers anew. Done as
written, that copies every layer on every step.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.axes import Makers, is_strided
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import other_axes, permuted, removed
from jax_fp8._src.core.formats import FLOATS, is_one_of
from jax_fp8._src.core.primitive_moves import MOVEMENTS
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.windows import index_inputs, is_write, update_position, window_shape

# An entry's index along each of the stack's axes that it lacks.
Place = dict[int, int]


class _Layer(NamedTuple):
    """An entry of a stack, after these writes."""

    stack: Var
    place: Place
    writes: Sequence[Node]


def write_into_stacks(graph: Graph) -> None:
    """In the graph and its bodies. Only elements move, so no value changes."""
    for node in graph.nodes:
        for body in node.bodies:
            write_into_stacks(body.graph)
    if not any(map(is_write, graph.nodes)):
        return
    makers = graph.makers()
    # By the node that makes the stack whole again.
    found = {node: layers for node in graph.nodes if (layers := _returned(graph, makers, node))}
    places = {
        write: (end, layer)
        for end, layers in found.items()
        for layer in layers
        for write in layer.writes
    }
    # A layer that is returned to two stacks belongs to neither.
    if not places or len(places) != sum(len(x.writes) for each in found.values() for x in each):
        return

    stacks = {end: layers[0].stack for end, layers in found.items()}
    written_layers = {write.output: place for write, place in places.items()}
    renamed: dict[Var, Var] = {}

    def now(node: Node, var: Var) -> Var:
        """A layer is read from the newest stack, so that no write must wait for its reader."""
        if var not in written_layers:
            return renamed.get(var, var)
        end, layer = written_layers[var]
        function = functools.partial(_entry, place=layer.place)
        return graph.add_function(node, function, [renamed.get(stacks[end], stacks[end])])[0]

    as_written, graph.nodes = graph.nodes, []
    for node in as_written:
        if node in places:
            end, layer = places[node]
            inputs = [now(node, var) for var in (stacks[end], *node.inputs[1:])]
            function = functools.partial(_write_in_stack, node, layer.place)
            (stacks[end],) = graph.add_function(node, function, inputs)
        elif node in found:
            renamed[node.output] = stacks[node]
        else:
            graph.nodes.append(
                dataclasses.replace(node, inputs=[now(node, x) for x in node.inputs])
            )
    graph.outputs = [now(as_written[-1], var) for var in graph.outputs]
    graph.replace_nodes({})


def _returned(graph: Graph, makers: Makers, node: Node) -> list[_Layer]:
    """The written layers, if the node's result is their stack with just those writes."""
    shape = node.outputs[0].shape if len(node.outputs) == 1 else ()
    if len(shape) < 3 or not is_one_of(node.output.dtype, FLOATS) or compat.is_symbolic(shape):
        return []
    if node.output.aval.sharding.mesh.explicit_axes:
        # The indices of a write into the stack would need shardings of their own.
        return []
    if is_write(node) and window_shape(node) == (1, *shape[1:]):
        layer = _layer(makers, _unexpanded(makers, node.inputs[update_position(node)], 0))
        is_put_back = layer and layer[:2] == (node.inputs[0], {0: _place(graph, makers, node)})
        return [layer] if layer and is_put_back and layer.writes else []
    entries = _entries(makers, node)
    layers = list(filter(None, (_layer(makers, var) for _, var in entries)))
    if not layers or len(layers) != len(entries) or layers[0].stack.aval != node.output.aval:
        return []
    pairs = zip(layers, entries, strict=True)
    is_whole = all(layer[:2] == (layers[0].stack, place) for layer, (place, _) in pairs)
    return [layer for layer in layers if layer.writes] if is_whole else []


def _entries(makers: Makers, node: Node | None, depth: int = 2) -> list[tuple[Place, Var]]:
    """What the node stacks. Each layer may itself be a stack, of its keys and its values."""
    if node and node.name == "transpose":
        order = node.params["permutation"]
        entries = _entries(makers, makers.get(node.inputs[0]), depth)
        moved = [({order.index(a): i for a, i in place.items()}, var) for place, var in entries]
        return moved if all(_moves_only(node, tuple(place)) for place, _ in moved) else []
    joins = MOVEMENTS[node.name].joins if node and node.name in MOVEMENTS else None
    if node is None or joins is None or not depth:
        return []
    axis = node.params[joins]
    if len(node.inputs) != node.output.shape[axis]:
        return []
    found = []
    for number, given in enumerate(node.inputs):
        var = _unexpanded(makers, given, axis) if node.name == "concatenate" else given
        for place, entry in _entries(makers, makers.get(var), depth - 1) or [({}, var)]:
            found.append((_within({axis: number}, place), entry))
    return found


def _moves_only(transpose: Node, axes: Sequence[int]) -> bool:
    """Whether the result's other axes are in their old order. `vmap` moves a stack's axis so."""
    order = transpose.params["permutation"]
    others = permuted(order, other_axes(len(order), axes))
    return others == tuple(sorted(others))


def _within(outer: Place, inner: Place) -> Place:
    """The place of an entry of an entry."""
    own = other_axes(max(inner, default=0) + len(outer) + 1, tuple(outer))
    return outer | {own[axis]: number for axis, number in inner.items()}


def _unexpanded(makers: Makers, var: Var, axis: int) -> Var:
    node = makers.get(var)
    is_expanded = node and node.name == "broadcast_in_dim" and var.shape[axis] == 1
    is_same = node and is_expanded and node.inputs[0].shape == removed(var.shape, axis)
    return node.inputs[0] if node and is_same else var


def _layer(makers: Makers, var: Var) -> _Layer | None:
    writes: list[Node] = []
    # Whoever read an earlier state of the layer would make XLA copy the whole stack.
    while (node := makers.get(var)) and is_write(node) and node.inputs[0].uses == 1:
        if any(index.dtype.itemsize < 4 for index in index_inputs(node)):
            return None  # It might not hold the layer's number.
        writes.insert(0, node)
        var = node.inputs[0]
    place: Place = {}
    while taken := _taken_from(makers, var):
        var, place = taken[0], _within(taken[1], place)
    return _Layer(var, place, writes) if place else None


def _taken_from(makers: Makers, var: Var) -> tuple[Var, Place] | None:
    node = makers.get(var)
    if node and node.name == "unstack":
        return node.inputs[0], {node.params["axis"]: node.outputs.index(var)}
    if node is None or node.name != "squeeze":
        return None
    cut, axes = makers.get(node.inputs[0]), node.params["dimensions"]
    if cut and cut.name == "transpose" and _moves_only(cut, axes):
        axes = permuted(cut.params["permutation"], axes)
        cut = makers.get(cut.inputs[0])
    if cut is None or cut.name != "slice" or is_strided(cut):
        return None
    stack = cut.inputs[0]
    if permuted(stack.shape, other_axes(len(stack.shape), axes)) != var.shape:
        return None
    return stack, {axis: cut.params["start_indices"][axis] for axis in axes}


def _place(graph: Graph, makers: Makers, write: Node) -> int | None:
    """The one entry that a write of a whole entry replaces, if that is known while tracing."""
    index, numbers = index_inputs(write)[0], write.params.get("dimension_numbers")
    if numbers is not None and numbers.scatter_dims_to_operand_dims != (0,):
        return None
    if np.prod(index.shape) != 1:
        return None
    while (node := makers.get(index)) and node.name == "broadcast_in_dim":
        index = node.inputs[0]
    value = graph.constants.get(index)
    return None if value is None or isinstance(value, jax.Array) else np.asarray(value).item()


def _write_in_stack(write: Node, place: Place, stack: Array, *rest: Array) -> Array:
    own = other_axes(stack.ndim, tuple(place))
    if write.name == "dynamic_update_slice":
        update, *starts = rest
        given = place | dict(zip(own, starts, strict=True))
        corner = [jnp.asarray(given[axis], starts[0].dtype) for axis in range(stack.ndim)]
        update = lax.expand_dims(update, sorted(place))
        return lax.dynamic_update_slice(stack, update, corner, allow_negative_indices=False)

    (indices, update), numbers = rest, write.params["dimension_numbers"]
    numbers = numbers._replace(
        inserted_window_dims=tuple(sorted((*place, *permuted(own, numbers.inserted_window_dims)))),
        scatter_dims_to_operand_dims=(*place, *permuted(own, numbers.scatter_dims_to_operand_dims)),
        operand_batching_dims=permuted(own, numbers.operand_batching_dims),
    )
    columns = [jnp.full_like(indices, i, shape=(*indices.shape[:-1], 1)) for i in place.values()]
    indices = jnp.concatenate([*columns, indices], -1)
    return lax.scatter(stack, indices, update, numbers, mode=write.params["mode"])


def _entry(stack: Array, place: Place) -> Array:
    """Spelled so that attention reads it where it lies: as a slice, or else as a page of a pool."""
    leading = range(max(place) + 1)
    if len(place) == len(leading):
        return functools.reduce(lambda x, axis: x[place[axis]], leading, stack)
    free = [axis for axis in leading if axis not in place]
    grids = jnp.indices(permuted(stack.shape, free), sparse=True)
    indices = place | dict(zip(free, grids, strict=True))
    return stack[tuple(indices[axis] for axis in leading)]
