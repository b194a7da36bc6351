"""Reads back from a softmax's input to the dot that made the scores."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_fp8._src.analysis.axes import Seen, View, flattened, made_by, origin, unsplit
from jax_fp8._src.analysis.score_sides import Allowance, Choice, SideReader, key_of
from jax_fp8._src.core.formats import F16, is_wide
from jax_fp8._src.ir.graph import Node

# How many steps a search may visit: of the scores, and of a sum that is added.
_MAX_STEPS, _MAX_SUMS = 48, 8
_STEPS = ("dot_general", "mul", "div", "tanh", "add", "sub", "select_n", "min", "max", "clamp")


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


@dataclass(frozen=True)
class ScoreReader:
    sides: SideReader
    # The steps at which a search ended, for `explain`. Some are only dead ends beside the way.
    stops: list[Node] = field(default_factory=list)

    def origin(self, seen: Seen) -> Seen:
        return origin(self.sides.makers, seen)

    def made_by(self, seen: Seen, *names: str) -> tuple[Node | None, Seen]:
        return made_by(self.sides.makers, seen, *names)

    def stop_at(self, seen: Seen) -> None:
        if (node := self.sides.makers.get(self.origin(seen).var)) is not None:
            self.stops.append(node)

    def constant(self, seen: Seen) -> float | None:
        side = self.sides.read(seen)
        is_constant = isinstance(side, Choice) and side.is_constant()
        return float(side.if_true) if isinstance(side, Choice) and is_constant else None

    def scores(self, given: Seen, steps: Allowance | None = None) -> Scores | None:
        found = self._after_a_step(given, steps or Allowance(_MAX_STEPS))
        if found is None:
            self.stop_at(given)
        return found

    def _after_a_step(self, given: Seen, steps: Allowance) -> Scores | None:
        node, seen = self.made_by(given, *_STEPS)
        if node is None or not is_wide(seen.var.dtype) or not steps.take():
            return None
        if self.sides.position not in flattened(seen.view):
            return None
        if node.name == "dot_general":
            return Scores(node, seen.view)
        if node.name == "select_n":
            for kept, edit in self.selections(node, seen):
                if scores := self.scores(kept, steps):
                    return scores.then(edit)
            return None
        if node.name in ("min", "max", "clamp"):
            return self._clipped(node, seen, steps)
        for i in (0, 1) if node.name in ("mul", "add") else (0,):
            if scores := self.scores(seen.input(node, i), steps):
                if node.name == "tanh":
                    return scores.then(Edit("tanh"))
                side = seen.input(node, 1 - i)
                if node.name in ("mul", "div"):
                    return self._scaled(scores, side, divides=node.name == "div")
                added = self._added(side, node.name == "sub", Allowance(_MAX_SUMS))
                # In f16 an added mask swallows the scores, which decides a row that sees no key.
                return scores.then(*added, *[Edit("round_f16")] * (seen.var.dtype == F16))
        return None

    def _clipped(self, node: Node, seen: Seen, steps: Allowance) -> Scores | None:
        inputs = [seen.input(node, i) for i in range(len(node.inputs))]
        if node.name == "clamp":
            kept, limits = inputs[1], {"max": inputs[0], "min": inputs[2]}
        else:
            kept, limit = inputs if self.constant(inputs[0]) is None else inputs[::-1]
            limits = {node.name: limit}
        edits = [Edit(op, constant=self.constant(limit)) for op, limit in limits.items()]
        if any(edit.constant is None or math.isnan(edit.constant) for edit in edits):
            return None
        scores = self.scores(kept, steps)
        return scores and scores.then(*edits)

    def selections(self, node: Node, seen: Seen) -> list[tuple[Seen, Edit]]:
        """Each way to read a select as `where(mask, kept, constant)`."""
        which = self.sides.read(seen.input(node, 0))
        if len(node.inputs) != 3 or not isinstance(which, Choice) or which.is_constant():
            return []
        if node.inputs[0].dtype != bool:
            return []
        found = []
        for kept_if, kept, other in (True, 2, 1), (False, 1, 2):
            fill = self.constant(seen.input(node, other))
            if fill is not None and not math.isnan(fill):
                mask = which.chooses(bool(which.if_true) == kept_if)
                found.append((seen.input(node, kept), Edit("where", mask, fill)))
        return found

    def _scaled(self, scores: Scores, side: Seen, divides: bool) -> Scores | None:
        is_leading = all(edit.op in ("mul", "scale", "unscale") for edit in scores.edits)
        if factor := self.constant(side):
            factor = 1 / factor if divides else factor
            is_plain = math.isfinite(factor) and (factor > 0 or is_leading)
            return scores.then(Edit("mul", constant=factor)) if is_plain else None
        side = self.origin(side)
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
        node, seen = self.made_by(given, "add")
        # Two masks that were added to each other are each smaller than their sum.
        parts = [seen.input(node, i) for i in (0, 1)] if node and sums.take() else []
        terms = [self._added(part, subtracts, sums) for part in parts]
        if any(edit.op == "penalty" for term in terms for edit in term):
            return [*terms[0], *terms[1]]
        return [Edit("subtract" if subtracts else "add", seen)]
