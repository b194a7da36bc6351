"""Which steps feed which, across the edges of loops, branches and calls.

A loop is followed for one step: what it carries out does not come round again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8.formats import is_floating


def floating(variables: Iterable[Var]) -> list[Var]:
    return [var for var in variables if is_floating(var.dtype)]


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.graphs: list[Graph] = []
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        self._maker: dict[Var, Node] = {}
        self._users: dict[Var, list[Node]] = defaultdict(list)
        # The same value on the other side of a body's edge.
        self._before: dict[Var, list[Var]] = defaultdict(list)
        self._after: dict[Var, list[Var]] = defaultdict(list)
        self._add(graph)

    def _add(self, graph: Graph) -> None:
        self.graphs.append(graph)
        self.constants |= graph.constants
        for node in graph.nodes:
            if not node.bodies:
                self.nodes.append(node)
                self._maker |= dict.fromkeys(node.outputs, node)
                for var in node.inputs:
                    self._users[var].append(node)
            elif node.name == "cond":
                self._users[node.inputs[0]].append(node)
            for body in node.bodies:
                self._link((node.inputs[i] for i in body.args), body.graph.inputs)
                self._add(body.graph)
                if body.gives_results:
                    self._link(body.graph.outputs, node.outputs)

    def _link(self, sources: Iterable[Var], targets: Iterable[Var]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._after[source].append(target)
            self._before[target].append(source)

    def downstream(self, start: Iterable[Var], passes: Callable[[Node], bool]) -> list[Node]:
        """The steps that use these variables, and on from each step that `passes`."""
        waiting, found = list(start), dict[Node, None]()
        while waiting:
            var = waiting.pop()
            waiting += self._after[var]
            for node in self._users[var]:
                if node not in found:
                    found[node] = None
                    waiting += node.outputs if passes(node) else ()
        return list(found)

    def dots_behind(self, variables: Iterable[Var]) -> list[Node]:
        """The nearest dots that give these their values. Indices and masks are not followed."""
        found = self.upstream(
            floating(variables), lambda node: () if node.name in ALL_DOTS else floating(node.inputs)
        )
        return [each for each in found if isinstance(each, Node) and each.name in ALL_DOTS]

    def origins(self, var: Var, moves: Callable[[Node], bool]) -> list[Node]:
        """The steps that make the variable's elements, behind those that `moves` passes over."""
        found = self.upstream([var], lambda node: node.inputs[:1] if moves(node) else ())
        return [each for each in found if isinstance(each, Node) and not moves(each)]

    def upstream(
        self, start: Iterable[Var], follows: Callable[[Node], Iterable[Var]]
    ) -> Iterator[Node | Var]:
        """The steps that make these variables, and back through the inputs that `follows` gives.

        It also yields each of the function's inputs and constants that it reaches.
        """
        waiting, seen = list(start), set[Var]()
        while waiting:
            var = waiting.pop()
            if var in seen:
                continue
            seen.add(var)
            if var in self._maker:
                yield self._maker[var]
                waiting += follows(self._maker[var])
            elif self._before[var]:
                waiting += self._before[var]
            else:
                yield var
