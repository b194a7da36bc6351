"""Finds attention in a graph: a dot, steps on its scores, a softmax, and a dot with the values.

It reads backwards from the second dot, and traces nothing.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_fp8._src.analysis.axes import (
    Axis,
    Makers,
    Seen,
    View,
    flattened,
    new_view,
    origin,
    unsplit,
)
from jax_fp8._src.analysis.score_sides import Allowance, Choice, SideReader, key_of
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import inserted, permuted
from jax_fp8._src.core.formats import F16, FLOATS, is_one_of, is_wide
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction

# How many steps a search may visit: of the scores, of their shifts, and of a sum that is added.
_MAX_STEPS, _MAX_SHIFTS, _MAX_SUMS = 48, 3, 8


class Edit(NamedTuple):
    """A step on the scores. `side` is a term, or an array by which to scale the query."""

    op: str
    side: Any = None
    constant: float | None = None


class Scores(NamedTuple):
    dot: Node
    view: View  # Of the dot's result.
    edits: tuple[Edit, ...] = ()

    def then(self, *edits: Edit) -> "Scores":
        return self._replace(edits=(*self.edits, *edits))

    def key(self) -> Any:
        return self.dot, tuple(map(unsplit, self.view)), key_of(self.edits)


@dataclass(frozen=True, eq=False)
class Pattern:
    makers: Makers
    dots: tuple[Node, Node]
    query: Seen
    key: Seen
    value: Seen
    edits: tuple[Edit, ...]
    result: View
    position: Axis
    depth: Axis
    value_depth: Axis
    # As `jax.nn.softmax(where=...)` has it, where the plain softmax would give NaN.
    zeroes_empty_rows: bool


def find_patterns(graph: Graph) -> list[Pattern]:
    if not any(node.name == "exp" for node in graph.nodes):
        return []
    makers = graph.makers()
    found = (
        _ending_in(graph, makers, node, LHS) or _ending_in(graph, makers, node, RHS)
        for node in graph.nodes
        if node.name == "dot_general"
    )
    return list(filter(None, found))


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


def _ending_in(graph: Graph, makers: Makers, dot: Node, side: int) -> Pattern | None:
    """With the weights as this side of the dot."""
    second = _contraction(dot)
    if second is None:
        return None
    result, position = new_view(dot.output.shape), _summed_axis(dot, second)
    value = _operand(dot, second, 1 - side, result, position)
    value_depths = _own_axes(value, second, 1 - side)
    if position.size == 1 or len(value_depths) != 1:
        return None
    value_depths[0].may_split = False

    reader = _Reader(SideReader(graph, makers, position))
    scores, zeroes = reader.softmax(_operand(dot, second, side, result, position))
    first = None if scores is None else _contraction(scores.dot)
    if scores is None or first is None:
        return None
    depth = _summed_axis(scores.dot, first)
    operands = [_operand(scores.dot, first, each, scores.view, depth) for each in (LHS, RHS)]
    own = [_own_axes(x, first, each) for each, x in enumerate(operands)]
    # Scores that were broadcast would need queries that the first dot does not have.
    is_whole = set(flattened(scores.view)) == {*flattened(result), position} - {*value_depths}
    if (position,) not in own or not is_whole:
        return None
    key, query = operands if own[LHS] == (position,) else operands[::-1]
    key, value = origin(makers, key), origin(makers, value)
    if position not in flattened(key.view) or position not in flattened(value.view):
        return None
    if depth not in flattened(key.view) or value_depths[0] not in flattened(value.view):
        return None
    axes = position, depth, value_depths[0]
    dots = scores.dot, dot
    return Pattern(makers, dots, query, key, value, scores.edits, result, *axes, zeroes)


@dataclass(frozen=True)
class _Reader:
    sides: SideReader

    def _made_by(self, seen: Seen, *names: str) -> tuple[Node | None, Seen]:
        seen = origin(self.sides.makers, seen)
        node = self.sides.makers.get(seen.var)
        return (node if node is not None and node.name in names else None), seen

    def softmax(self, weights: Seen) -> tuple[Scores | None, bool]:
        """The scores behind exp(x - max(x)) / sum, and whether a row with no key gives zeros."""
        weights, final_mask = self._unmasked(weights)
        division, weights = self._made_by(weights, "div")
        if division is None:
            return None, False
        exp, powers = self._made_by(weights.input(division, 0), "exp")
        summed = self._reduced(weights.input(division, 1), "reduce_sum")
        if exp is None or summed is None:
            return None, False
        summed, sum_mask = self._unmasked(summed)
        scores = self._shifted(powers.input(exp, 0))
        if scores is None or origin(self.sides.makers, summed).key() != powers.key():
            return None, False
        if final_mask is None and sum_mask is None:
            return scores, False
        # The masks only zero weights that are zero already, and those of a row with no key.
        if any(edit.side is not None and "scale" not in edit.op for edit in scores.edits[:-1]):
            # Such a row could not be told from one that another mask has emptied, which is NaN.
            return None, False
        last = key_of(scores.edits[-1:])
        masks = [(Edit("where", mask, -math.inf),) for mask in (final_mask, sum_mask or final_mask)]
        return (scores if all(key_of(each) == last for each in masks) else None), True

    def _shifted(self, seen: Seen, shifts: int = _MAX_SHIFTS) -> Scores | None:
        """The x of x - max(x). Some code subtracts that before a softmax that does so again."""
        difference, shifted = self._made_by(seen, "sub")
        if difference is None or not shifts:
            return None
        greatest = self._reduced(self._floored(shifted.input(difference, 1)), "reduce_max")
        if greatest is None:
            return None
        inputs = shifted.input(difference, 0), greatest
        scores, same = (
            self._shifted(x, shifts - 1) or self._scores(x, Allowance(_MAX_STEPS)) for x in inputs
        )
        return scores if scores and same and scores.key() == same.key() else None

    def _unmasked(self, seen: Seen) -> tuple[Seen, Any]:
        """What `where(mask, x, 0)` keeps, and the mask."""
        select, selected = self._made_by(seen, "select_n")
        for kept, edit in self._selections(select, selected) if select else ():
            if edit.constant == 0:
                return kept, edit.side
        return seen, None

    def _floored(self, seen: Seen) -> Seen:
        """A maximum's `initial` of minus infinity does nothing."""
        node, floored = self._made_by(seen, "max")
        for i in (0, 1) if node else ():
            if node and self._constant(floored.input(node, i)) == -math.inf:
                return floored.input(node, 1 - i)
        return seen

    def _reduced(self, seen: Seen, name: str) -> Seen | None:
        """The input of a reduction over the positions."""
        node, result = self._made_by(seen, name)
        if node is None or len(node.params["axes"]) != 1:
            return None
        (axis,), position = node.params["axes"], self.sides.position
        if node.inputs[0].shape[axis] != position.size or position in flattened(result.view):
            return None
        return Seen(node.inputs[0], inserted(result.view, axis, (position,)))

    def _constant(self, seen: Seen) -> float | None:
        side = self.sides.read(seen)
        is_constant = isinstance(side, Choice) and side.is_constant()
        return float(side.if_true) if isinstance(side, Choice) and is_constant else None

    def _scores(self, given: Seen, steps: Allowance) -> Scores | None:
        node, seen = self._made_by(
            given, "dot_general", "mul", "div", "tanh", "add", "sub", "select_n"
        )
        if node is None or not is_wide(seen.var.dtype) or not steps.take():
            return None
        if self.sides.position not in flattened(seen.view):
            return None
        if node.name == "dot_general":
            return Scores(node, seen.view)
        if node.name == "select_n":
            for kept, edit in self._selections(node, seen):
                if scores := self._scores(kept, steps):
                    return scores.then(edit)
            return None
        for i in (0, 1) if node.name in ("mul", "add") else (0,):
            if scores := self._scores(seen.input(node, i), steps):
                if node.name == "tanh":
                    return scores.then(Edit("tanh"))
                side = seen.input(node, 1 - i)
                if node.name in ("mul", "div"):
                    return self._scaled(scores, side, divides=node.name == "div")
                added = self._added(side, node.name == "sub", Allowance(_MAX_SUMS))
                # In f16 an added mask swallows the scores, which decides a row that sees no key.
                return scores.then(*added, *[Edit("round_f16")] * (seen.var.dtype == F16))
        return None

    def _selections(self, node: Node, seen: Seen) -> list[tuple[Seen, Edit]]:
        """Each way to read a select as `where(mask, kept, constant)`."""
        which = self.sides.read(seen.input(node, 0))
        if len(node.inputs) != 3 or not isinstance(which, Choice) or which.is_constant():
            return []
        if node.inputs[0].dtype != bool:
            return []
        found = []
        for kept_if, kept, other in (True, 2, 1), (False, 1, 2):
            fill = self._constant(seen.input(node, other))
            if fill is not None and not math.isnan(fill):
                mask = which.chooses(bool(which.if_true) == kept_if)
                found.append((seen.input(node, kept), Edit("where", mask, fill)))
        return found

    def _scaled(self, scores: Scores, side: Seen, divides: bool) -> Scores | None:
        is_leading = all(edit.op in ("mul", "scale", "unscale") for edit in scores.edits)
        if factor := self._constant(side):
            factor = 1 / factor if divides else factor
            is_plain = math.isfinite(factor) and (factor > 0 or is_leading)
            return scores.then(Edit("mul", constant=factor)) if is_plain else None
        side = origin(self.sides.makers, side)
        if not is_leading or self.sides.position in flattened(side.view):
            return None
        return scores.then(Edit("unscale" if divides else "scale", side))

    def _added(self, given: Seen, subtracts: bool, sums: Allowance) -> list[Edit]:
        side = self.sides.read(given)
        if isinstance(side, Choice) and not side.is_constant():
            for kept_if in True, False:
                kept, other = (side.if_true, side.if_false)[:: 1 if kept_if else -1]
                if kept == 0:
                    penalty = -float(other) if subtracts else float(other)
                    return [Edit("penalty", side.chooses(kept_if), penalty)]
        node, seen = self._made_by(given, "add")
        # Two masks that were added to each other are each smaller than their sum.
        parts = [seen.input(node, i) for i in (0, 1)] if node and sums.take() else []
        terms = [self._added(part, subtracts, sums) for part in parts]
        if any(edit.op == "penalty" for term in terms for edit in term):
            return [*terms[0], *terms[1]]
        return [Edit("subtract" if subtracts else "add", seen)]
