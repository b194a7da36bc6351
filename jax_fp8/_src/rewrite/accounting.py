"""Accounts for each dot and each widened cache: in `explain`'s report, or as `strict`'s error."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jax_fp8._src.analysis import policy
from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.errors import RewriteError
from jax_fp8._src.core.formats import F32, short_name
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir import work
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.equations import has_dots, inner_equations, touches_fp8
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.sources import is_in_a_framework, users_line
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8._src.ir.windows import is_write
from jax_fp8._src.primitives.attention import Attention, AttentionArgs
from jax_fp8._src.primitives.expert_gradient import ExpertGradient
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.paged_attention import PagedArgs
from jax_fp8._src.primitives.row_groups import GroupGemmArgs
from jax_fp8._src.primitives.straight_through import format_of
from jax_fp8._src.rewrite.ledger import DotReport, Widening
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value

_NO_FP8 = "neither operand is FP8; quantize the weight with quantize_params, or use autocast"
CLOSED_OVER = "the function closes over it; pass it as an argument, for quantize_params to find"
_ATTENTION_FUSES = (
    "Attention fuses in a function with FP8 dots, or on a cache from quantize_cache, unless its "
    "scores have another user"
)
USE_A_CACHE = "make the array with jax_fp8.quantize_cache, which takes writes in place"
_CACHE_USES = (
    "a cache stays FP8 only through writes of whole vectors, steps that move whole vectors, loops "
    "that return it as a cache, dots and attention"
)

Recorder = Callable[[Gemm, GemmArgs], None]


def no_fp8(settings: Settings, node: Node) -> str:
    role = settings.roles.get(node)
    if role is None or not role.reason:
        is_closed_over = role is not None and any(each.is_constant for each in role.weights)
        return f"its weight is wide: {CLOSED_OVER}" if is_closed_over else _NO_FP8
    if role.reason == policy.ATTENTION:
        return f"{role.reason}. {_ATTENTION_FUSES}"
    return f"its weight is wide: {role.reason}" if role.weights else role.reason


def _describe(
    settings: Settings, node: Node, operands: Sequence[Any], multiply_adds: int | None = None
) -> DotReport:
    dtypes = [format_of(x) if isinstance(x, Operand) else x.dtype for x in operands]
    count = work.multiply_adds(node.eqn) if multiply_adds is None else multiply_adds
    # One line of the user's may run a framework's whole model.
    role = settings.roles.get(node)
    path = role.path if role and is_in_a_framework(node.source_infos) else ""
    return DotReport(
        path or settings.full_name(node),
        node.source,
        tuple(x.shape for x in operands),
        tuple(map(short_name, dtypes)),
        multiply_adds=settings.repeats * count,
    )


def _describe_scale(operand: Operand) -> str | None:
    scales = operand.scales
    if scales is None:
        return None
    blocks = "" if scales.values.size == 1 else f" in blocks of {scales.block}"
    return f"{short_name(scales.values.dtype)}{list(scales.values.shape)}{blocks}"


def note_fused(settings: Settings, node: Node, operands: Sequence[Operand], note: str) -> Recorder:
    """Keeps the dot's place in the report, and returns what completes the entry."""
    ledger = settings.ledger
    if ledger is None:
        return lambda op, args: None
    report, position = ledger.dots, len(ledger.dots)
    report.append(_describe(settings, node, operands))

    def record(op: Gemm, args: GemmArgs) -> None:
        steps = [step[0] for step in op.epilogue.steps]
        steps += ["absmax" for result in op.epilogue.results if result.absmax]
        runner = ledger.runner_of(op, args)
        report[position] = dataclasses.replace(
            report[position],
            fused=True,
            scales=tuple(map(_describe_scale, operands)),
            epilogue=tuple(steps),
            **runner._replace(reason=note or runner.reason)._asdict(),
        )

    return record


def note_unfused(
    settings: Settings,
    node: Node,
    operands: Sequence[Any],
    reason: str,
    *,
    has_fp8: bool,
    multiply_adds: int | None = None,
) -> None:
    """`operands` are Operands, or anything else with a shape and a dtype."""
    if settings.ledger is not None:
        entry = _describe(settings, node, operands, multiply_adds)
        settings.ledger.dots.append(dataclasses.replace(entry, reason=reason))
    if settings.strict and has_fp8:
        raise RewriteError(f"the dot at {node.source} has an FP8 source but is not fused: {reason}")


def note_attention(
    settings: Settings,
    dots: Sequence[Node],
    op: Attention,
    args: AttentionArgs | PagedArgs,
    losses: Sequence[str],
) -> None:
    """Its two dots. `losses` say why the keys or the values are wide, if they come from FP8."""
    if settings.ledger is None and not any(losses):
        return
    args = args._replace(key=args.key.centred(), value=args.value.centred())
    scores = (*args.query.shape[:-1], args.length)
    weights = jax.ShapeDtypeStruct(scores, F32)
    steps = (*(step.op for step in op.scores.steps), "softmax")
    products = (args.query, args.key, steps), (weights, args.value, ())
    for node, (rows, vectors, epilogue), loss in zip(dots, products, losses, strict=True):
        count = counted_size((*scores, vectors.shape[-1]))
        if loss:
            note_unfused(settings, node, (rows, vectors), loss, has_fp8=True, multiply_adds=count)
        elif settings.ledger is not None:
            entry = dataclasses.replace(
                _describe(settings, node, (rows, vectors), count),
                fused=True,
                scales=(None, _describe_scale(vectors)),
                epilogue=epilogue,
                **settings.ledger.runner_of(op, args)._asdict(),
            )
            settings.ledger.dots.append(entry)


