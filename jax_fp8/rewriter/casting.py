"""Which dots `autocast` quantizes, and in which formats."""

import math
from collections.abc import Sequence

from jax_fp8 import compat
from jax_fp8.blocks import permuted
from jax_fp8.precision import precision_name
from jax_fp8.primitives.contraction import DOTS, LHS, RHS, Contraction
from jax_fp8.primitives.dot import Dot
from jax_fp8.recipes import Recipe
from jax_fp8.rewriter.equations import ALL_DOTS
from jax_fp8.rewriter.graph import Graph, Node
from jax_fp8.rewriter.provenance import Provenance, Provenances
from jax_fp8.rewriter.settings import (
    AUTOCAST_THRESHOLD,
    DotInfo,
    RewriteError,
    Settings,
    ShapePair,
)

_TOO_SMALL = f"autocast skips dots with M*N*K under {AUTOCAST_THRESHOLD:,}; select it with where="


def is_backward(settings: Settings, node: Node) -> bool:
    name = settings.full_name(node)
    return "transpose(" in name and "rematted_computation" not in name


def why_skipped(
    settings: Settings, node: Node, contraction: Contraction, shapes: ShapePair
) -> str | None:
    """None if the recipe applies to the dot."""
    if precision_name(contraction.precision) != "DEFAULT":
        return f"autocast leaves dots at precision {contraction.precision}; use the default"
    if settings.where is not None:
        chosen = settings.where(DotInfo(shapes, settings.full_name(node), node.source))
        return None if chosen else "autocast's `where` returned False for it"
    if contraction.batch[LHS]:
        return "autocast skips dots with batch axes; select it with where="
    if compat.is_symbolic(*shapes):
        raise RewriteError(
            f"autocast picks dots by size, but the one at {node.source} has a symbolic shape; "
            "pass where="
        )
    columns = permuted(shapes[RHS], contraction.free(RHS, len(shapes[RHS])))
    return _TOO_SMALL if math.prod((*shapes[LHS], *columns)) < AUTOCAST_THRESHOLD else None


def under_recipe(op: Dot, recipe: Recipe, operands: Sequence[Provenance], backward: bool) -> Dot:
    if backward:
        specs = (recipe.gradient, recipe.gradient)
    elif operands[LHS].is_input and not operands[RHS].is_input:
        specs = (recipe.weight, recipe.activation)
    else:
        specs = (recipe.activation, recipe.weight)
    # A custom rule's tangent is quantized as a gradient, once it is transposed.
    kept = tuple(None if x.is_tangent else spec for x, spec in zip(operands, specs, strict=True))
    return op.replace(specs=kept, gradient=recipe.gradient, by_default=False)


def is_autocast(settings: Settings, dot: Node) -> bool:
    """Whether there is a recipe, and it applies to the dot."""
    contraction = None if settings.recipe is None else Contraction.of_equation(dot.eqn)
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
