"""Finds the weights that score a mixture's experts. Rounding them sends tokens to other experts.

A router's scores reach a choice, and the choice acts on other products. A head's choice is a
token, which is only returned or looked up in a table.
"""

import math
from collections.abc import Sequence

from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8.blocks import permuted
from jax_fp8.formats import is_floating
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.weight_uses import (
    DotUse,
    Uses,
    factors_of,
    long_window_axes,
    looks_up,
    only_moves,
)

_TOP_K = ("top_k", "approx_top_k")
_CHOICES = (*_TOP_K, "argmax", "argmin", "sort")
# Of the scores with their maximum.
_COMPARISONS = ("eq", "ge")
# How many inputs for each score make a `top_k` a router's, even if the experts are elsewhere.
# A classifier's top five has fewer.
_NARROW = 16


def find_routers(flow: Dataflow, uses: Uses) -> set[Var]:
    routers = set()
    for choice in filter(_may_choose, flow.nodes):
        scorers = flow.dots_behind(choice.inputs)
        steps = flow.downstream(choice.outputs, _carries_choice) if scorers else []
        for use in (each for dot in scorers for each in uses.in_dot.get(dot, ())):
            own_dots = {*scorers, *(each.node for each in uses.dots[use.weight])}
            if use.weight not in routers and _routes(flow, uses, use, choice, steps, own_dots):
                routers.add(use.weight)
    return routers


def _routes(
    flow: Dataflow, uses: Uses, use: DotUse, choice: Node, steps: Sequence[Node], own: set[Node]
) -> bool:
    """`steps` are those that the choice acts on, and `own` the dots that make the scores."""
    choices, inputs = use.factors.width(use.side), use.factors.depth()
    if choice.name in _COMPARISONS and not _has_maximum(flow, choice, choices):
        return False
    if any(_picks_experts(flow, uses, step, choices) for step in steps):
        return True
    # A token can mask other products too, as in a beam search. But a vocabulary is large, or has
    # a table.
    if choices > inputs:
        return False
    if any(map(_dispatches, steps)):
        return True
    if any(_embeds(flow, uses, step, choices) for step in flow.nodes):
        return False
    gated = [var for step in steps if step.name not in ALL_DOTS for var in step.inputs]
    if not own.issuperset(flow.dots_behind(gated)):
        return True
    is_sampled = any(step.name == "argmax" for step in steps)
    return choice.name in _TOP_K and not is_sampled and _NARROW * choices <= inputs


def _may_choose(node: Node) -> bool:
    if node.name in _COMPARISONS:
        return all(var.shape and is_floating(var.dtype) for var in node.inputs)
    return node.name in _CHOICES and is_floating(node.inputs[0].dtype)


def _has_maximum(flow: Dataflow, comparison: Node, count: int) -> bool:
    """Whether one of its sides is the largest of so many."""
    return any(
        step.name == "reduce_max"
        and math.prod(permuted(step.inputs[0].shape, step.params["axes"])) == count
        for var in comparison.inputs
        for step in flow.origins(var, only_moves)
    )


def _is_weight(flow: Dataflow, uses: Uses, var: Var) -> bool:
    """A wide one, or one that is in FP8 already."""
    return bool(uses.weights_in(var)) or any(
        step.name == "fp8_dequantize" and step.params["op"].cache_axis is None
        for step in flow.origins(var, only_moves)
    )


def _embeds(flow: Dataflow, uses: Uses, step: Node, choices: int) -> bool:
    if not looks_up(step) or not long_window_axes(step):
        return False
    return step.inputs[0].shape[0] == choices and _is_weight(flow, uses, step.inputs[0])


def _carries_choice(node: Node) -> bool:
    takes_vectors = len(long_window_axes(node) or ()) == 1
    return not takes_vectors and not node.bodies and node.name not in ALL_DOTS


def _picks_experts(flow: Dataflow, uses: Uses, step: Node, choices: int) -> bool:
    """By their branches, by their matrices in a stack of weights, or by the sizes of groups."""
    if step.name == "cond":
        return len(step.bodies) == choices
    if len(long_window_axes(step) or ()) > 1:
        return _is_weight(flow, uses, step.inputs[0])
    factors = factors_of(step)
    return factors is not None and factors.contraction.grouped


def _dispatches(step: Node) -> bool:
    """Whether it is a product with each expert or each token, and not with one shared matrix."""
    factors = factors_of(step)
    if factors is None:
        return False
    return bool(factors.contraction.batch[0]) or all(len(x.shape) > 2 for x in factors.operands)
