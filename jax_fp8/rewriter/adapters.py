"""Finds low-rank adapters. They are too small for FP8 to save anything, and they are trained."""

from collections.abc import Iterable

from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import PRODUCTS
from jax_fp8.movement import MOVEMENTS
from jax_fp8.primitives.contraction import LHS, RHS
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.weight_uses import DotUse, Factors, Uses

# Moves, an adapter's scale, and dropout.
_LINEAR = frozenset((*MOVEMENTS, "mul", "div", "neg", "select_n"))
SUMS = ("add", "add_any", "sub", "scatter-add")


def find_adapters(flow: Dataflow, uses: Uses) -> set[Var]:
    """Both factors of `a @ b`, and of `x @ a @ b` where that is added to a product beside it."""
    adapters = set()
    for found in uses.near_dot.values():
        down = found[0]
        if {use.side for use in found} == {LHS, RHS}:
            if multiplies_low_rank(down.factors):
                adapters |= {use.weight for use in found}
            continue
        for up in _second_factors(flow, uses, down.node):
            # One dot may serve several adapters, or hold one for each head.
            rank = min(down.factors.width(down.side), up.factors.depth())
            is_low_rank = _is_low_rank(down.factors.depth(), rank, up.factors.width(up.side))
            if is_low_rank and _has_base(flow, down.node, up.node):
                adapters |= {down.weight, up.weight}
    return adapters


def is_linear(node: Node) -> bool:
    return node.name in _LINEAR


def _is_affine(node: Node) -> bool:
    return node.name in _LINEAR or node.name in SUMS


def multiplies_low_rank(factors: Factors) -> bool:
    return _is_low_rank(factors.width(LHS), factors.depth(), factors.width(RHS))


def _is_low_rank(rows: int, rank: int, columns: int) -> bool:
    return rank < min(rows, columns) and 2 * rank <= max(rows, columns)


def _second_factors(flow: Dataflow, uses: Uses, dot: Node) -> list[DotUse]:
    """The weights that the dot's result meets, if it is only scaled or shifted on the way."""
    steps = flow.downstream(dot.outputs, _is_affine)
    if not all(_is_affine(step) or step in uses.near_dot for step in steps):
        return []
    # A factor that another product makes is a gate, as in SwiGLU.
    between = [var for step in steps if _is_affine(step) for var in step.inputs]
    if set(flow.dots_behind(between)) - {dot}:
        return []
    return [use for step in steps for use in uses.near_dot.get(step, ())]


def _has_base(flow: Dataflow, down: Node, up: Node) -> bool:
    """Without one, the pair is a factorized layer. A residual's products come before or after."""

    def follows(node: Node) -> Iterable[Var]:
        return node.inputs if _is_affine(node) else ()

    sums = [step for step in flow.downstream(up.outputs, _is_affine) if step.name in SUMS]
    terms = set(flow.upstream([var for step in sums for var in step.inputs], follows))
    terms -= {up, *flow.upstream(down.inputs, lambda node: node.inputs)}
    terms -= set(flow.downstream(up.outputs, lambda node: True))
    return any(isinstance(each, Node) and each.name in PRODUCTS for each in terms)
