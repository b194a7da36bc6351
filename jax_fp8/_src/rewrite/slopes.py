"""Differentiates each activation as a whole, so that the backward pass keeps only its slope.

JAX keeps a value for nearly every step of a GELU, and leaves XLA to compute most of them again. An
epilogue would write them all to memory.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.ir import regions
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.interpreter import Rules, evaluate
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step

NODE = "activation_with_slopes"
_ELEMENTWISE, _ADDS = having(Trait.EPILOGUE), having(Trait.ADDS)
_TRANSCENDENTAL = having(Trait.TRANSCENDENTAL)
# Each input has a slope of the result's size. A gated activation has two.
_MOST_INPUTS = 2
_MOST_NODES = 32


def with_slopes(function: Callable[..., list[Array]], *args: Array) -> list[Array]:
    graph = Graph(jax.make_jaxpr(function)(*args), keeps_derivatives=True)
    _replace_activations(graph)
    return evaluate(Rules({NODE: _activation}, keep_derivatives=True), graph, args)


def _replace_activations(graph: Graph) -> None:
    found, taken = regions.Regions(graph), set[Node]()
    replacements: dict[Node, Node] = {}
    for last in reversed(graph.nodes):
        for body in last.bodies:
            _replace_activations(body.graph)
        if last in taken or not _is_elementwise(last):
            continue
        nodes = found.ending(last, _is_elementwise, _MOST_NODES)
        # A bias or a residual before it or after it stays outside, where it needs no slope.
        outside = _plain_sums(nodes, graph)
        nodes = found.ending(last, (set(nodes) - outside).__contains__, _MOST_NODES)
        inputs = [var for var in regions.inputs_of(nodes) if var not in graph.constants]
        if len(inputs) <= _MOST_INPUTS and any(node.name in _TRANSCENDENTAL for node in nodes):
            taken.update(nodes)
            params = {"nodes": nodes, "inputs": inputs, "constants": graph.constants}
            eqn = last.eqn.replace(params=params)
            replacements[last] = Node(eqn, NODE, inputs, last.outputs, last.name_stack)
    graph.replace_nodes(replacements)


def _is_elementwise(node: Node) -> bool:
    return node.name in _ELEMENTWISE and all(is_wide(x.dtype) for x in (*node.inputs, node.output))


def _plain_sums(nodes: Sequence[Node], graph: Graph) -> set[Node]:
    """Those with a term from outside that no other step reads."""
    private = {x for x in regions.inputs_of(nodes) if x.uses == 1 and x not in graph.constants}
    return {node for node in nodes if node.name in _ADDS and not private.isdisjoint(node.inputs)}


def _activation(settings: Settings, step: Step) -> list[Array]:
    inputs: Sequence[Var] = step.params["inputs"]

    def function(*args: Array) -> Array:
        given = ChainMap(dict(zip(inputs, args, strict=True)), step.params["constants"])
        return regions.run(step.params["nodes"], given)[0]

    def with_slope(args: Sequence[Array], i: int) -> tuple[Array, Array]:
        def of_one(x: Array) -> Array:
            return function(*args[:i], x, *args[i + 1 :])

        return jax.jvp(of_one, [args[i]], [jnp.ones_like(args[i])])

    def rule(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        terms = []
        for i, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero):
                result, slope = with_slope(args, i)
                terms.append(slope * tangent.astype(slope.dtype))
        return result, sum(terms[1:], terms[0])

    with_rule = jax.custom_jvp(function)
    with_rule.defjvp(rule, symbolic_zeros=True)
    return [with_rule(*map(lookback.jax_array_of, step.inputs))]
