"""Runs of steps within a graph that a pass treats as one."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_fp8._src.core import compat
from jax_fp8._src.ir.graph import Graph, Node, Var


class Regions:
    """For a graph as it is now."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.makers = graph.nodes, graph.makers()
        self.positions = {node: i for i, node in enumerate(graph.nodes)}

    def ending(self, last: Node, takes: Callable[[Node], bool], most: int) -> list[Node]:
        """`last`, and the steps before it that nothing else needs, in order."""
        taken: list[Node] = []
        uses = Counter({var: var.uses for var in last.outputs})
        # The latest first, so that each step comes after all of its users.
        ahead = [-self.positions[last]]
        while ahead and len(taken) < most:
            node = self.nodes[-heapq.heappop(ahead)]
            if all(uses[var] == var.uses for var in node.outputs) and takes(node):
                taken.append(node)
                uses.update(node.inputs)
                made = {-self.positions[self.makers[x]] for x in node.inputs if x in self.makers}
                ahead = sorted({*ahead, *made})
        return taken[::-1]

    def needed_by(
        self, last: Node, is_made: Callable[[Node], bool], takes: Callable[[Node], bool], most: int
    ) -> list[Node] | None:
        """`last`, and every step that it needs and that is not made yet, in order.

        None if one of those is not taken, or if there are too many.
        """
        needed, ahead = {last}, [last]
        while ahead:
            makers = {self.makers[var] for var in ahead.pop().inputs if var in self.makers}
            new = [node for node in makers - needed if not is_made(node)]
            if len(needed) > most or not all(map(takes, new)):
                return None
            needed.update(new)
            ahead += new
        return sorted(needed, key=self.positions.__getitem__)


def inputs_of(nodes: Sequence[Node]) -> list[Var]:
    made = {var for node in nodes for var in node.outputs}
    return list(dict.fromkeys(var for node in nodes for var in node.inputs if var not in made))


def run(nodes: Sequence[Node], inputs: Mapping[Var, Any]) -> list[Any]:
    """Binds the steps again, and gives the last one's results."""
    values = {var: inputs[var] for var in inputs_of(nodes)}
    for node in nodes:
        with node.context():
            results = compat.bind_again(node.eqn, [values[var] for var in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return results
