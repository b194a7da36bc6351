"""Finds low-rank adapters. They are too small for FP8 to save anything, and they are trained."""

from collections.abc import Iterable

from jax_fp8.movement import MOVEMENTS
from jax_fp8.primitives.contraction import LHS, RHS
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.equations import ALL_DOTS
from jax_fp8.rewriter.graph import Node, Var
from jax_fp8.rewriter.weight_uses import Factors, Uses

# Moves, an adapter's scale, and dropout.
_LINEAR = frozenset((*MOVEMENTS, "mul", "div", "neg", "select_n"))
SUMS = ("add", "add_any", "sub")


def find_adapters(flow: Dataflow, uses: Uses) -> set[Var]:
    """Both factors of `a @ b`, and of `x @ a @ b` where that is added to another product."""
    adapters = set()
    for node, found in uses.near_dot.items():
        down = found[0]
        if {use.side for use in found} == {LHS, RHS}:
            if multiplies_low_rank(down.factors):
                adapters |= {use.weight for use in found}
            continue
        inputs = down.factors.depth()
        steps = flow.downstream(node.outputs, is_linear)
        if not all(is_linear(step) or step in uses.near_dot for step in steps):
            continue
        for up in (use for step in steps for use in uses.near_dot.get(step, ())):
            is_low_rank = _is_low_rank(inputs, up.factors.depth(), up.factors.width(up.side))
            if is_low_rank and _joins_another_product(flow, up.node):
                adapters |= {down.weight, up.weight}
    return adapters


def is_linear(node: Node) -> bool:
    return node.name in _LINEAR


def multiplies_low_rank(factors: Factors) -> bool:
    return _is_low_rank(factors.width(LHS), factors.depth(), factors.width(RHS))


def _is_low_rank(rows: int, rank: int, columns: int) -> bool:
    return rank < min(rows, columns) and 2 * rank <= max(rows, columns)


def _joins_another_product(flow: Dataflow, dot: Node) -> bool:
    """Without that, the pair is a factorized layer."""

    def passes(node: Node) -> bool:
        return is_linear(node) or node.name in SUMS

    def follows(node: Node) -> Iterable[Var]:
        return node.inputs if passes(node) else ()

    sums = [step for step in flow.downstream(dot.outputs, is_linear) if step.name in SUMS]
    terms = flow.upstream([var for step in sums for var in step.inputs], follows)
    return any(isinstance(x, Node) and x.name in ALL_DOTS and x is not dot for x in terms)