def note_expert_gradient(
    settings: Settings, node: Node, op: ExpertGradient, args: GroupGemmArgs
) -> None:
    if settings.ledger is None:
        return
    quantized = jax.eval_shape(op.quantized, args)
    count = *args.lhs.shape, args.rhs.shape[1]
    entry = dataclasses.replace(
        _describe(settings, node, quantized.operands, counted_size(count)),
        fused=True,
        scales=tuple(
            None
            if x.scale is None
            else f"{short_name(x.scale.dtype)}{list(x.scale.shape)} by group"
            for x in quantized.operands
        ),
        **settings.ledger.runner_of(op.gemm, quantized)._asdict(),
    )
    settings.ledger.dots.append(entry)


def note_widened_cache(settings: Settings, cache: Value, user: Node | None) -> None:
    """Without a `user`, a rule wants the array, and has made its step's line the current one."""
    source = user.source if user else users_line([source_info_util.current()])
    _note_widening(settings, source, cache.shape)


def _note_widening(settings: Settings, source: str, shape: Shape) -> None:
    if settings.ledger is not None:
        settings.ledger.widenings.append(Widening(source, shape, _CACHE_USES))
    if settings.strict:
        raise RewriteError(f"the step at {source} widens a whole cache: {_CACHE_USES}")


def note_wide_results(settings: Settings, graph: Graph, provenances: Provenances) -> None:
    """Results of a cache's shape that a dot made of it, or that began as zeros, stand for it."""
    if not settings.strict and settings.ledger is None:
        return
    makers = graph.makers()
    for var in graph.outputs:
        node = makers.get(var)
        while node and (node.name == "transpose" or is_write(node)):
            node = makers.get(node.inputs[0])
        if (
            node is None
            or provenances[var].cache
            or (var.shape, var.dtype) not in settings.cache_types
        ):
            continue
        inputs = node.inputs if node.name == "dot_general" else ()
        if provenances[node.output].is_zero or any(
            provenances[x].cache and x.shape == var.shape for x in inputs
        ):
            _note_widening(settings, node.source, var.shape)


def note_write_to_fp8_array(settings: Settings, step: Step) -> None:
    """A cache that is written to in part of a vector is reported as it is widened."""
    target = step.inputs[0]
    if settings.ledger is not None and target.provenance.cache is None:
        reason = f"`{step.name}` writes to an ordinary Fp8Array; {USE_A_CACHE}"
        settings.ledger.widenings.append(Widening(step.node.source, target.shape, reason))


def note_unreached(settings: Settings, step: Step) -> None:
    """Accounts for the dots inside a step that is bound again as it is."""
    if not settings.strict and settings.ledger is None:
        return
    inside = list(inner_equations(step.node.eqn))
    if not has_dots(inside):
        return
    fed = any(value.provenance.from_fp8 or value.provenance.lost_at for value in step.inputs)
    has_fp8 = fed or touches_fp8(inside)
    reason = f"it is inside `{step.name}`, which rewrite cannot enter; rewrite the inner function"
    for scope, dot in _dots_inside(settings, step.node):
        if dot.name in ("fp8_dot", "fp8_gemm"):
            note_own(scope, dot)
        else:
            why = reason if has_fp8 or settings.recipe else no_fp8(settings, dot)
            avals = [var.aval for var in dot.eqn.invars[:2]]
            note_unfused(scope, dot, avals, why, has_fp8=has_fp8)


def _dots_inside(settings: Settings, node: Node) -> Iterator[tuple[Settings, Node]]:
    for body in node.bodies:
        for inner in body.graph.nodes:
            if inner.name in ALL_DOTS:
                yield settings.inside(node), inner
            else:
                yield from _dots_inside(settings.inside(node), inner)
    for inner, repeats in () if node.bodies else work.hidden_steps(node):
        if inner.name in ALL_DOTS:
            yield settings.replace(repeats=settings.repeats * repeats), inner


def note_own(settings: Settings, node: Node) -> None:
    """A product of ours that is bound again. It reaches the kernels by itself."""
    if settings.ledger is None:
        return
    op = node.params["op"]

    def record(args: Any) -> None:
        gemm, args = (op, args) if isinstance(op, Gemm) else (op.gemm(), op.quantized(args))
        note_fused(settings, node, args.operands, "")(gemm, args)

    structs = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in node.eqn.invars]
    jax.eval_shape(record, node.params["tree"].unflatten(structs))
