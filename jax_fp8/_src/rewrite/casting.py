"""Which dots `autocast` quantizes, and in which formats."""

import dataclasses
import math
from collections.abc import Sequence

from jax_fp8._src.analysis import policy
from jax_fp8._src.analysis.fp8_flow import Provenance, Provenances
from jax_fp8._src.analysis.roles import Role
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.errors import RewriteError
from jax_fp8._src.core.jax_internals import is_transposed
from jax_fp8._src.core.recipes import Recipe, Specs
from jax_fp8._src.ir.equations import touches_fp8
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8._src.primitives.contraction import DOTS, LHS, RHS, Contraction
from jax_fp8._src.primitives.dot import WIDE, Dot
from jax_fp8._src.rewrite.settings import DotInfo, Settings, ShapePair

# M * N * K. Below this, quantizing costs more than an FP8 product can save.
_LEAST_SIZE = 2**26

_TOO_SMALL = f"autocast skips dots with M*N*K under {_LEAST_SIZE:,}; select it with where="
_SYMBOLIC = "autocast picks dots by size, but this one has a symbolic shape; pass where="
_ELEMENTWISE = "it sums over no axis, and so is an elementwise product"
_MAY_LEAK = "a scale could carry later tokens into earlier outputs, so it needs mix_tokens=True"
WIDE_BY_RECIPE = "the recipe keeps this product wide"


def is_backward(settings: Settings, node: Node) -> bool:
    role = settings.roles.get(node)
    return is_transposed(settings.full_name(node)) if role is None else bool(role.gradients)


def why_skipped(
    settings: Settings, node: Node, contraction: Contraction, shapes: ShapePair
) -> str | None:
    """None if the recipe applies to the dot."""
    casting, role = settings.casting, settings.roles[node]
    assert casting is not None
    if precise := policy.why_precise(contraction.precision):
        return f"autocast leaves it wide: {precise}"
    if not contraction.contracting[LHS]:
        return _ELEMENTWISE
    by_size = _why_too_small(contraction, shapes)
    if casting.where is not None:
        if node not in settings.answers:
            name, reason = settings.full_name(node), role.reason or by_size
            dot = DotInfo(shapes, name, node.source, role.mixes_tokens, reason, role.path)
            settings.answers[node] = bool(casting.where(dot))
        if not settings.answers[node]:
            return "autocast's `where` returned False for it"
        may_leak = role.mixes_tokens and not casting.mix_tokens
        return f"{role.reason}; {_MAY_LEAK}" if may_leak else None
    if role.reason and not (casting.mix_tokens and role.reason in policy.FOR_MIXING):
        return f"autocast leaves it wide: {role.reason}"
    if by_size == _SYMBOLIC:
        raise RewriteError(f"the dot at {node.source}: {_SYMBOLIC}")
    return by_size or None


def _why_too_small(contraction: Contraction, shapes: ShapePair) -> str:
    if compat.is_symbolic(*shapes):
        return _SYMBOLIC
    columns = permuted(shapes[RHS], contraction.free(RHS, len(shapes[RHS])))
    return _TOO_SMALL if math.prod((*shapes[LHS], *columns)) < _LEAST_SIZE else ""


def under_recipe(settings: Settings, node: Node, op: Dot, operands: Sequence[Provenance]) -> Dot:
    recipe, role = settings.recipe, settings.roles[node]
    assert recipe is not None
    op = op.under(recipe if role.is_certain else _with_tokens_apart(recipe), role.side)
    # Each expert has scales of its own, as each example does under vmap.
    op = op.replace(mapped=op.contraction.batch)
    if role.gradients:
        specs = backward_specs(recipe)
        op = op.replace(specs=_by_side(recipe, role), backward=(specs, specs), is_derivative=True)
    for side, operand in enumerate(operands):
        if operand.is_tangent:
            op = op.linear_in(side)
    return op


def _by_side(recipe: Recipe, role: Role) -> Specs:
    """An operand that is known to be no gradient keeps the format of the forward pass."""
    if backward_specs(recipe) == WIDE:
        return WIDE
    lhs, rhs = (recipe.gradient if x in role.gradients else recipe.activation for x in (LHS, RHS))
    return lhs, rhs


def backward_specs(recipe: Recipe) -> Specs:
    """For a backward product that is already written out, and so may be either of the two."""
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
        if node.name == "fp8_attention" and (
            touches_fp8([node.eqn]) or any(provenances[x].from_fp8 for x in node.inputs)
        ):
            return True
        if node.name in DOTS and is_autocast(settings, node):
            return True
        for body in node.bodies:
            if has_fp8_dots(settings.inside(node), body.graph, provenances):
                return True
    return False
