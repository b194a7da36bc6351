"""Runs a model so that each product with a weight shows the host its other operand.

On its way to a product a weight may be sliced, transposed, joined, scanned over or picked by an
index. Labels for its rows and columns take the same steps, as the scales of FP8 data would.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8 import compat, movement, moves
from jax_fp8.accuracy.weights import Weight
from jax_fp8.blocks import Blocks, Shape, other_axes
from jax_fp8.formats import E4M3FN, F32
from jax_fp8.operand import Operand
from jax_fp8.rewriter import control
from jax_fp8.rewriter.graph import Body, Graph, Node, Var
from jax_fp8.rewriter.provenance import Provenance
from jax_fp8.rewriter.tracing import Traced
from jax_fp8.rewriter.values import Step, Value
from jax_fp8.rewriter.weight_uses import DotUse, Uses, only_moves
from jax_fp8.rewriter.work import counted_steps

# The label of what is no part of the weight. A gather fills scales with it.
_ELSEWHERE = 1
_FIRST_LABEL = 2

# Gets a weight, then for each of a product's batches: the inputs as (samples, depth), the weight's
# row at each depth, and its columns that they meet. A negative row or column is not the weight's.
# With group sizes, the samples are one batch that those divide among the rest.
Observer = Callable[[Weight, Any, Any, Any, Any], None]


class _Labels(NamedTuple):
    """Operands of which only the scales are used."""

    rows: Operand
    columns: Operand


# The weights that a value is made of.
_Made = dict[Weight, _Labels]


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
        given = {var: {weight: _labels_of(weight)} for var, weight in by_var.items()}
        _Walk(dots, observer).run(graph, args, given)

    return jax.jit(run)


def _labelled(labels: Array, shape: Shape) -> Operand:
    return Operand.of(jnp.zeros(shape, E4M3FN)).with_scales(Blocks.broadcast(labels, shape))


def _labels_of(weight: Weight) -> _Labels:
    def numbered(axes: Sequence[int]) -> Operand:
        grid = [size if axis in axes else 1 for axis, size in enumerate(weight.shape)]
        number = jnp.zeros(grid, jnp.int32)
        for axis in axes:
            number = number * grid[axis] + lax.broadcasted_iota(jnp.int32, grid, axis)
        return _labelled(number + _FIRST_LABEL, weight.shape)

    return _Labels(numbered(weight.contracting), numbered((*weight.stacks, *weight.kept)))


def _moved(node: Node, made: Sequence[_Made], arrays: Sequence[Any]) -> list[_Made]:
    """What the outputs of a step that only moves elements are made of."""
    count, outputs = movement.data_count(node.eqn), [_Made() for _ in node.outputs]
    for weight in dict.fromkeys(weight for each in made[:count] for weight in each):
        parts = [
            each.get(weight) or _Labels(*[_labelled(jnp.int32(_ELSEWHERE), var.shape)] * 2)
            for each, var in zip(made[:count], node.inputs, strict=False)
        ]
        try:
            rows, columns = (
                movement.move_elements(node.eqn, data, arrays[count:])
                for data in zip(*parts, strict=True)
            )
        except moves.NeedsWidening:
            continue
        for output, *labels in zip(outputs, rows, columns, strict=True):
            output[weight] = _Labels(*labels)
    return outputs


def _sliced(made: _Made, *route: moves.Move) -> _Made:
    def moved(x: Operand) -> Operand:
        return functools.reduce(lambda x, move: move.operand(x), route, x)

    return {weight: _Labels(*map(moved, labels)) for weight, labels in made.items()}


def _layer(made: _Made, stack: Var, index: Array) -> _Made:
    starts = [index, *(jnp.int32(0) for _ in stack.shape[1:])]
    return _sliced(made, moves.DynamicSlice(starts, (1, *stack.shape[1:])), moves.DropAxis(0))


def _shard(made: _Made, local: Var, spec: Any) -> _Made:
    starts = [
        lax.axis_index(axes) * size if axes else jnp.int32(0)
        for axes, size in zip(compat.padded_spec(spec, len(local.shape)), local.shape, strict=True)
    ]
    return _sliced(made, moves.DynamicSlice(starts, local.shape))


class _Walk(NamedTuple):
    dots: Mapping[Node, Sequence[tuple[Weight, DotUse]]]
    observer: Observer

    def run(self, graph: Graph, args: Sequence[Any], given: Mapping[Var, _Made]) -> list[Any]:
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
                made.update(zip(node.outputs, _moved(node, sources, arrays), strict=True))
        return [values[var] for var in graph.outputs]

    def _step(self, node: Node, arrays: Sequence[Any], sources: Sequence[_Made]) -> list[Any]:
        inside = (inner for body in node.bodies for inner, _ in counted_steps(body.graph))
        if not any(inner in self.dots for inner in inside):
            return compat.bind_again(node.eqn, arrays)
        if node.name == "scan":
            return self._scan(node, arrays, sources)

        def enter(body: Body, args: Sequence[Any]) -> list[Any]:
            made = [{} if i in body.carried else sources[j] for i, j in enumerate(body.args)]
            if node.name == "shard_map":
                made = list(map(_shard, made, body.graph.inputs, node.params["in_specs"]))
            return self.run(body.graph, args, dict(zip(body.graph.inputs, made, strict=True)))

        if node.name == "while":
            return _while_loop(node, arrays, enter)
        inputs = [Value(v, Provenance(), 1, x) for v, x in zip(node.inputs, arrays, strict=True)]
        results = control.RULES[node.name](enter, Step(node, inputs, [None] * len(node.outputs)))
        return enter(node.bodies[0], arrays) if results is None else results

    def _scan(self, node: Node, arrays: Sequence[Any], sources: Sequence[_Made]) -> list[Any]:
        (body,), length = node.bodies, node.params["length"]
        inputs, fixed, count = body.graph.inputs, body.carried.start, len(body.carried)
        if length == 0:
            return compat.bind_again(node.eqn, arrays)

        def one_step(carry: list[Any], sliced: Any) -> tuple[list[Any], list[Any]]:
            index, slices = sliced
            made = {inputs[i]: sources[i] for i in range(fixed)}
            made |= {inputs[i]: _layer(sources[i], node.inputs[i], index) for i in body.sliced}
            outputs = self.run(body.graph, [*arrays[:fixed], *carry, *slices], made)
            return outputs[:count], outputs[count:]

        scanned = jnp.arange(length, dtype=jnp.int32), [arrays[i] for i in body.sliced]
        initial = [arrays[i] for i in body.carried]
        carry, stacked = lax.scan(one_step, initial, scanned, reverse=node.params["reverse"])
        return [*carry, *stacked]

    def _show(
        self, weight: Weight, use: DotUse, labels: _Labels, values: Mapping[Var, Any]
    ) -> None:
        contraction, side, other = use.factors.contraction, use.side, 1 - use.side
        x = _wide_operand(use.node, other, values)
        batch = (*contraction.group_axes(side), *contraction.batch[side])
        samples = contraction.batch[other], contraction.free(other, x.ndim)
        inputs = _merged(x, (*samples, contraction.contracting[other]))
        rows = _numbers(labels.rows, batch, contraction.contracting[side])
        columns = _numbers(labels.columns, batch, contraction.free(side, labels.columns.ndim))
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


def _merged(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """With an axis for each group of its axes."""
    x = compat.placed_as(x, (None,) * x.ndim)
    shape = [functools.reduce(lambda n, axis: n * x.shape[axis], axes, 1) for axes in groups]
    return x.transpose([axis for axes in groups for axis in axes]).reshape(shape)


def _numbers(labels: Operand, batch: Sequence[int], axes: Sequence[int]) -> Array:
    """For each batch, the number of the row or column at each place along these axes."""
    kept = (*batch, *axes)
    grid = labels.scales_or_ones().dense_along(kept).values
    # Where the weight was joined to something else, the labels of that are the lowest.
    grid = grid.max(other_axes(grid.ndim, kept), keepdims=True, initial=_ELSEWHERE)
    grid = jnp.broadcast_to(grid, [labels.shape[i] if i in kept else 1 for i in range(grid.ndim)])
    return _merged(grid, (batch, (*axes, *other_axes(grid.ndim, kept)))) - _FIRST_LABEL
