"""Follows a function's arrays through the steps that only move them, to their dots and lookups."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_fp8._src.ir.graph import Body, Graph, Node, Var
from jax_fp8.blocks import permuted
from jax_fp8.formats import is_wide
from jax_fp8.movement import MOVEMENTS, move_lineage
from jax_fp8.moves import Lineage
from jax_fp8.primitives.contraction import DOTS, Contraction


class Factors(NamedTuple):
    """What a dot multiplies."""

    contraction: Contraction
    operands: Sequence[Var]
    group_sizes: Var | None

    def depth(self) -> int:
        return math.prod(permuted(self.operands[0].shape, self.contraction.contracting[0]))

    def width(self, side: int) -> int:
        """An operand's rows or columns."""
        shape = self.operands[side].shape
        return math.prod(permuted(shape, self.contraction.free(side, len(shape))))


def factors_of(node: Node) -> Factors | None:
    if node.name == "fp8_dot":
        args = node.params["tree"].unflatten(node.inputs)
        operands = [x.data for x in args.operands]
        return Factors(node.params["op"].contraction, operands, args.group_sizes)
    contraction = Contraction.of_equation(node.eqn) if node.name in DOTS else None
    if contraction is None:
        return None
    return Factors(contraction, node.inputs[:2], node.inputs[2] if contraction.grouped else None)


def long_window_axes(node: Node) -> list[int] | None:
    """For a step that indexes an array, the axes along which it takes several elements."""
    if node.name not in ("gather", "dynamic_slice"):
        return None
    return [axis for axis, size in enumerate(node.params["slice_sizes"]) if size > 1]


def looks_up(node: Node) -> bool:
    """Whether the node takes rows of a table, as opposed to whole matrices of a stack."""
    axes = long_window_axes(node)
    return axes is not None and len(axes) < 2


def only_moves(node: Node) -> bool:
    # Trees that were stored with a reversed weight wide must still restore into a new target.
    moves = node.name in MOVEMENTS and node.name != "rev" and not looks_up(node)
    return moves and is_wide(node.output.dtype)


class DotUse(NamedTuple):
    weight: Var
    node: Node
    factors: Factors
    side: int
    # The weight's own axes that the dot sums over, and those that reach its result.
    contracting: tuple[int, ...]
    kept: frozenset[int]


class _View(NamedTuple):
    """A value that is a weight rearranged: for each of its axes, the weight's axes in it."""

    weight: Var
    axes: Lineage
    # Computed from the weight by a step that does not fold, so that only a lookup in it counts.
    altered: bool = False

    def weight_axes(self, axes: Sequence[int]) -> frozenset[int]:
        return frozenset[int]().union(*permuted(self.axes, axes))


# The weights that a value is made of.
_Views = tuple[_View, ...]


def _entering(body: Body, views: Sequence[_Views]) -> list[_Views]:
    """The views of a body's inputs, from those of its node's."""
    entering = [views[position] for position in body.args]
    for i in body.carried:
        entering[i] = ()
    for i in body.sliced:
        entering[i] = tuple(view._replace(axes=view.axes[1:]) for view in entering[i])
    return entering


def _altered(views: _Views) -> _Views:
    return tuple(view._replace(altered=True) for view in views)


class Uses:
    """How a graph uses some of its inputs and constants, which are wide and have several axes."""

    def __init__(self, graph: Graph, weights: Sequence[Var]) -> None:
        # Of "dot", "gather" and "other".
        self.kinds: dict[Var, set[str]] = defaultdict(set)
        self.dots: dict[Var, list[DotUse]] = {}
        self.in_dot: dict[Node, list[DotUse]] = {}
        # The same, with the weights that were scaled or otherwise altered on the way.
        self.near_dot: dict[Node, list[DotUse]] = {}
        # The axes of the vectors that a table's first lookup takes.
        self.vector_axes: dict[Var, tuple[int, ...]] = {}
        self.first_other: dict[Var, Node] = {}
        self._views: dict[Var, _Views] = defaultdict(tuple)
        for var in weights:
            axes = tuple(frozenset([axis]) for axis in range(len(var.shape)))
            self._views[var] = (_View(var, axes),)
        self._follow(graph, {})

    def weights_in(self, var: Var) -> set[Var]:
        """Those of which the variable is a rearrangement."""
        return {view.weight for view in self._views[var] if not view.altered}

    def _follow(self, graph: Graph, given: Mapping[Var, _Views]) -> None:
        known = self._views
        known.update(given)
        for node in graph.nodes:
            views = [known[var] for var in node.inputs]
            if node.bodies:
                self._follow_bodies(node, views)
            elif not any(views):
                continue
            elif factors := factors_of(node):
                self._note_dot(node, factors)
            else:
                known.update(dict.fromkeys(node.outputs, self._step(node, sum(views, ()))))

    def _follow_bodies(self, node: Node, views: Sequence[_Views]) -> None:
        for body in node.bodies:
            entering = zip(body.graph.inputs, _entering(body, views), strict=True)
            self._follow(body.graph, dict(entering))
        if node.name not in ("scan", "while"):
            for i, var in enumerate(node.outputs):
                results = [self._views[body.graph.outputs[i]] for body in node.bodies]
                self._views[var] = _altered(sum(results, ()))

    def _step(self, node: Node, views: _Views) -> _Views:
        """Notes a use that is not a dot, and returns the views of the node's outputs."""
        passed = []
        for view in dict.fromkeys(views):
            if only_moves(node):
                passed.append(view._replace(axes=move_lineage(node.eqn, view.axes)))
            elif looks_up(node):
                self.kinds[view.weight].add("gather")
                axes = view.weight_axes(long_window_axes(node) or ())
                self.vector_axes.setdefault(view.weight, tuple(sorted(axes)))
            else:
                self.kinds[view.weight].add("other")
                self.first_other.setdefault(view.weight, node)
                # Steps with one array, such as an embedding's scaling, leave it a table.
                arrays = [var.shape for var in node.inputs if var.shape]
                if node.outputs and is_wide(node.output.dtype) and arrays == [node.output.shape]:
                    passed += _altered((view,))
        return tuple(passed)

    def _note_dot(self, node: Node, factors: Factors) -> None:
        contraction = factors.contraction
        for side, var in enumerate(factors.operands):
            for view in self._views[var]:
                inner = view.weight_axes(contraction.contracting[side])
                kept = view.weight_axes(contraction.free(side, len(view.axes)))
                is_weight = inner and not view.altered
                self.kinds[view.weight].add("dot" if is_weight else "other")
                use = DotUse(view.weight, node, factors, side, tuple(sorted(inner)), kept)
                if inner:
                    self.near_dot.setdefault(node, []).append(use)
                if is_weight:
                    self.dots.setdefault(view.weight, []).append(use)
                    self.in_dot.setdefault(node, []).append(use)
