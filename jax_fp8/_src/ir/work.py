"""Counts how often each step runs, and its multiply-adds."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_fp8._src.core import compat, jax_internals
from jax_fp8._src.core.blocks import other_axes, permuted
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.traits import CONVOLUTION
from jax_fp8._src.primitives.contraction import RHS


def times_run(eqn: Any) -> int:
    """How often an equation runs its body. Each branch, and a `while` loop, counts as once."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return counted_size([params["length"]])
    if name == "shard_map":
        return counted_size(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    if name == "pallas_call":
        return counted_size(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return 1


def multiply_adds(eqn: Any) -> int:
    """Of one run of a dot or a convolution."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("fp8_dot", "fp8_gemm"):
        lhs, rhs = params["tree"].unflatten([var.aval for var in eqn.invars]).operands
        columns = params["op"].contraction.free(RHS, rhs.ndim)
        return counted_size((*lhs.shape, *permuted(rhs.shape, columns)))
    lhs, rhs = (var.aval for var in eqn.invars[:2])
    if name == CONVOLUTION:
        window = other_axes(rhs.ndim, params["dimension_numbers"].rhs_spec[:1])
        return counted_size((*eqn.outvars[0].aval.shape, *permuted(rhs.shape, window)))
    # `jax.nn.scaled_matmul` has no parameter for its axes.
    numbers, groups = params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,)))), ()
    if name == "ragged_dot_general":
        ragged = params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    contracting, batch = numbers
    columns = other_axes(rhs.ndim, (*contracting[RHS], *batch[RHS], *groups))
    return counted_size((*lhs.shape, *permuted(rhs.shape, columns)))


def hidden_steps(node: Node) -> Iterator[tuple[Node, int]]:
    """The steps inside a node that has no graph of them, and how often each runs."""

    def within(eqn: Any, repeats: int) -> Iterator[tuple[Node, int]]:
        if eqn.primitive.name.startswith("fp8_"):
            return
        repeats *= times_run(eqn)
        for jaxpr in filter(None, (*jaxprs_in_params(eqn.params), jax_internals.expansion(eqn))):
            for inner in compat.open_jaxpr(jaxpr)[0].eqns:
                names = node.name_stack + inner.source_info.name_stack
                yield Node(inner, inner.primitive.name, [], [], names), repeats
                yield from within(inner, repeats)

    return within(node.eqn, 1)


def counted_steps(graph: Graph, repeats: int = 1) -> Iterator[tuple[Node, int]]:
    """Every step at any depth, and how often it runs."""
    for node in graph.nodes:
        yield node, repeats
        for body in node.bodies:
            yield from counted_steps(body.graph, repeats * times_run(node.eqn))
        if not node.bodies:
            yield from ((inner, repeats * count) for inner, count in hidden_steps(node))
