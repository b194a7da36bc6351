"""What `autocast` needs to know of a dot: whether it is attention's, and which side is a weight.

Both keep tokens apart. A scale that spans tokens would carry later ones into earlier outputs.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_fp8.formats import is_floating
from jax_fp8.movement import MOVEMENTS
from jax_fp8.primitives.contraction import LHS, RHS, Contraction
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.equations import ALL_DOTS, CUSTOM_DERIVATIVES, inner_equations
from jax_fp8.rewriter.graph import Graph, Node, Var
from jax_fp8.rewriter.weight_uses import factors_of

# What models do to a weight on the way to its dot: gather, mask, scale, or add an adapter.
_KEEP_WEIGHTS = frozenset(
    (*MOVEMENTS, "all_gather", "add", "sub", "mul", "div", "neg", "select_n", "pad", "device_put")
) - {"gather"}


class _Origin(NamedTuple):
    may_be_weight: bool = True
    follows_a_dot: bool = False


class Roles:
    def __init__(self, graph: Graph) -> None:
        self._flow = Dataflow(graph)
        self._origins: dict[Var, _Origin] = {}
        self._follow(graph, [_Origin()] * len(graph.inputs))

    def _follow(self, graph: Graph, inputs: Sequence[_Origin]) -> list[_Origin]:
        found = self._origins
        found |= zip(graph.inputs, inputs, strict=True)
        found |= dict.fromkeys(graph.constants, _Origin())
        for node in graph.nodes:
            if node.bodies:
                found |= zip(node.outputs, self._through_bodies(node), strict=True)
            else:
                found |= dict.fromkeys(node.outputs, self._through_step(node))
        return [found[var] for var in graph.outputs]

    def _through_step(self, node: Node) -> _Origin:
        data = [var for var in node.inputs if is_floating(var.dtype)]
        follows_a_dot = node.name in ALL_DOTS or any(self._origins[v].follows_a_dot for v in data)
        if node.name in ("fp8_dequantize", "optimization_barrier"):
            return _Origin(not follows_a_dot, follows_a_dot)
        if node.name == "broadcast_in_dim" and _size(node.inputs[0]) < _size(node.output):
            return _Origin(False, follows_a_dot)
        # A bias or a norm's gain is smaller than what it is applied to, and does not count.
        largest = max(map(_size, data), default=0)
        has_weight = any(self._origins[v].may_be_weight and _size(v) == largest for v in data)
        return _Origin(node.name in _KEEP_WEIGHTS and has_weight, follows_a_dot)

    def _through_bodies(self, node: Node) -> list[_Origin]:
        results = []
        for body in node.bodies:
            entering = [self._origins[node.inputs[position]] for position in body.args]
            for i in body.carried:
                entering[i] = entering[i]._replace(may_be_weight=False)
            outputs = self._follow(body.graph, entering)
            if body.gives_results:
                results.append(outputs)
        return [_Origin(*map(any, zip(*each, strict=True))) for each in zip(*results, strict=True)]

    def weight_side(self, dot: Node, contraction: Contraction) -> int | None:
        """None if it cannot be told. By convention it is the rhs, if that is written [K, N]."""
        factors = factors_of(dot)
        lhs, rhs = dot.inputs[:2] if factors is None else factors.operands
        if contraction.grouped:
            return RHS
        if self._origins[lhs].may_be_weight != self._origins[rhs].may_be_weight:
            return LHS if self._origins[lhs].may_be_weight else RHS
        return None if len(rhs.shape) - 1 in contraction.contracting[RHS] else RHS

    def has_no_weight(self, dot: Node) -> bool:
        """Whether both operands come from earlier products, as in attention of any kind."""
        origins = [self._origins[var] for var in dot.inputs[:2]]
        return dot.name == "dot_general" and set(origins) == {_Origin(False, True)}

    @functools.cached_property
    def around_softmax(self) -> set[Node]:
        """The dots that make scores for a softmax, with those that its weights go to."""
        found: set[Node] = set()
        for softmax in filter(self._is_softmax, self._flow.nodes):
            size = _size(softmax.output)

            def keeps_scores(node: Node, size: int = size) -> bool:
                return node.name not in ALL_DOTS and size in map(_size, node.outputs)

            after = self._flow.downstream(softmax.outputs, keeps_scores)
            mixers = [node for node in after if node.name in ALL_DOTS]
            # A loss's softmax reaches only the dots of the backward pass.
            if all("transpose(" in str(node.name_stack) for node in mixers):
                continue
            before = self._flow.upstream(
                softmax.outputs, lambda node: node.inputs if keeps_scores(node) else ()
            )
            dots = [each for each in before if isinstance(each, Node) and each.name in ALL_DOTS]
            if scorers := [dot for dot in dots if _size(dot.output) == size]:
                found.update(scorers, mixers)
        return found

    def _is_softmax(self, node: Node) -> bool:
        """An exponential that is then summed."""
        if node.name in CUSTOM_DERIVATIVES:
            return {"exp", "reduce_sum"} <= {
                eqn.primitive.name for eqn in inner_equations(node.eqn)
            }
        if node.name not in ("exp", "exp2"):
            return False
        masks_or_casts = ("select_n", "mul", "convert_element_type")
        users = self._flow.downstream(node.outputs, lambda each: each.name in masks_or_casts)
        return any(each.name == "reduce_sum" for each in users)


def _size(var: Var) -> int:
    """Symbolic sizes cannot be ordered, so each counts as one."""
    return math.prod(n for n in var.shape if isinstance(n, int))
