"""Reads a softmax of scores: exp(x - max(x)) over its sum, with any sink and any mask after it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_fp8._src.analysis.axes import Axis, Seen, flattened, is_strided
from jax_fp8._src.analysis.score_sides import Choice, key_of
from jax_fp8._src.analysis.score_steps import Edit, ScoreReader, Scores
from jax_fp8._src.core.blocks import inserted, replaced
from jax_fp8._src.native.scores import FAR_BELOW_ANY_SCORE

_MAX_SHIFTS = 3


class Softmax(NamedTuple):
    scores: Scores
    # One more score for each row, which takes a share of the weight and has no value.
    sink: Seen | None = None
    # Whether a row with no key gives zeros, where the plain softmax would give NaN.
    zeroes_empty_rows: bool = False

    def key(self) -> Any:
        return self.scores.key(), key_of(self.sink)


class _Masked(NamedTuple):
    """What `where(mask, x, 0)` or `x * mask` keeps."""

    kept: Seen
    mask: Any = None
    clears_nan: bool = True


@dataclass(frozen=True)
class SoftmaxReader:
    reader: ScoreReader

    @property
    def _position(self) -> Axis:
        return self.reader.sides.position

    def of_weights(self, weights: Seen) -> Softmax | None:
        final = self._unmasked(weights)
        division, quotient = self.reader.made_by(self._with_sink(final.kept), "div")
        if division is None:
            self.reader.stop_at(quotient)
            return None
        found = self._of_quotient(quotient.input(division, 0), quotient.input(division, 1), final)
        if found is None:
            self.reader.stop_at(weights)
        return found

    def of_powers(self, powers: Seen, total: Seen) -> Softmax | None:
        """Where the division comes after the product with the values."""
        masked = self._unmasked(powers)
        # No mask comes after the division, and so none can clear a NaN that it makes.
        return self._of_quotient(masked.kept, total, masked._replace(clears_nan=False))

    def _of_quotient(self, numerator: Seen, total: Seen, final: _Masked) -> Softmax | None:
        exp, powers = self.reader.made_by(numerator, "exp")
        if exp is None:
            self.reader.stop_at(powers)
            return None
        total, extra = self._terms(total)
        summed = self._reduced(total, "reduce_sum", like=powers)
        softmax = self._shifted(powers.input(exp, 0))
        if summed is None or softmax is None:
            return None
        summed, sum_mask, _ = self._unmasked(summed)
        if self.reader.origin(summed).key() != powers.key():
            return None
        softmax = self._with_extra_term(softmax, powers.input(exp, 0), extra)
        if softmax is None or (final.mask is None and sum_mask is None):
            return softmax
        return _masked_again(softmax, final, sum_mask)

    # A sink is either joined to the scores and cut from the weights, or added to the sum.

    def _with_sink(self, weights: Seen) -> Seen:
        """The weights before a first or a last one is cut off. That axis is not the position."""
        cut, seen = self.reader.made_by(weights, "slice")
        if cut is None or (self._position,) not in seen.view or is_strided(cut):
            return weights
        axis, source = seen.view.index((self._position,)), cut.inputs[0]
        if source.shape != replaced(seen.var.shape, axis, self._position.size + 1):
            return weights
        longer = _WithSink(source.shape[axis], False, first=cut.params["start_indices"][axis])
        return Seen(source, replaced(seen.view, axis, (longer,)))

    def _joined(self, seen: Seen, longer: "_WithSink") -> Softmax | None:
        join, seen = self.reader.made_by(seen, "concatenate")
        if join is None or len(join.inputs) != 2:
            return None
        axis = join.params["dimension"]
        scores, sink = join.inputs[:: -1 if longer.first else 1]
        if seen.view[axis] != (longer,) or sink.shape[axis] != 1:
            return None
        found = self.reader.scores(Seen(scores, replaced(seen.view, axis, (self._position,))))
        return found and Softmax(
            found, self.reader.origin(Seen(sink, replaced(seen.view, axis, ()))), True
        )

    def _terms(self, total: Seen) -> tuple[Seen, Seen | None]:
        """The sum over the keys, and any power that is added to it."""
        add, seen = self.reader.made_by(total, "add")
        for i in (0, 1) if add else ():
            if add and self.reader.made_by(seen.input(add, i), "exp")[0]:
                return seen.input(add, 1 - i), seen.input(add, i)
        return total, None

    def _with_extra_term(
        self, softmax: Softmax, shifted: Seen, extra: Seen | None
    ) -> Softmax | None:
        """It must be exp(sink - shift), with the shift of the scores."""
        if extra is None:
            return softmax if softmax.sink is None or _longer_axis(shifted) else None
        exp, power = self.reader.made_by(extra, "exp")
        assert exp is not None
        own, other = (self._difference(x) for x in (shifted, power.input(exp, 0)))
        if own is None or other is None or own[1].key() != other[1].key():
            return None
        sink, is_shifted_once = other[0], self.reader.scores(own[0]) is not None
        is_same = softmax.sink is None or softmax.sink.key() == sink.key()
        return softmax._replace(sink=sink) if is_same and is_shifted_once else None

    def _difference(self, given: Seen) -> tuple[Seen, Seen] | None:
        node, seen = self.reader.made_by(given, "sub")
        if node is None:
            return None
        return self.reader.origin(seen.input(node, 0)), self.reader.origin(seen.input(node, 1))

    def _shifted(self, seen: Seen, shifts: int = _MAX_SHIFTS) -> Softmax | None:
        """The x of x - max(x). Some code subtracts that before a softmax that does so again."""
        parts = self._difference(seen) if shifts else None
        if parts is None:
            return None
        scores, (shift, floor) = parts[0], self._floored(parts[1])
        greatest = self._reduced(shift, "reduce_max", like=scores)
        own = self._shifted(scores, shifts - 1) or self._unshifted(scores)
        if greatest is None or own is None:
            return None
        same = self._shifted(greatest, shifts - 1) or self._unshifted(greatest)
        if same is None or own.key() != same.key():
            return None
        if floor is None:
            return own
        return Softmax(own.scores, floor, True) if own.sink is None else None

    def _unshifted(self, seen: Seen) -> Softmax | None:
        if longer := _longer_axis(seen):
            return self._joined(seen, longer)
        scores = self.reader.scores(seen)
        return scores and Softmax(scores)

    def _floored(self, seen: Seen) -> tuple[Seen, Seen | None]:
        """A maximum over the keys, and any sink that joins it. Minus infinity is none."""
        node, floored = self.reader.made_by(seen, "max")
        for i in (0, 1) if node else ():
            assert node is not None
            floor, rest = self.reader.origin(floored.input(node, i)), floored.input(node, 1 - i)
            if self.reader.constant(floor) == -math.inf:
                return rest, None
            if self.reader.made_by(rest, "reduce_max")[0]:
                return rest, floor
        return seen, None

    def _reduced(self, seen: Seen, name: str, like: Seen) -> Seen | None:
        """The input of a reduction over the positions, as `like` has those."""
        node, result = self.reader.made_by(seen, name)
        if node is None or len(node.params["axes"]) != 1:
            return None
        (axis,), position = node.params["axes"], _longer_axis(like) or self._position
        if node.inputs[0].shape[axis] != position.size or position in flattened(result.view):
            return None
        return Seen(node.inputs[0], inserted(result.view, axis, (position,)))

    def _unmasked(self, given: Seen) -> _Masked:
        node, seen = self.reader.made_by(given, "select_n", "mul")
        if node is not None and node.name == "select_n":
            for kept, edit in self.reader.selections(node, seen):
                if edit.constant == 0:
                    return _Masked(kept, edit.side)
        elif node is not None:
            for i in (0, 1):
                if not self.reader.made_by(seen.input(node, 1 - i), "div", "exp", "slice")[0]:
                    continue
                factor = self.reader.sides.read(seen.input(node, i))
                if isinstance(factor, Choice) and {float(x) for x in factor[1:]} == {0, 1}:
                    return _Masked(seen.input(node, 1 - i), factor.chooses(factor[2] == 1), False)
        return _Masked(given)


@dataclass(eq=False)
class _WithSink(Axis):
    """The positions and a sink. They begin at `first`."""

    first: int = 0


def _longer_axis(seen: Seen) -> _WithSink | None:
    return next((axis for axis in flattened(seen.view) if isinstance(axis, _WithSink)), None)


def _masked_again(softmax: Softmax, final: _Masked, sum_mask: Any) -> Softmax | None:
    """Such masks only zero weights that are zero already, and those of a row with no key."""
    *earlier, last = softmax.scores.edits or (Edit(""),)
    if any(edit.side is not None and "scale" not in edit.op for edit in earlier):
        # That row could not be told from one that another mask has emptied, which gives no zeros.
        return None
    if last.op not in ("where", "penalty") or (last.constant or 0) > FAR_BELOW_ANY_SCORE:
        return None
    if any(key_of(mask) != key_of(last.side) for mask in (final.mask, sum_mask or final.mask)):
        return None
    # An empty row's weights are NaN if its scores are infinite, or if its sum is masked to zero.
    is_infinite = last.constant == -math.inf
    zeroes = final.clears_nan or not (is_infinite or sum_mask is not None)
    if softmax.sink is not None and not zeroes:
        return None
    edits = (*earlier, Edit("where", last.side, -math.inf))
    return Softmax(softmax.scores._replace(edits=edits), softmax.sink, zeroes)
