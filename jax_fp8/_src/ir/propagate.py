"""Carries a fact about each variable forwards through a graph, its loops and its branches.

An analysis says what one step does to its facts. This module owns the order, the bodies and the
fixed points. It recurses only where bodies nest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jax_fp8._src.ir.graph import Body, Graph, Node, Var

Fact = TypeVar("Fact")


class Transfer(ABC, Generic[Fact]):
    # Whether to look inside the calls that are kept whole for their derivative rules.
    reads_definitions = False

    @abstractmethod
    def constant(self, var: Var, value: Any) -> Fact: ...

    @abstractmethod
    def step(self, node: Node, inputs: Sequence[Fact]) -> Sequence[Fact]:
        """For each output of a node that has no body."""

    @abstractmethod
    def join(self, node: Node, first: Fact, second: Fact) -> Fact:
        """What holds of a value that may be either. Repeated joins must come to rest.

        `first` is a loop's carry so far, or one branch's result. `second` is what a step of the
        loop returns for it, or another branch's result.
        """

    def enter(self, node: Node, body: Body, index: int, outer: Fact) -> Fact:
        """For the body's input at this index, from the node's input that it stands for."""
        return outer

    def leave(self, node: Node, body: Body, index: int, inner: Fact) -> Fact:
        """For the node's output at this index, from the body's."""
        return inner


def propagate(graph: Graph, transfer: Transfer[Fact], inputs: Sequence[Fact]) -> dict[Var, Fact]:
    """The fact of every variable, those of bodies too."""
    run = _Run(transfer)
    run.follow(graph, inputs)
    return run.facts


class _Run(Generic[Fact]):
    def __init__(self, transfer: Transfer[Fact]) -> None:
        self.transfer = transfer
        self.facts: dict[Var, Fact] = {}
        self._last_inputs: dict[Graph, Sequence[Fact]] = {}

    def follow(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        facts, transfer = self.facts, self.transfer
        # Otherwise each loop around another would double the visits to the inner one.
        if self._last_inputs.get(graph) != inputs:
            self._last_inputs[graph] = inputs
            facts.update(zip(graph.inputs, inputs, strict=True))
            facts.update((var, transfer.constant(var, x)) for var, x in graph.constants.items())
            for node in graph.nodes:
                given = [facts[var] for var in node.inputs]
                bodies = node.inner_bodies() if transfer.reads_definitions else node.bodies
                results = (
                    self._through(node, bodies, given) if bodies else transfer.step(node, given)
                )
                facts.update(zip(node.outputs, results, strict=True))
        return [facts[var] for var in graph.outputs]

    def _through(self, node: Node, bodies: Sequence[Body], given: Sequence[Fact]) -> list[Fact]:
        transfer, carry, results = self.transfer, list[Fact](), list[Fact]()
        # A `while` loop's predicate comes first, and reads the carry that its body settles on.
        for body in reversed(bodies):
            entering = [transfer.enter(node, body, i, given[j]) for i, j in enumerate(body.args)]
            if not body.gives_results:
                self.follow(body.graph, [*entering[: body.carried.start], *carry])
                continue
            carry, outputs = self._settle(node, body, entering)
            leaving = [transfer.leave(node, body, i, each) for i, each in enumerate(outputs)]
            pairs = zip(leaving, results, strict=False)
            results = [transfer.join(node, *pair) for pair in pairs] if results else leaving
        return results

    def _settle(self, node: Node, body: Body, inputs: list[Fact]) -> tuple[list[Fact], list[Fact]]:
        """The carry at its fixed point, and the outputs. A loop may also run no step at all."""
        start, stop = body.carried.start, body.carried.stop
        while True:
            outputs, carry = self.follow(body.graph, inputs), inputs[start:stop]
            joined = [self.transfer.join(node, *x) for x in zip(carry, outputs, strict=False)]
            if joined == carry:
                return carry, [*carry, *outputs[len(carry) :]]
            inputs = [*inputs[:start], *joined, *inputs[stop:]]
