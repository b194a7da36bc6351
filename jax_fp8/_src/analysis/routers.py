"""Finds the dots that score a mixture's experts. Rounding them sends tokens to other experts.

A router's scores reach a choice, and the choice acts on other products.
"""

from collections.abc import Sequence

from jax_fp8._src.analysis.factors import long_window_axes
from jax_fp8._src.analysis.operands import Reading
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.formats import is_floating
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.program import nearby
from jax_fp8._src.ir.traits import ALL_DOTS, MOVES, Trait, having

_CHOICES, _TOP_K = having(Trait.CHOOSES), ("top_k", "approx_top_k")
# Of the scores with their maximum.
_COMPARISONS = ("eq", "ge")
# How many inputs for each score make a `top_k` a router's, even if the experts are elsewhere.
# A classifier's top five has fewer.
_NARROW = 16


def find_routers(reading: Reading) -> set[Node]:
    program, routers = reading.program, set[Node]()
    for choice in filter(_may_choose, program.nodes):
        scorers = set(program.dots_behind(choice.inputs))
        layers = [x for x in scorers - routers if x in reading.dots and reading.dots[x].is_layer]
        steps = nearby(program.downstream(choice.outputs, _carries_choice)) if layers else []
        routers.update(dot for dot in layers if _routes(reading, dot, choice, steps, scorers))
    return routers


def _routes(
    reading: Reading, dot: Node, choice: Node, steps: Sequence[Node], scorers: set[Node]
) -> bool:
    """`steps` are those that the choice acts on, and `scorers` the dots that make its scores."""
    operands = reading.dots[dot]
    choices, inputs = operands.factors.width(operands.side), operands.factors.depth()
    if choice.name in _COMPARISONS and not _has_maximum(reading, choice, choices):
        return False
    if any(_picks_experts(reading, step, choices) for step in steps):
        return True
    # A hidden layer may keep its largest activations, but it has more of them than of inputs.
    if choices > inputs:
        return False
    if any(_dispatches(reading, step) for step in steps):
        return True
    gated = [var for step in steps if step.name not in ALL_DOTS for var in step.inputs]
    own = {view.source for view in operands.weights}
    for other in set(reading.program.dots_behind(gated)) - scorers:
        weights = reading.dots[other].weights if other in reading.dots else ()
        if own.isdisjoint(view.source for view in weights):
            return True
    is_sampled = any(step.name == "argmax" for step in steps)
    return choice.name in _TOP_K and not is_sampled and _NARROW * choices <= inputs


def _may_choose(node: Node) -> bool:
    if node.name in _COMPARISONS:
        return all(var.shape and is_floating(var.dtype) for var in node.inputs)
    return node.name in _CHOICES and is_floating(node.inputs[0].dtype)


def _has_maximum(reading: Reading, comparison: Node, count: int) -> bool:
    """Whether one of its sides is the largest of so many."""
    behind = reading.program.upstream(
        comparison.inputs, lambda node: node.inputs[:1] if node.name in MOVES else ()
    )
    return any(
        step.name == "reduce_max"
        and counted_size(permuted(step.inputs[0].shape, step.params["axes"])) == count
        for step in nearby(behind)
    )


def _carries_choice(node: Node) -> bool:
    takes_vectors = len(long_window_axes(node) or ()) == 1
    return not takes_vectors and not node.bodies and node.name not in ALL_DOTS


def _picks_experts(reading: Reading, step: Node, choices: int) -> bool:
    """By their branches, by their matrices in a stack of weights, or by the sizes of groups."""
    if step.name == "cond":
        return len(step.bodies) == choices
    if len(long_window_axes(step) or ()) > 1:
        return bool(reading.origins[step.inputs[0]].views)
    return step in reading.dots and reading.dots[step].factors.contraction.grouped


def _dispatches(reading: Reading, step: Node) -> bool:
    """Whether it is a product with each expert or each token, and not with one shared matrix."""
    if step not in reading.dots:
        return False
    operands = reading.dots[step]
    is_batched = bool(operands.factors.batch(0)) or operands.choice.weight is None
    return is_batched or all(len(x.shape) > 2 for x in operands.factors.operands)
