"""Runs a model so that each product with a weight shows the host its other operand."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8 import compat
from jax_fp8._src.analysis.provenance import Provenance
from jax_fp8._src.ir.graph import Body, Graph, Node, Var
from jax_fp8._src.ir.tracing import Traced
from jax_fp8.accuracy.labels import (
    Labels,
    Made,
    after_step,
    grid_of,
    labels_of,
    merged,
    numbers,
    of_layer,
    of_shard,
    with_grid,
)
from jax_fp8.accuracy.weights import Weight
from jax_fp8.formats import F32
from jax_fp8.rewriter import control
from jax_fp8.rewriter.values import Step, Value
from jax_fp8.rewriter.weight_uses import DotUse, Uses, only_moves
from jax_fp8.rewriter.work import counted_steps

# Gets a weight, then for each of a product's batches: the inputs as (samples, depth), the weight's
# row at each depth, and its columns that they meet. A negative row or column is not the weight's.
# With group sizes, the samples are one batch that those divide among the rest.
Observer = Callable[[Weight, Any, Any, Any, Any], None]


def observed(
    traced: Traced, weights: Sequence[Weight], observer: Observer
) -> Callable[[Sequence[Any]], None]:
    """A compiled function of the jaxpr's inputs.

    Rows are numbered along a weight's contracting axes, and columns along its stacks and the rest.
    """
    graph = Graph(traced.jaxpr, keeps_derivatives=False)
    variables = traced.variables(graph)
    by_var = {variables[weight.position]: weight for weight in weights}
    dots: dict[Node, list[tuple[Weight, DotUse]]] = {}
    for var, found in Uses(graph, list(by_var)).dots.items():
        for use in found:
            # If an axis is part rows and part columns, neither kind of label holds along it.
            if use.contracting == by_var[var].contracting and use.kept.isdisjoint(use.contracting):
                dots.setdefault(use.node, []).append((by_var[var], use))

    def run(args: Sequence[Any]) -> None:
        given = {var: {weight: labels_of(weight)} for var, weight in by_var.items()}
        _Walk(dots, observer).run(graph, args, given)

    return jax.jit(run)


class _Walk(NamedTuple):
    dots: Mapping[Node, Sequence[tuple[Weight, DotUse]]]
    observer: Observer

    def run(self, graph: Graph, args: Sequence[Any], given: Mapping[Var, Made]) -> list[Any]:
        values = graph.constants | dict(zip(graph.inputs, args, strict=True))
        made = dict(given)
        for node in graph.nodes:
            arrays = [values[var] for var in node.inputs]
            sources = [made.get(var, {}) for var in node.inputs]
            for weight, use in self.dots.get(node, ()):
                if labels := made.get(use.factors.operands[use.side], {}).get(weight):
                    self._show(weight, use, labels, values)
            with node.context():
                values.update(zip(node.outputs, self._step(node, arrays, sources), strict=True))
            if any(sources) and only_moves(node):
                made.update(zip(node.outputs, after_step(node, sources, arrays), strict=True))
        return [values[var] for var in graph.outputs]

    def _step(self, node: Node, arrays: Sequence[Any], sources: Sequence[Made]) -> list[Any]:
        inside = (inner for body in node.bodies for inner, _ in counted_steps(body.graph))
        if not any(inner in self.dots for inner in inside):
            return compat.bind_again(node.eqn, arrays)
        if node.name == "scan":
            return self._scan(node, arrays, sources)
        if node.name == "shard_map":
            return self._shard_map(node, arrays, sources)

        def enter(body: Body, args: Sequence[Any]) -> list[Any]:
            made = [{} if i in body.carried else sources[j] for i, j in enumerate(body.args)]
            return self.run(body.graph, args, dict(zip(body.graph.inputs, made, strict=True)))

        if node.name == "while":
            return _while_loop(node, arrays, enter)
        inputs = [Value(v, Provenance(), 1, x) for v, x in zip(node.inputs, arrays, strict=True)]
        results = control.RULES[node.name](enter, Step(node, inputs, [None] * len(node.outputs)))
        return enter(node.bodies[0], arrays) if results is None else results

    def _scan(self, node: Node, arrays: Sequence[Any], sources: Sequence[Made]) -> list[Any]:
        (body,), length = node.bodies, node.params["length"]
        inputs, fixed, count = body.graph.inputs, body.carried.start, len(body.carried)
        if length == 0:
            return compat.bind_again(node.eqn, arrays)

        def one_step(carry: list[Any], sliced: Any) -> tuple[list[Any], list[Any]]:
            index, slices = sliced
            made = {inputs[i]: sources[i] for i in range(fixed)}
            made |= {inputs[i]: of_layer(sources[i], node.inputs[i], index) for i in body.sliced}
            outputs = self.run(body.graph, [*arrays[:fixed], *carry, *slices], made)
            return outputs[:count], outputs[count:]

        scanned = jnp.arange(length, dtype=jnp.int32), [arrays[i] for i in body.sliced]
        initial = [arrays[i] for i in body.carried]
        carry, stacked = lax.scan(one_step, initial, scanned, reverse=node.params["reverse"])
        return [*carry, *stacked]

    def _shard_map(self, node: Node, arrays: Sequence[Any], sources: Sequence[Made]) -> list[Any]:
        """Every device gets all of the labels, and takes its own."""
        graph, params = node.bodies[0].graph, node.params
        grids = [[tuple(map(grid_of, labels)) for labels in made.values()] for made in sources]

        def on_device(args: Sequence[Any], grids: Any) -> list[Any]:
            given = {}
            for var, made, own, spec in zip(
                graph.inputs, sources, grids, params["in_specs"], strict=True
            ):
                pairs = zip(made.items(), own, strict=True)
                whole = {w: Labels(*map(with_grid, labels, grid)) for (w, labels), grid in pairs}
                given[var] = of_shard(whole, var, spec)
            return self.run(graph, args, given)

        return jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]), jax.P()),
            out_specs=list(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(list(arrays), grids)

    def _show(self, weight: Weight, use: DotUse, labels: Labels, values: Mapping[Var, Any]) -> None:
        contraction, side, other = use.factors.contraction, use.side, 1 - use.side
        x = _wide_operand(use.node, other, values)
        batch = (*contraction.group_axes(side), *contraction.batch[side])
        samples = contraction.batch[other], contraction.free(other, x.ndim)
        inputs = merged(x, (*samples, contraction.contracting[other]))
        rows = numbers(labels.rows, batch, contraction.contracting[side])
        columns = numbers(labels.columns, batch, contraction.free(side, labels.columns.ndim))
        sizes = None if use.factors.group_sizes is None else values[use.factors.group_sizes]
        jax.debug.callback(functools.partial(self.observer, weight), inputs, rows, columns, sizes)


def _while_loop(node: Node, arrays: Sequence[Any], enter: control.Enter) -> list[Any]:
    """Under vmap each entry of the carry has its own predicate, and stays once that is false."""
    test, body = node.bodies

    def run(part: Body, carry: list[Any]) -> list[Any]:
        return enter(part, [*(arrays[i] for i in part.args[: part.carried.start]), *carry])

    def one_step(carry: list[Any]) -> list[Any]:
        if not test.graph.outputs[0].shape:
            return run(body, carry)
        (goes,) = run(test, carry)
        return [
            lax.select(lax.broadcast_in_dim(goes, new.shape, range(goes.ndim)), new, old)
            for new, old in zip(run(body, carry), carry, strict=True)
        ]

    initial = [arrays[body.args[i]] for i in body.carried]
    return lax.while_loop(lambda carry: jnp.any(run(test, carry)[0]), one_step, initial)


def _wide_operand(node: Node, side: int, values: Mapping[Var, Any]) -> Array:
    arrays = [values[var] for var in node.inputs]
    if node.name == "fp8_dot":
        return node.params["tree"].unflatten(arrays).operands[side].widened()
    return jnp.asarray(arrays[side]).astype(F32)
