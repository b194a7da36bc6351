"""Puts one node in place of each attention that should be fused, and binds it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.attention_pattern import Pattern, find_patterns
from jax_fp8._src.analysis.axes import Axis, Makers, Seen, flattened, unsplit
from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.analysis.score_sides import Condition, Positions, Term, key_of
from jax_fp8._src.core import compat, primitive_moves
from jax_fp8._src.core.formats import BF16, F32, is_fp8, is_wide
from jax_fp8._src.core.moves import is_stack_entry
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import needs_fp8_operands, precision_name
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.native.scores import ScoreBuilder, ScoreStep
from jax_fp8._src.primitives.attention import Attention, AttentionArgs
from jax_fp8._src.primitives.offsets import bind_attention
from jax_fp8._src.rewrite import accounting, casting, lookback
from jax_fp8._src.rewrite.rules import dots
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value

NODE = "attention"
_SCALINGS = ("scale", "unscale")


@dataclass(frozen=True, eq=False)
class _Plan:
    pattern: Pattern
    # Its sides are terms, and each bias has a sign.
    program: ScoreBuilder
    # The steps that take the keys and the values out of their stacks, which are read in place.
    lookups: dict[Var, list[Node]]

    def arrays(self) -> Iterator[Seen]:
        """All that it reads but the keys and the values."""
        yield self.pattern.query
        yield from (edit.side for edit in self.pattern.edits if edit.op in _SCALINGS)
        yield from self.sides()

    def sides(self) -> list[Seen]:
        masks = [term for term in self.program.masks if isinstance(term, Seen)]
        return [*masks, *(seen for seen, _ in self.program.biases)]

    def inputs(self) -> list[Var]:
        read = [seen.var for seen in self.arrays()]
        for var, steps in self.lookups.items():
            read += [steps[0].inputs[0] if steps else var]
            read += [start for node in steps for start in node.inputs[1:]]
        return list(dict.fromkeys(read))


def replace_attention(settings: Settings, graph: Graph, provenances: Provenances) -> None:
    """In the graph and its bodies. Scores or weights that have another user stay as written."""
    for node in graph.nodes:
        for body in node.bodies:
            replace_attention(settings.inside(node), body.graph, provenances)
    patterns = [each for each in find_patterns(graph) if _pays(settings, each, provenances)]
    plans = [plan for each in patterns if (plan := _plan(each)) is not None]
    while plans:
        replacements = {plan.pattern.dots[1]: _node_for(plan) for plan in plans}
        live = set(graph.live_nodes(replacements))
        kept = [plan for plan in plans if plan.pattern.dots[0] not in live]
        if len(kept) == len(plans):
            graph.replace_nodes(replacements)
            return
        plans = kept


def _pays(settings: Settings, pattern: Pattern, provenances: Provenances) -> bool:
    # This is asked of the whole function once, and so before any of it is replaced.
    has_fp8_dots = settings.has_fp8_dots()
    # The dots' own rule says why keys that come from FP8 have been widened.
    origins = [provenances[x.var] for x in (pattern.key, pattern.value)]
    is_lost = any(each.lost_at and not each.from_fp8 for each in origins)
    if is_lost or not all(map(_honours_precision, pattern.dots)):
        return False
    pays = has_fp8_dots or any(each.from_fp8 for each in origins)
    return pays and not any(casting.is_autocast(settings, dot) for dot in pattern.dots)


def _honours_precision(dot: Node) -> bool:
    """The kernel multiplies in f32, so it serves unless an algorithm asks for a rounding."""
    name = precision_name(dot.params["precision"])
    if name == "BF16_BF16_F32":
        return all(var.dtype == BF16 or is_fp8(var.dtype) for var in dot.inputs)
    return name is not None and not needs_fp8_operands(dot.params["precision"])


def _plan(pattern: Pattern) -> _Plan | None:
    program, names = ScoreBuilder(), {}

    def name_of(term: Term) -> str:
        key = type(term), key_of(term)
        if key not in names:
            if isinstance(term, Condition):
                names[key] = program.condition(term.op, *map(name_of, term.inputs))
            else:
                names[key] = program.mask(term)
        return names[key]

    for op, side, constant in pattern.edits:
        if op in ("add", "subtract"):
            program.steps.append(ScoreStep("add", program.bias((side, op == "subtract"))))
        elif op not in _SCALINGS:
            program.steps.append(ScoreStep(op, None if side is None else name_of(side), constant))

    vectors = pattern.key.var, pattern.value.var
    plan = _Plan(pattern, program, {var: _lookup(pattern.makers, var) for var in vectors})
    result = Seen(pattern.dots[1].output, pattern.result)
    arrays = (*plan.arrays(), pattern.key, pattern.value, result)
    splits_shards = any(seen.splits_shards() for seen in arrays)
    return plan if program.fits() and not splits_shards else None


def _lookup(makers: Makers, var: Var) -> list[Node]:
    """The slices of whole entries that end in `var`, with the squeezes between them."""
    steps: list[Node] = []
    while (node := makers.get(var)) and (node.name == "squeeze" or _takes_entry(node)):
        steps.append(node)
        var = node.inputs[0]
    return list(itertools.dropwhile(lambda node: node.name == "squeeze", reversed(steps)))


def _takes_entry(node: Node) -> bool:
    is_slice = node.name in ("slice", "dynamic_slice") and node.params.get("strides") is None
    return is_slice and is_stack_entry(node.inputs[0].shape, node.output.shape)


def _node_for(plan: _Plan) -> Node:
    dot = plan.pattern.dots[1]
    eqn = dot.eqn.replace(params={"plan": plan})
    return Node(eqn, NODE, plan.inputs(), dot.outputs, dot.name_stack)


def _outer_axes(plan: _Plan) -> list[Axis]:
    """In the order of the largest side, which then need not be transposed."""
    pattern = plan.pattern
    sides = sorted(plan.sides(), key=lambda seen: -math.prod(seen.var.shape))
    ordered = [flattened(seen.view) for seen in sides[:1] if len(flattened(seen.view)) > 2]
    axes = dict.fromkeys((*(ordered[0] if ordered else ()), *flattened(pattern.query.view)))
    return [axis for axis in axes if axis not in (pattern.position, pattern.depth)]


def _vectors(plan: _Plan, seen: Seen, values: dict[Var, Value]) -> tuple[Operand, str]:
    """The keys or values as they lie, and why they are wide if they come from FP8."""
    steps = plan.lookups[seen.var]
    operand, loss = dots.find_operand(None, values[steps[0].inputs[0] if steps else seen.var])
    for node in steps:
        starts = [lookback.array_of(values[var]) for var in node.inputs[1:]]
        (operand,) = primitive_moves.move_operands(node.eqn, [operand], starts)
    return operand, loss


def fuse(settings: Settings, step: Step) -> list[Array]:
    plan: _Plan = step.params["plan"]
    pattern, values = plan.pattern, dict(zip(step.node.inputs, step.inputs, strict=True))
    outer = _outer_axes(plan)

    def arranged(seen: Seen, last: Axis) -> Array:
        return seen.arranged(lookback.jax_array_of(values[seen.var]), (*outer, last))

    def mask_of(term: Term) -> Array:
        if isinstance(term, Seen):
            return arranged(term, pattern.position)
        axes = term.axes if isinstance(term, Positions) else ()
        count = math.prod(axis.size for axis in axes)
        numbers = jnp.arange(count, dtype=np.int32) if isinstance(term, Positions) else term
        flat = Seen(pattern.query.var, (unsplit(axes),))
        return flat.arranged(jnp.asarray(numbers, np.int32), (*outer, pattern.position))

    def bias_of(seen: Seen, is_negated: bool) -> Array:
        bias = arranged(seen, pattern.position)
        bias = bias if is_wide(bias.dtype) else bias.astype(F32)
        return -bias if is_negated else bias

    query = arranged(pattern.query, pattern.depth)
    query = query if is_wide(query.dtype) else query.astype(F32)
    for kind, side, _ in pattern.edits:
        if kind in _SCALINGS:
            factor = arranged(side, pattern.depth).astype(F32)
            query = query.astype(F32) * (factor if kind == "scale" else 1 / factor)
    (key, key_loss), (value, value_loss) = (
        _vectors(plan, seen, values) for seen in (pattern.key, pattern.value)
    )
    args = AttentionArgs(
        query,
        pattern.key.arranged(key, (*outer, pattern.position, pattern.depth)),
        pattern.value.arranged(value, (*outer, pattern.position, pattern.value_depth)),
        tuple(bias_of(*each) for each in plan.program.biases),
        tuple(map(mask_of, plan.program.masks)),
    )
    precision = _precision(pattern.dots)
    op = Attention(
        plan.program.finish(),
        step.output.dtype,
        precision,
        gives_logsumexp=pattern.zeroes_empty_rows,
        score_dtype=pattern.dots[0].output.dtype,
    )
    accounting.note_attention(settings, pattern.dots, op, args, (key_loss, value_loss))

    mixed, *logsumexp = bind_attention(op, args)
    if logsumexp:
        mixed = jnp.where(logsumexp[0][..., None] == -np.inf, 0, mixed)
    axes = [*outer, pattern.value_depth]
    mixed = lax.transpose(mixed, [axes.index(axis) for axis in flattened(pattern.result)])
    return [compat.placed_as(mixed.reshape(step.output.shape), compat.partitions(step.output.aval))]


def _precision(both: Sequence[Node]) -> Any:
    names = {precision_name(dot.params["precision"]) for dot in both}
    is_default = names <= {"DEFAULT", "BF16_BF16_F32", "F16_F16_F32"}
    return lax.Precision.DEFAULT if is_default else lax.Precision.HIGHEST


def fuse_ours(settings: Settings, step: Step) -> list[Array]:
    """`dot_product_attention` saw only stand-ins, so the FP8 is looked for behind them."""
    given = step.params["tree"].unflatten(step.inputs)
    (key, key_loss), (value, value_loss) = (
        dots.find_behind(operand) for operand in (given.key, given.value)
    )
    biases, masks = (tuple(map(lookback.jax_array_of, x)) for x in (given.biases, given.masks))
    args = AttentionArgs(lookback.jax_array_of(given.query), key, value, biases, masks)
    op = step.params["op"]
    accounting.note_attention(settings, (step.node, step.node), op, args, (key_loss, value_loss))
    return bind_attention(op, args)
