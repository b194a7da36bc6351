"""Finds the weights that score a mixture's experts. Rounding them sends tokens to other experts.

A router's scores reach a choice, and the choice acts on other products. A head's choice is a
token, which is only returned or looked up in a table.
"""

from collections.abc import Iterable, Sequence

from jax_fp8.formats import is_floating
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.equations import ALL_DOTS
from jax_fp8.rewriter.graph import Node, Var
from jax_fp8.rewriter.weight_uses import DotUse, Uses, factors_of, long_window_axes

_TOP_K = ("top_k", "approx_top_k")
_CHOICES = (*_TOP_K, "argmax", "argmin", "sort")
# How many inputs for each score make a `top_k` a router's, even if the experts are elsewhere.
_NARROW = 4


def find_routers(flow: Dataflow, uses: Uses) -> set[Var]:
    routers = set()
    for choice in filter(_is_choice, flow.nodes):
        scorers = _dots_behind(flow, choice.inputs)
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
    if any(_picks_experts(uses, step, choices) for step in steps):
        return True
    # A token can mask other products too, as in a beam search. But a vocabulary is larger.
    if choices > inputs:
        return False
    gated = [var for step in steps if step.name not in ALL_DOTS for var in step.inputs]
    if any(map(_dispatches, steps)) or not own.issuperset(_dots_behind(flow, gated)):
        return True
    is_sampled = any(step.name == "argmax" for step in steps)
    return choice.name in _TOP_K and not is_sampled and _NARROW * choices <= inputs


def _is_choice(node: Node) -> bool:
    if node.name in ("eq", "ge"):  # Of the scores with their maximum.
        return all(var.shape and _is_floating(var) for var in node.inputs)
    return node.name in _CHOICES and _is_floating(node.inputs[0])


def _is_floating(var: Var) -> bool:
    return is_floating(var.dtype)


def _dots_behind(flow: Dataflow, variables: Iterable[Var]) -> list[Node]:
    """The nearest dots that give these their values. Indices and masks are not followed."""

    def follows(node: Node) -> Iterable[Var]:
        return () if node.name in ALL_DOTS else filter(_is_floating, node.inputs)

    found = flow.upstream(filter(_is_floating, variables), follows)
    return [each for each in found if isinstance(each, Node) and each.name in ALL_DOTS]


def _carries_choice(node: Node) -> bool:
    takes_vectors = len(long_window_axes(node) or ()) == 1
    return not takes_vectors and not node.bodies and node.name not in ALL_DOTS


def _picks_experts(uses: Uses, step: Node, choices: int) -> bool:
    """By their branches, by their matrices in a stack of weights, or by the sizes of groups."""
    if step.name == "cond":
        return len(step.bodies) == choices
    if len(long_window_axes(step) or ()) > 1:
        return bool(uses.weights_in(step.inputs[0]))
    factors = factors_of(step)
    return factors is not None and factors.contraction.grouped


def _dispatches(step: Node) -> bool:
    """Whether it is a product with each expert or each token, and not with one shared matrix."""
    factors = factors_of(step)
    if factors is None:
        return False
    return bool(factors.contraction.batch[0]) or all(len(x.shape) > 2 for x in factors.operands)
