"""Brings together dots that have one input, such as q, k and v, so that they can share a call.

A product is bound as soon as a step needs its result. Where a model takes q through a norm before
it computes k, that would be too soon.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax_fp8._src.analysis.fp8_flow import fits_an_epilogue
from jax_fp8._src.core.primitive_moves import RESHAPES
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.regions import Regions
from jax_fp8._src.ir.traits import FOLDS, PRODUCTS
from jax_fp8._src.primitives.fusion import may_fuse

# What lies between an argument and its use as a weight or a bias.
_CHEAP = FOLDS | {"fp8_dequantize"}
_MOST_NEEDED = 32


def bring_together(graph: Graph) -> None:
    """In the graph and its bodies. Only the order of steps changes."""
    for node in graph.nodes:
        for body in node.bodies:
            bring_together(body.graph)
    makers = graph.makers()
    families = {dots[0]: dots for dots in _families(graph, makers)}
    if not families:
        return
    for first, dots in families.items():
        for dot in dots:
            dot.inputs[0] = first.inputs[0]
    order = _Order(graph)
    for node in graph.nodes:
        if node in families and node not in order.placed:
            order.place_with_epilogues(families[node])
        order.placed.setdefault(node)
    graph.nodes = list(order.placed)
    graph.replace_nodes({})


def _families(graph: Graph, makers: Mapping[Var, Node]) -> Iterator[list[Node]]:
    """Dots with no other product between them. Further apart, results would wait in memory."""

    def input_of(node: Node) -> object:
        if node.name != "dot_general" or not may_fuse(node.output.aval):
            return node
        # Each of a library's layers may cast the input for itself.
        var = node.inputs[0]
        maker = makers.get(var)
        is_cast = maker is not None and maker.name == "convert_element_type"
        return (maker.inputs[0], var.aval) if maker and is_cast else var

    products = (node for node in graph.nodes if node.name in PRODUCTS or node.bodies)
    groups = (list(dots) for _, dots in itertools.groupby(products, input_of))
    return (dots for dots in groups if len(dots) > 1)


class _Order:
    def __init__(self, graph: Graph) -> None:
        self.regions = Regions(graph)
        self.users: dict[Var, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for var in node.inputs:
                self.users[var].append(node)
        self.placed: dict[Node, None] = {}

    def place_with_epilogues(self, dots: Sequence[Node]) -> None:
        for dot in dots:
            ahead = [dot]
            while ahead:
                node = ahead.pop(0)
                if node not in self.placed and self._place(node):
                    users = self.users[node.output]
                    ahead += [user for user in users if _may_be_absorbed(user, node.output)]

    def _place(self, node: Node) -> bool:
        """Next, after the cheap steps that it needs. Fails if it needs any other."""
        needed = self.regions.needed_by(
            node, self.placed.__contains__, lambda each: each.name in _CHEAP, _MOST_NEEDED
        )
        self.placed.update(dict.fromkeys(needed or ()))
        return needed is not None


def _may_be_absorbed(node: Node, product: Var) -> bool:
    if node.name in (*RESHAPES, "transpose"):
        return True
    return fits_an_epilogue(node) and node.output.shape == product.shape
