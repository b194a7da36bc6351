"""What `autocast` needs to know of a dot: whether it is attention's, and which side is a weight.

Both keep tokens apart. A scale that spans tokens would carry later ones into earlier outputs.
"""

import functools
from typing import NamedTuple

from jax_fp8._src.ir.equations import inner_equations
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.traits import ALL_DOTS, CUSTOM_DERIVATIVES
from jax_fp8.primitives.contraction import LHS, RHS, Contraction
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.origins import Origin, find_origins, size_of
from jax_fp8.rewriter.weight_uses import factors_of


class Weight(NamedTuple):
    side: int
    # If not, it may be the activation after all.
    is_certain: bool


class Roles:
    def __init__(self, graph: Graph) -> None:
        self._flow, self._origins = Dataflow(graph), find_origins(graph)

    def weight(self, dot: Node, contraction: Contraction) -> Weight:
        """Activations come from earlier products, and by convention have their features last."""
        if contraction.grouped:
            return Weight(RHS, True)
        factors = factors_of(dot)
        operands = dot.inputs[:2] if factors is None else factors.operands
        lhs, rhs = (self._origins[var] for var in operands)
        has_k_last = [
            len(var.shape) - 1 in axes
            for var, axes in zip(operands, contraction.contracting, strict=True)
        ]
        if Origin.PRODUCT in lhs ^ rhs:
            side = RHS if Origin.PRODUCT in lhs else LHS
            return Weight(side, has_k_last[1 - side] or Origin.DEEP_PRODUCT in lhs | rhs)
        if has_k_last[RHS] and Origin.COMPUTED in rhs and Origin.COMPUTED not in lhs:
            return Weight(LHS, False)
        # In `a @ b`, b is the weight if it lies as it was given.
        is_as_given = not rhs & (Origin.COMPUTED | Origin.TRANSPOSE)
        return Weight(RHS, is_as_given and not has_k_last[RHS])

    def has_no_weight(self, dot: Node) -> bool:
        """Whether both operands come from earlier products, as in attention of any kind."""
        both = self._origins[dot.inputs[LHS]] & self._origins[dot.inputs[RHS]]
        return dot.name == "dot_general" and Origin.PRODUCT in both

    def is_causal(self, dot: Node) -> bool:
        """Whether an operand is under a causal mask, so that the dot sums over tokens."""
        return any(Origin.CAUSAL_MASK in self._origins[var] for var in dot.inputs[:2])

    @functools.cached_property
    def around_softmax(self) -> set[Node]:
        """The dots that make scores for a softmax, with those that its weights go to."""
        found: set[Node] = set()
        for softmax in filter(self._is_softmax, self._flow.nodes):
            size = size_of(softmax.output)

            def keeps_scores(node: Node, size: int = size) -> bool:
                return node.name not in ALL_DOTS and size in map(size_of, node.outputs)

            after = self._flow.downstream(softmax.outputs, keeps_scores)
            mixers = [node for node in after if node.name in ALL_DOTS]
            # A loss's softmax reaches only the dots of the backward pass.
            if all("transpose(" in str(node.name_stack) for node in mixers):
                continue
            before = self._flow.upstream(
                softmax.outputs, lambda node: node.inputs if keeps_scores(node) else ()
            )
            dots = [each for each in before if isinstance(each, Node) and each.name in ALL_DOTS]
            if scorers := [dot for dot in dots if size_of(dot.output) == size]:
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
