"""Puts one node in place of each attention that should be fused."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from jax_fp8._src.analysis.attention_pattern import Pattern, find_patterns
from jax_fp8._src.analysis.axes import Makers, Seen
from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.analysis.score_sides import Condition, Term, key_of
from jax_fp8._src.core.formats import BF16, is_fp8
from jax_fp8._src.core.moves import is_stack_entry
from jax_fp8._src.core.precision import needs_fp8_operands, precision_name
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.native.scores import ScoreBuilder, ScoreStep
from jax_fp8._src.rewrite import casting, unfused_attention
from jax_fp8._src.rewrite.settings import Settings

NODE = "attention"
SCALINGS = ("scale", "unscale")


@dataclass(frozen=True, eq=False)
class Plan:
    pattern: Pattern
    # Its sides are terms, and each bias has a sign.
    program: ScoreBuilder
    # The steps that take the keys and the values out of their stacks, which are read in place.
    lookups: dict[Var, list[Node]]

    def arrays(self) -> Iterator[Seen]:
        """All that it reads but the keys and the values."""
        pattern = self.pattern
        yield pattern.query
        yield from (edit.side for edit in pattern.edits if edit.op in SCALINGS)
        yield from self.sides()
        yield from [pattern.sink] if pattern.sink else []
        yield from (paging.table for paging in pattern.pagings or ())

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
    patterns, stops = find_patterns(graph)
    # By the second dot. None is for an attention that there is no call to fuse.
    reasons: dict[Node, str | None] = {}
    plans = []
    for pattern in patterns:
        if not _pays(settings, pattern, provenances):
            reasons[pattern.dots[1]] = None
        elif not all(map(_honours_precision, pattern.dots)):
            reasons[pattern.dots[1]] = "its precision algorithm asks for a rounding"
        elif (plan := _plan(pattern)) is None:
            reasons[pattern.dots[1]] = "its masks have too many steps, or a mesh cuts its axes"
        else:
            plans.append(plan)
    while plans:
        replacements = {plan.pattern.last: _node_for(plan) for plan in plans}
        live = set(graph.live_nodes(replacements))
        shared = [plan for plan in plans if plan.pattern.dots[0] in live]
        if not shared:
            graph.replace_nodes(replacements)
            break
        for plan in shared:
            plans.remove(plan)
            reasons[plan.pattern.dots[1]] = "its scores or its weights have another user"
    unfused_attention.account(settings, graph, provenances, reasons, stops)


def _pays(settings: Settings, pattern: Pattern, provenances: Provenances) -> bool:
    # This is asked of the whole function once, and so before any of it is replaced.
    has_fp8_dots = settings.has_fp8_dots()
    # The dots' own rule says why keys that come from FP8 have been widened.
    origins = [provenances[x.var] for x in (pattern.key, pattern.value)]
    is_lost = any(each.lost_at and not each.from_fp8 for each in origins)
    if is_lost:
        return False
    pays = has_fp8_dots or any(each.from_fp8 for each in origins)
    return pays and not any(casting.is_autocast(settings, dot) for dot in pattern.dots)


def _honours_precision(dot: Node) -> bool:
    """The kernel multiplies in f32, so it serves unless an algorithm asks for a rounding."""
    name = precision_name(dot.params["precision"])
    if name == "BF16_BF16_F32":
        return all(var.dtype == BF16 or is_fp8(var.dtype) for var in dot.inputs)
    return name is not None and not needs_fp8_operands(dot.params["precision"])


def _plan(pattern: Pattern) -> Plan | None:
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
        elif op not in SCALINGS:
            program.steps.append(ScoreStep(op, None if side is None else name_of(side), constant))

    vectors = [x.pool for x in pattern.pagings or ()] or [pattern.key, pattern.value]
    plan = Plan(pattern, program, {x.var: _lookup(pattern.makers, x.var) for x in vectors})
    arrays = (*plan.arrays(), *vectors, Seen(pattern.last.output, pattern.result))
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


def _node_for(plan: Plan) -> Node:
    dot = plan.pattern.dots[1]
    eqn = dot.eqn.replace(params={"plan": plan})
    return Node(eqn, NODE, plan.inputs(), plan.pattern.last.outputs, dot.name_stack)
