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

from jax_fp8._src.analysis.axes import Makers
from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import FLOATS, is_one_of
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.windows import index_inputs, is_write, update_position, window_shape


class _Layer(NamedTuple):
    """Entry `number` of a stack, after these writes."""

    stack: Var
    number: int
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
    renamed: dict[Var, Var] = {}
    as_written, graph.nodes = graph.nodes, []
    for written in as_written:
        node = dataclasses.replace(written, inputs=[renamed.get(x, x) for x in written.inputs])
        if written in places:
            end, layer = places[written]
            inputs = [renamed.get(stacks[end], stacks[end]), *node.inputs[1:]]
            function = functools.partial(_write_in_stack, node, layer.number)
            stacks[end], renamed[node.output] = graph.add_function(node, function, inputs)
        elif written in found:
            renamed[node.output] = stacks[written]
        else:
            graph.nodes.append(node)
    graph.outputs = [renamed.get(var, var) for var in graph.outputs]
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
        layer = _layer(makers, node.inputs[update_position(node)])
        is_put_back = layer is not None and layer[:2] == (
            node.inputs[0],
            _place(graph, makers, node),
        )
        return [layer] if layer and is_put_back and layer.writes else []
    if node.params.get({"stack": "axis", "concatenate": "dimension"}.get(node.name, "")) != 0:
        return []
    layers = list(filter(None, (_layer(makers, var) for var in node.inputs)))
    if len(layers) != shape[0] or layers[0].stack.aval != node.output.aval:
        return []
    is_whole = all(layer[:2] == (layers[0].stack, i) for i, layer in enumerate(layers))
    return [layer for layer in layers if layer.writes] if is_whole else []


def _layer(makers: Makers, var: Var) -> _Layer | None:
    node = makers.get(var)
    if node and node.name == "broadcast_in_dim" and var.shape == (1, *node.inputs[0].shape):
        var = node.inputs[0]
    writes: list[Node] = []
    # Whoever read an earlier state of the layer would make XLA copy the whole stack.
    while (node := makers.get(var)) and is_write(node) and node.inputs[0].uses == 1:
        if any(index.dtype.itemsize < 4 for index in index_inputs(node)):
            return None  # It might not hold the layer's number.
        writes.insert(0, node)
        var = node.inputs[0]
    if node is None:
        return None
    if node.name == "unstack" and node.params["axis"] == 0:
        return _Layer(node.inputs[0], node.outputs.index(var), writes)
    if node.name != "squeeze" or tuple(node.params["dimensions"]) != (0,):
        return None
    taken = makers.get(node.inputs[0])
    if taken is None or taken.name != "slice" or taken.inputs[0].shape[1:] != var.shape:
        return None
    return _Layer(taken.inputs[0], taken.params["start_indices"][0], writes)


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


def _write_in_stack(write: Node, number: int, stack: Array, *rest: Array) -> tuple[Array, Array]:
    """The stack after the write, and its layer."""
    if write.name == "dynamic_update_slice":
        update, *starts = rest
        corner = [jnp.asarray(number, starts[0].dtype), *starts]
        stack = lax.dynamic_update_slice(stack, update[None], corner, allow_negative_indices=False)
        return stack, stack[number]

    def shifted(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in axes)

    (indices, update), numbers = rest, write.params["dimension_numbers"]
    numbers = numbers._replace(
        inserted_window_dims=(0, *shifted(numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *shifted(numbers.scatter_dims_to_operand_dims)),
        operand_batching_dims=shifted(numbers.operand_batching_dims),
    )
    column = jnp.full_like(indices, number, shape=(*indices.shape[:-1], 1))
    indices = jnp.concatenate([column, indices], -1)
    stack = lax.scatter(stack, indices, update, numbers, mode=write.params["mode"])
    return stack, stack[number]
