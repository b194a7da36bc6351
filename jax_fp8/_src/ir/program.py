"""A whole function for the analyses: its arrays, and who makes and uses each variable."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax

from jax_fp8._src.core.formats import is_floating
from jax_fp8._src.core.jax_internals import is_transposed
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.arguments import Source, closed_over
from jax_fp8._src.ir.graph import Body, Graph, Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS

T = TypeVar("T")

# How many steps a search around one dot may visit. A layer's pattern has far fewer, and without a
# bound each search would run on down the residual stream, which is quadratic in a model's depth.
_REACH = 256


def nearby(search: Iterable[T], reach: int = _REACH) -> list[T]:
    return list(itertools.islice(search, reach))


def floating(variables: Iterable[Var]) -> list[Var]:
    return [var for var in variables if is_floating(var.dtype)]


class Program:
    """Searches go nearest first, and cross the edges of loops, branches and calls."""

    def __init__(self, graph: Graph, arguments: Sequence[Source | None], scope: str = "") -> None:
        self.graph = graph
        # At any depth, in order, and without those that only run a body.
        self.nodes: list[Node] = []
        self.backward: set[Node] = set()
        self.sources = {var: x for var, x in zip(graph.inputs, arguments, strict=False) if x}
        self._constants: dict[int, Source] = {}
        self._maker: dict[Var, Node] = {}
        self._users: dict[Var, list[Node]] = defaultdict(list)
        # The same value on the other side of a body's edge, or in a loop's next step.
        self._before: dict[Var, list[Var]] = defaultdict(list)
        self._after: dict[Var, list[Var]] = defaultdict(list)
        self._add(graph, scope)
        self._name_formats()

    def _name_formats(self) -> None:
        """A closed-over Fp8Array's codes are bytes. The op that reads them has the format."""
        formats = {}
        for node in self.nodes:
            if node.name.startswith("fp8_") and "tree" in node.params:
                args = node.params["tree"].unflatten(node.inputs)
                for x in jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Operand)):
                    if isinstance(x, Operand) and x.byte_format is not None:
                        formats[self._source_of(x.data)] = x.byte_format
        typed = {
            x: replace(x, dtype=format) for x, format in formats.items() if x and x.is_constant
        }
        self.sources = {var: typed.get(source, source) for var, source in self.sources.items()}

    def _source_of(self, var: Any) -> Source | None:
        """If the variable is an argument or a constant, perhaps of an outer graph."""
        while var not in self.sources and self._before.get(var):
            var = self._before[var][0]
        return self.sources.get(var)

    def _add(self, graph: Graph, scope: str) -> None:
        for var, value in graph.constants.items():
            if var.shape:
                # An array is a new variable in each call that closes over it.
                self.sources[var] = self._constants.setdefault(id(value), closed_over(var))
        for node in graph.nodes:
            bodies, names = node.inner_bodies(), f"{scope}/{node.name_stack}"
            for body in bodies:
                self._add_body(node, body, names)
            if node.name == "cond":
                self._users[node.inputs[0]].append(node)
            if bodies:
                continue
            self.nodes.append(node)
            if is_transposed(names):
                self.backward.add(node)
            for var in node.outputs:
                self._maker[var] = node
            for var in node.inputs:
                self._users[var].append(node)

    def _add_body(self, node: Node, body: Body, scope: str) -> None:
        inputs, outputs = body.graph.inputs, body.graph.outputs
        self._add(body.graph, scope)
        edges = list(zip((node.inputs[i] for i in body.args), inputs, strict=True))
        if body.gives_results:
            edges += zip(outputs, node.outputs, strict=True)
            edges += zip(outputs, (inputs[i] for i in body.carried), strict=False)
        for source, target in edges:
            self._after[source].append(target)
            self._before[target].append(source)

    def reached_from(self, start: Sequence[Var]) -> set[Var]:
        """Every variable that depends on one of these."""
        waiting, found = list(start), set[Var]()
        while waiting:
            if (var := waiting.pop()) not in found:
                found.add(var)
                waiting += self._after.get(var, ())
                waiting += (x for node in self._users.get(var, ()) for x in node.outputs)
        return found

    def downstream(self, start: Iterable[Var], passes: Callable[[Node], bool]) -> Iterator[Node]:
        """The steps that use these variables, and on from each step that `passes`."""
        waiting, seen = deque(start), set[Var | Node]()
        while waiting:
            var = waiting.popleft()
            if var in seen:
                continue
            seen.add(var)
            waiting += self._after.get(var, ())
            for node in self._users.get(var, ()):
                if node not in seen:
                    seen.add(node)
                    yield node
                    waiting += node.outputs if passes(node) else ()

    def upstream(
        self, start: Iterable[Var], follows: Callable[[Node], Iterable[Var]]
    ) -> Iterator[Node]:
        """The steps that make these variables, and back through the inputs that `follows` gives."""
        waiting, seen = deque(start), set[Var]()
        while waiting:
            var = waiting.popleft()
            if var in seen:
                continue
            seen.add(var)
            waiting += self._before.get(var, ())
            if node := self._maker.get(var):
                yield node
                waiting += follows(node)

    def dots_behind(self, variables: Iterable[Var]) -> list[Node]:
        """The nearest dots that give these their values. Indices and masks are not followed."""
        found = self.upstream(
            floating(variables), lambda node: () if node.name in ALL_DOTS else floating(node.inputs)
        )
        return [node for node in nearby(found) if node.name in ALL_DOTS]
