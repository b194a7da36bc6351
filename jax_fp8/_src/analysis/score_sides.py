"""Reads the masks and biases of attention's scores as expressions.

A mask that compares positions is then never made in memory, where it would grow with the square of
the context. Whatever is not understood is an array, which is always right.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fp8._src.analysis.axes import Axis, Makers, Seen, flattened, origin, unsplit
from jax_fp8._src.core.formats import BOOL, is_floating
from jax_fp8._src.ir.graph import Graph, Node

# How many steps one mask may be read through. A depth would not do: `m & m.T` has two ways back.
_MAX_STEPS = 96


class Allowance:
    """The steps that a search may still visit."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def take(self) -> bool:
        self._left -= 1
        return self._left >= 0


class Positions(NamedTuple):
    """Counts along these indices."""

    axes: tuple[Axis, ...]


class Condition(NamedTuple):
    """One of the score program's conditions, on integers or truths."""

    op: str
    inputs: tuple["Term", ...]


Term = Seen | Positions | Condition | int


class Choice(NamedTuple):
    """One of two numbers. Without a `truth` they are the same, and it is a constant."""

    truth: Term | None
    if_false: Any
    if_true: Any

    def is_constant(self) -> bool:
        return self.truth is None

    def chooses(self, truth: bool) -> Term:
        """The term that holds wherever its own truth is this."""
        assert self.truth is not None
        return self.truth if truth else Condition("not", (self.truth,))


def key_of(term: Any) -> Any:
    """Equal for terms that have equal values."""
    if isinstance(term, Seen):
        return term.key()
    if isinstance(term, Positions):
        return unsplit(term.axes)
    return tuple(map(key_of, term)) if isinstance(term, tuple | list) else term


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "convert_element_type": lambda x: x,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "div": np.divide,
    "pow": np.power,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_COMPARISONS = ("lt", "le", "eq", "ne")
_MIRRORED = {"gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class SideReader:
    graph: Graph
    makers: Makers
    position: Axis

    def read(self, given: Seen) -> Choice | Seen:
        return self._read(given, Allowance(_MAX_STEPS))

    def _read(self, given: Seen, steps: Allowance) -> Choice | Seen:
        seen = origin(self.makers, given, through_casts=False)
        if (number := self._number(seen)) is not None:
            return Choice(None, number, number)
        node, found = self.makers.get(seen.var), None
        # XLA may as well make what grows only with the rows, or only with the keys.
        if node and (self._is_large(seen) or not flattened(seen.view)) and steps.take():
            found = self._comparison(node, seen, steps) or self._computed(node, seen, steps)
        if found is None and seen.var.dtype == BOOL:
            return Choice(seen, np.False_, np.True_)
        return found or seen

    def _number(self, seen: Seen) -> Any:
        value = self.graph.constants.get(seen.var)
        if value is None or isinstance(value, jax.Array) or np.size(value) != 1:
            return None
        return np.asarray(value, seen.var.dtype).reshape(())

    def _is_large(self, seen: Seen) -> bool:
        axes = flattened(seen.view)
        return self.position in axes and len(axes) > 1

    def _computed(self, node: Node, seen: Seen, steps: Allowance) -> Choice | None:
        """A step on choices, by trying it on each outcome of their truths."""
        is_float = is_floating(seen.var.dtype)
        function = _ON_NUMBERS.get(node.name) or (_ON_FLOATS.get(node.name) if is_float else None)
        if function is None:
            return None
        read = [self._read(seen.input(node, i), steps) for i in range(len(node.inputs))]
        inputs = [each for each in read if isinstance(each, Choice)]
        varying = [each for each in inputs if not each.is_constant()]
        if len(inputs) != len(read) or len(varying) > 2:
            return None
        outcomes = {}
        for truths in itertools.product((False, True), repeat=len(varying)):
            given = iter(truths)
            numbers = [x.if_true if x.is_constant() or next(given) else x.if_false for x in inputs]
            with np.errstate(all="ignore"):
                outcomes[truths] = np.asarray(function(*numbers)).astype(seen.var.dtype)
        return _as_choice(varying, outcomes)

    def _comparison(self, node: Node, seen: Seen, steps: Allowance) -> Choice | None:
        op = _MIRRORED.get(node.name, node.name)
        if op not in _COMPARISONS or node.inputs[0].dtype != np.int32 or not self._is_large(seen):
            return None
        # A mask of zeros and ones that is compared with a number is still a choice.
        if choice := self._computed(node, seen, steps):
            return choice
        a, b = (self._integer(seen.input(node, i), steps) for i in range(2))
        return Choice(
            Condition(op, (b, a) if node.name in _MIRRORED else (a, b)), np.False_, np.True_
        )

    def _integer(self, given: Seen, steps: Allowance) -> Term:
        seen = origin(self.makers, given)
        if (number := self._number(seen)) is not None:
            return int(number)
        node = self.makers.get(seen.var)
        if node is None or not self._is_large(seen) or not steps.take():
            return seen
        if node.name == "iota":
            return Positions(seen.view[node.params["dimension"]])
        if node.name not in ("add", "sub", "abs"):
            return seen
        inputs = [self._integer(seen.input(node, i), steps) for i in range(len(node.inputs))]
        return Condition(node.name, tuple(inputs))


def _as_choice(varying: Sequence[Choice], outcomes: dict[tuple[bool, ...], Any]) -> Choice | None:
    """A choice, if all of the outcomes but one are the same."""
    numbers = list(outcomes.values())
    if any(each != each for each in numbers):
        return None
    if all(each == numbers[0] for each in numbers):
        return Choice(None, numbers[0], numbers[0])
    if len(varying) == 1:
        return Choice(varying[0].truth, *numbers)
    for truths, odd_one in outcomes.items():
        others = [number for each, number in outcomes.items() if each != truths]
        if all(each == others[0] for each in others):
            both = tuple(x.chooses(truth) for x, truth in zip(varying, truths, strict=True))
            return Choice(Condition("and", both), others[0], odd_one)
    return None
