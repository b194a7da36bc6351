"""Quantizes each weight once in a training step, ahead of its loops and of remat.

XLA lifts no such work out of a loop, and remat's barrier is there to keep it from being shared.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8._src.ir import regions
from jax_fp8._src.ir.graph import Body, Graph, Node, Var, forwarded
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.ir.work import counted_steps
from jax_fp8._src.primitives.dot import Dot, DotArgs

# What may lie between a parameter and its quantization. A gather across devices may not, so that a
# sharded weight stays sharded. The last four find a scale that spans its shards.
_LIFTED = (having(Trait.VIEWS | Trait.IDLE | Trait.EPILOGUE) - {"sharding_constraint"}) | {
    *("broadcast_in_dim", "concatenate", "split", "unstack"),
    *("pad", "reduce_max", "bitcast_convert_type", "pmax"),
}
_REPEATING = ("scan", "while", "remat2")
_MOST_STEPS = 32


def quantize_weights_once(graph: Graph) -> None:
    steps = [node for node, _ in counted_steps(graph)]
    trains = any(node.name == "fp8_dot" and node.params["op"].is_derivative for node in steps)
    if trains and any(node.name in _REPEATING for node in steps):
        _lift(graph, repeats=any(node.name == "remat2" for node in steps))


def _lift(graph: Graph, repeats: bool) -> None:
    """Brings the quantizations in the graph's bodies into the graph, from the innermost out.

    Unless the graph's work `repeats`, a scan quantizes each of its layers once anyway. Quantizing
    the whole stack ahead of it would only take memory.
    """
    renamed: dict[Var, Var] = {}
    for node in graph.take_nodes():
        node.inputs = [renamed.get(var, var) for var in node.inputs]
        if node.name == "fp8_dot" and (outputs := _with_weight_apart(graph, node)):
            renamed.update(zip(node.outputs, outputs, strict=True))
            continue
        for body in node.bodies:
            _lift(body.graph, repeats or node.name in _REPEATING)
        if node.name in _REPEATING:
            _take_out(graph, node, takes_stacks=repeats)
            renamed |= {var: x for i, var in enumerate(node.outputs) if (x := forwarded(node, i))}
        graph.nodes.append(node)
    graph.outputs = [renamed.get(var, var) for var in graph.outputs]
    _share(graph)


def _with_weight_apart(graph: Graph, dot: Node) -> list[Var] | None:
    """Appends a dot that would quantize its weight as two steps, and gives its results."""
    op: Dot = dot.params["op"]
    tree = dot.params["tree"]
    avals: DotArgs = tree.unflatten([var.aval for var in dot.inputs])
    if op.weight_form(avals) is None:
        return None
    return graph.add_function(
        dot, lambda *x: op.bind(op.with_weight_quantized(tree.unflatten(x))), dot.inputs
    )


def _quantizes_a_weight(node: Node) -> bool:
    return node.name == "fp8_prequantize" and node.params["op"].is_weight


def _steps_to(found: regions.Regions, node: Node) -> list[Node] | None:
    return found.needed_by(node, lambda _: False, lambda x: x.name in _LIFTED, _MOST_STEPS)


def _take_out(graph: Graph, node: Node, takes_stacks: bool) -> None:
    """Appends each quantization in the node's body whose weight no step of a loop changes."""
    body = node.bodies[-1]
    inner, found = body.graph, regions.Regions(body.graph)
    outer = {var: node.inputs[i] for var, i in zip(inner.inputs, body.args, strict=True)}
    carried, sliced = ({inner.inputs[i] for i in each} for each in (body.carried, body.sliced))
    changing = carried if takes_stacks else carried | sliced
    fixed: dict[Var, Var] = {}
    stacked: dict[Var, Var] = {}
    for last in list(filter(_quantizes_a_weight, inner.nodes)):
        steps = _steps_to(found, last)
        if steps is None or not changing.isdisjoint(regions.inputs_of(steps)):
            continue
        inputs = [var for var in regions.inputs_of(steps) if var not in inner.constants]
        axes = tuple(0 if var in sliced else None for var in inputs)

        def quantize(*args: Any, steps: list[Node] = steps, inputs: list[Var] = inputs) -> Any:
            return regions.run(
                steps, ChainMap(dict(zip(inputs, args, strict=True)), inner.constants)
            )

        function = jax.vmap(quantize, axes) if 0 in axes else quantize
        results = graph.add_function(last, function, [outer[var] for var in inputs])
        (stacked if 0 in axes else fixed).update(zip(last.outputs, results, strict=True))
    if fixed or stacked:
        lifted = {*fixed, *stacked}
        inner.nodes = [each for each in inner.nodes if lifted.isdisjoint(each.outputs)]
        node.bodies = [*node.bodies[:-1], _with_more_inputs(node, body, fixed, stacked)]


def _with_more_inputs(
    node: Node, body: Body, fixed: Mapping[Var, Var], stacked: Mapping[Var, Var]
) -> Body:
    """Each maps a variable of the body to the one outside that it now stands for."""
    inner, count = body.graph, len(fixed)
    inner.inputs = [*fixed, *inner.inputs, *stacked]
    inner.input_positions = {var: i for i, var in enumerate(inner.inputs)}
    inner.replace_nodes({})
    if node.name == "while":
        # The predicate keeps its own positions.
        args = [*range(len(node.inputs), len(node.inputs) + count), *body.args]
        node.inputs += fixed.values()
    else:
        node.inputs = [*fixed.values(), *node.inputs, *stacked.values()]
        args = list(range(len(node.inputs)))
    carried = range(body.carried.start + count, body.carried.stop + count)
    sliced = range(carried.stop, len(args)) if node.name == "scan" else range(0)
    return dataclasses.replace(body, args=args, carried=carried, sliced=sliced)


def _share(graph: Graph) -> None:
    """Makes one of the quantizations that are the same steps on the same weight."""
    found = regions.Regions(graph)
    lasts = filter(_quantizes_a_weight, graph.nodes)
    candidates = {node for last in lasts for node in _steps_to(found, last) or [last]}
    renamed: dict[Var, Var] = {}
    first: dict[Hashable, Node] = {}

    def key_of(var: Var) -> Hashable:
        value = graph.constants.get(var)
        is_literal = var in graph.constants and not var.shape and not isinstance(value, jax.Array)
        return (var.aval, np.asarray(value).tobytes()) if is_literal else var

    for node in graph.nodes:
        node.inputs = [renamed.get(var, var) for var in node.inputs]
        if node in candidates:
            key = node.name, tuple(node.params.items()), *map(key_of, node.inputs)
            renamed.update(zip(node.outputs, first.setdefault(key, node).outputs, strict=True))
    graph.outputs = [renamed.get(var, var) for var in graph.outputs]
    graph.replace_nodes({})
