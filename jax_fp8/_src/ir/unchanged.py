"""Finds the results of a function that are just its arguments again.

An optimizer adds zeros to a frozen weight, and `nnx.jit` passes every variable through a call.
Neither changes it, and so neither may turn an FP8 weight into a wide one.
"""

import enum
from collections.abc import Sequence
from typing import Any

from jax_fp8._src.ir.graph import Body, Graph, Node, Var, is_zero_literal
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import Trait, having

_KEEP_ZERO = having(Trait.KEEPS_ZERO)


class _Other(enum.Enum):
    ZERO = enum.auto()
    ANYTHING = enum.auto()


# A variable stands for any value that equals it.
_Fact = Var | _Other


def first_equals(graph: Graph, given: Sequence[Var]) -> list[Var | None]:
    """For each output, the one of the `given` variables that it is known to equal, if any."""
    return [fact if isinstance(fact, Var) else None for fact in _facts(graph, given)]


def are_zeros(graph: Graph) -> list[bool]:
    """For each output."""
    return [fact is _Other.ZERO for fact in _facts(graph, ())]


def _facts(graph: Graph, given: Sequence[Var]) -> list[_Fact]:
    transfer = _Equality(set(given))
    facts = propagate(graph, transfer, [transfer.constant(var, None) for var in graph.inputs])
    return [facts[var] for var in graph.outputs]


class _Equality(Transfer[_Fact]):
    def __init__(self, given: set[Var]) -> None:
        self._given = given

    def constant(self, var: Var, value: Any) -> _Fact:
        if var in self._given:
            return var
        return _Other.ZERO if is_zero_literal(var, value) else _Other.ANYTHING

    def step(self, node: Node, inputs: Sequence[_Fact]) -> Sequence[_Fact]:
        fact = _after(node, inputs)
        return [var if var in self._given else _typed(fact, var) for var in node.outputs]

    def join(self, node: Node, first: _Fact, second: _Fact) -> _Fact:
        return first if first is second else _Other.ANYTHING

    def enter(self, node: Node, body: Body, index: int, outer: _Fact) -> _Fact:
        return _typed(outer, body.graph.inputs[index])

    def leave(self, node: Node, body: Body, index: int, inner: _Fact) -> _Fact:
        # A call that is not inlined places its results, and the argument may lie otherwise.
        is_placed = node.name in ("jit", "shard_map")
        return _Other.ANYTHING if is_placed else _typed(inner, node.outputs[index])


def _after(node: Node, inputs: Sequence[_Fact]) -> _Fact:
    if node.name in ("add", "add_any", "sub") and inputs[1] is _Other.ZERO:
        return inputs[0]
    if node.name in ("add", "add_any") and inputs[0] is _Other.ZERO:
        return inputs[1]
    if node.name in ("copy", "name", "stop_gradient", "convert_element_type"):
        return inputs[0]
    if node.name == "select_n" and len(set(inputs[1:])) == 1:
        return inputs[1]
    # A learning rate or a clipping factor is a scalar, and is taken to be finite.
    is_scaled = node.name in ("mul", "div") and not all(var.shape for var in node.inputs)
    scaled = inputs if node.name == "mul" and is_scaled else inputs[:1]
    is_zero = (is_scaled or node.name in _KEEP_ZERO) and _Other.ZERO in scaled
    return _Other.ZERO if is_zero else _Other.ANYTHING


def _typed(fact: _Fact, var: Var) -> _Fact:
    """A cast or a broadcast of an array is another array."""
    is_other = isinstance(fact, Var) and (fact.shape, fact.dtype) != (var.shape, var.dtype)
    return _Other.ANYTHING if is_other else fact
