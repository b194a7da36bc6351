"""Which dots `autocast` quantizes, and in which formats."""

import dataclasses
import math
from collections.abc import Sequence

from jax_fp8 import compat
from jax_fp8._src.analysis.provenance import Provenance, Provenances
from jax_fp8._src.core.errors import RewriteError
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8.blocks import permuted
from jax_fp8.precision import precision_name
from jax_fp8.primitives.contraction import DOTS, LHS, RHS, Contraction
from jax_fp8.primitives.dot import WIDE, Dot
from jax_fp8.recipes import Recipe, Specs
from jax_fp8.rewriter.origins import is_transposed
from jax_fp8.rewriter.settings import (
    AUTOCAST_THRESHOLD,
    DotInfo,
    Settings,
    ShapePair,
)

_TOO_SMALL = f"autocast skips dots with M*N*K under {AUTOCAST_THRESHOLD:,}; select it with where="
_ATTENTION = (
    "autocast leaves attention's own dots wide, as it does any under a causal mask, since a "
    "scale there would span tokens; select it with where="
)
WIDE_BY_RECIPE = "the recipe keeps this product wide"


def is_backward(settings: Settings, node: Node) -> bool:
    return is_transposed(settings.full_name(node))


def _is_attention(settings: Settings, node: Node) -> bool:
    assert settings.roles is not None
    # A weight's gradient is a product of two activations too.
    has_no_weight = not is_backward(settings, node) and settings.roles.has_no_weight(node)
    return has_no_weight or settings.roles.is_causal(node) or node in settings.roles.around_softmax


def why_skipped(
    settings: Settings, node: Node, contraction: Contraction, shapes: ShapePair
) -> str | None:
    """None if the recipe applies to the dot."""
    if precision_name(contraction.precision) != "DEFAULT":
        return f"autocast leaves dots at precision {contraction.precision}; use the default"
    if settings.where is not None:
        info = DotInfo(shapes, settings.full_name(node), node.source, _is_attention(settings, node))
        return None if settings.where(info) else "autocast's `where` returned False for it"
    if contraction.batch[LHS]:
        return "autocast skips dots with batch axes; select it with where="
    if _is_attention(settings, node):
        return _ATTENTION
    if compat.is_symbolic(*shapes):
        raise RewriteError(
            f"autocast picks dots by size, but the one at {node.source} has a symbolic shape; "
            "pass where="
        )
    columns = permuted(shapes[RHS], contraction.free(RHS, len(shapes[RHS])))
    return _TOO_SMALL if math.prod((*shapes[LHS], *columns)) < AUTOCAST_THRESHOLD else None


def under_recipe(settings: Settings, node: Node, op: Dot, operands: Sequence[Provenance]) -> Dot:
    recipe, roles = settings.recipe, settings.roles
    assert recipe is not None and roles is not None
    weight = roles.weight(node, op.contraction)
    if not weight.is_certain:
        recipe = _with_tokens_apart(recipe)
    op = op.under(recipe, weight.side)
    if is_backward(settings, node):
        specs = backward_specs(recipe)
        op = op.replace(specs=specs, backward=(specs, specs), is_derivative=True)
    for side, operand in enumerate(operands):
        if operand.is_tangent:
            op = op.linear_in(side)
    return op


def backward_specs(recipe: Recipe) -> Specs:
    """In a finished gradient neither the operands nor the two products can be told apart."""
    is_wide = not {"input_gradient", "weight_gradient"}.isdisjoint(recipe.wide)
    return WIDE if is_wide else (recipe.gradient, recipe.gradient)


def _with_tokens_apart(recipe: Recipe) -> Recipe:
    """For a dot whose weight may be the activation: its scales keep rows apart as those do."""
    kept, _ = recipe.activation.block or (None, None)
    _, contracted = recipe.weight.block or (None, None)
    weight = dataclasses.replace(recipe.weight, block=(kept, contracted))
    return dataclasses.replace(recipe, weight=weight) if kept == 1 else recipe


def is_autocast(settings: Settings, dot: Node) -> bool:
    """Whether there is a recipe, and it quantizes the dot's operands."""
    if settings.recipe is None or "forward" in settings.recipe.wide:
        return False
    contraction = Contraction.of_equation(dot.eqn)
    shapes = dot.inputs[LHS].shape, dot.inputs[RHS].shape
    return contraction is not None and why_skipped(settings, dot, contraction, shapes) is None


def has_fp8_dots(settings: Settings, graph: Graph, provenances: Provenances) -> bool:
    """Whether FP8 reaches any dot of the graph, or the recipe applies to one."""
    for node in graph.nodes:
        if node.name in ALL_DOTS and provenances[node.output].from_product:
            return True
        if node.name == "fp8_attention" and any(provenances[x].from_fp8 for x in node.inputs):
            return True
        if node.name in DOTS and is_autocast(settings, node):
            return True
        for body in node.bodies:
            if has_fp8_dots(settings.inside(node), body.graph, provenances):
                return True
    return False
