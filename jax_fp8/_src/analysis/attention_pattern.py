"""Finds attention in a graph: a dot, steps on its scores, a softmax, and a dot with the values.

It reads backwards from the last step, and traces nothing.
"""

from dataclasses import dataclass

from jax_fp8._src.analysis.axes import (
    Axis,
    Makers,
    Seen,
    View,
    flattened,
    is_strided,
    new_view,
    origin,
)
from jax_fp8._src.analysis.page_tables import Paging, find_paging
from jax_fp8._src.analysis.score_sides import SideReader
from jax_fp8._src.analysis.score_steps import Edit, ScoreReader
from jax_fp8._src.analysis.softmaxes import SoftmaxReader
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import permuted, replaced
from jax_fp8._src.core.formats import FLOATS, is_one_of, is_wide
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction


@dataclass(frozen=True, eq=False)
class Pattern:
    makers: Makers
    dots: tuple[Node, Node]
    # The second dot, or a division after it.
    last: Node
    query: Seen
    key: Seen
    value: Seen
    # Of the keys and of the values, if both lie in pages.
    pagings: tuple[Paging, Paging] | None
    edits: tuple[Edit, ...]
    sink: Seen | None
    zeroes_empty_rows: bool
    result: View
    position: Axis
    depth: Axis
    value_depth: Axis
    # The values may be a slice of the keys. Then whole keys are mixed, and the result is cut.
    result_depth: Axis
    result_start: int


def find_patterns(graph: Graph) -> tuple[list[Pattern], dict[Node, list[Node]]]:
    """Also, for each dot that was tried as the second, the steps at which reading stopped."""
    stops: dict[Node, list[Node]] = {}
    if not any(node.name == "exp" for node in graph.nodes):
        return [], stops
    makers = graph.makers()
    found = (
        _ending_in(graph, makers, node, LHS, stops) or _ending_in(graph, makers, node, RHS, stops)
        for node in graph.nodes
        if node.name in ("dot_general", "div")
    )
    return list(filter(None, found)), stops


def _contraction(dot: Node) -> Contraction | None:
    """If the dot sums over one axis, and the kernels know its dtypes and sizes."""
    contraction, variables = Contraction.of_equation(dot.eqn), (*dot.inputs, dot.output)
    if contraction is None or len(contraction.contracting[LHS]) != 1 or dot.defers_sums:
        return None
    shapes = [var.shape for var in variables]
    if compat.is_symbolic(*shapes) or any(0 in shape for shape in shapes):
        return None
    has_floats = all(is_one_of(var.dtype, FLOATS) for var in dot.inputs)
    return contraction if has_floats and is_wide(dot.output.dtype) else None


def _operand(dot: Node, contraction: Contraction, side: int, result: View, summed: Axis) -> Seen:
    places = contraction.result_axes(side, [len(var.shape) for var in dot.inputs])
    var, inner = dot.inputs[side], () if summed.size == 1 else (summed,)
    axes = range(len(var.shape))
    return Seen(var, tuple(result[places[a]] if a in places else inner for a in axes))


def _own_axes(operand: Seen, contraction: Contraction, side: int) -> tuple[Axis, ...]:
    return flattened(permuted(operand.view, contraction.free(side, len(operand.view))))


def _summed_axis(dot: Node, contraction: Contraction) -> Axis:
    return Axis(dot.inputs[LHS].shape[contraction.contracting[LHS][0]], may_split=False)


def _ending_in(
    graph: Graph, makers: Makers, last: Node, side: int, stops: dict[Node, list[Node]]
) -> Pattern | None:
    """With the weights as this side of the second dot."""
    if compat.is_symbolic(last.output.shape) or 0 in last.output.shape:
        return None
    result = product = Seen(last.output, new_view(last.output.shape))
    if last.name == "div":
        product = origin(makers, result.input(last, 0))
    dot = makers.get(product.var)
    second = _contraction(dot) if dot is not None and dot.name == "dot_general" else None
    if dot is None or second is None:
        return None
    position = _summed_axis(dot, second)
    value = _operand(dot, second, 1 - side, product.view, position)
    value_depths = _own_axes(value, second, 1 - side)
    if position.size == 1 or len(value_depths) != 1:
        return None
    (result_depth,) = value_depths
    result_depth.may_split = False

    scores = ScoreReader(SideReader(graph, makers, position), stops.setdefault(dot, []))
    reader, weights = SoftmaxReader(scores), _operand(dot, second, side, product.view, position)
    softmax = (
        reader.of_weights(weights)
        if last is dot
        else reader.of_powers(weights, result.input(last, 1))
    )
    first = None if softmax is None else _contraction(softmax.scores.dot)
    if softmax is None or first is None:
        return None
    scorer, view, edits = softmax.scores
    depth = _summed_axis(scorer, first)
    operands = [_operand(scorer, first, each, view, depth) for each in (LHS, RHS)]
    own = [_own_axes(x, first, each) for each, x in enumerate(operands)]
    # Scores that were broadcast would need queries that the first dot does not have.
    is_whole = set(flattened(view)) == {*flattened(result.view), position} - {result_depth}
    sink_axes = flattened(softmax.sink.view) if softmax.sink else ()
    if (position,) not in own or not is_whole or {result_depth, position} & {*sink_axes}:
        return None
    key, query = operands if own[LHS] == (position,) else operands[::-1]
    key = origin(makers, key)
    value, value_depth, start = _whole_vectors(makers, origin(makers, value), result_depth, key)
    if not {position, depth} <= {*flattened(key.view)}:
        return None
    if not {position, value_depth} <= {*flattened(value.view)}:
        return None
    return Pattern(
        makers=makers,
        dots=(scorer, dot),
        last=last,
        query=query,
        key=key,
        value=value,
        pagings=_pagings(makers, position, (key, depth), (value, value_depth)),
        edits=edits,
        sink=softmax.sink,
        zeroes_empty_rows=softmax.zeroes_empty_rows,
        result=result.view,
        position=position,
        depth=depth,
        value_depth=value_depth,
        result_depth=result_depth,
        result_start=start,
    )


def _whole_vectors(makers: Makers, value: Seen, depth: Axis, key: Seen) -> tuple[Seen, Axis, int]:
    """The keys, their depth and where the values start in it, if the values are a slice of them."""
    node = makers.get(value.var)
    if node and node.name == "slice" and not is_strided(node) and (depth,) in value.view:
        axis, source = value.view.index((depth,)), node.inputs[0]
        longer = Axis(source.shape[axis], may_split=False)
        if source.shape == replaced(value.var.shape, axis, longer.size):
            whole = origin(makers, Seen(source, replaced(value.view, axis, (longer,))))
            if whole.var is key.var:
                return whole, longer, node.params["start_indices"][axis]
    return value, depth, 0


def _pagings(
    makers: Makers, position: Axis, *vectors: tuple[Seen, Axis]
) -> tuple[Paging, Paging] | None:
    found = []
    for seen, depth in vectors:
        paging = find_paging(makers, seen, position)
        if paging is None or depth not in flattened(paging.pool.view):
            return None
        found.append(paging)
    return found[0], found[1]
