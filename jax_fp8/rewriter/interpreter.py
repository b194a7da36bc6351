"""Walks a jaxpr once, and tries each node against a table of rules. The rest is bound again."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fp8 import compat
from jax_fp8.formats import is_fp8, is_wide
from jax_fp8.operand import Operand
from jax_fp8.primitives.contraction import DOTS
from jax_fp8.primitives.quantize import dequantize
from jax_fp8.primitives.scaled_reduce import reduce_operand
from jax_fp8.rewriter import control, dots, reductions, sources
from jax_fp8.rewriter.graph import CUSTOM_DERIVATIVES, Graph, Node, Slot, inner_equations, uses_refs
from jax_fp8.rewriter.settings import Settings

# Steps that wait until someone needs their value, because a rule may look through them instead.
_DEFERRED = (*sources.FOLDS, "abs", "min", "max", "clamp")
# Looking back is recursive, so long chains are computed as they go.
_MAX_DEPTH = 48
# What comes out of these is no longer the FP8 array that went in.
_CONSUMERS = (
    *dots.ALL_DOTS,
    "conv_general_dilated",
    "argmax",
    "argmin",
    "fp8_reduce",
    "fp8_quantize",
)

Rule = Callable[[Settings, Node], bool]


def touches_fp8(equations: Iterable[Any]) -> bool:
    return any(
        eqn.primitive.name == "fp8_dot"
        or any(is_fp8(getattr(var.aval, "dtype", None)) for var in (*eqn.invars, *eqn.outvars))
        for eqn in equations
    )


def _has_dots(node: Node) -> bool:
    return any(eqn.primitive.name in dots.ALL_DOTS for eqn in inner_equations(node.eqn))


def _set(slot: Slot, value: Any) -> None:
    if isinstance(value, Operand):
        slot.operand, slot.from_fp8, slot.lost_at = value, True, None
    else:
        slot.value = value


def _dequantize(settings: Settings, node: Node) -> bool:
    if node.output.tangent:
        return False
    held = node.params["tree"].unflatten(node.inputs)
    _set(node.output, jax.tree.map(lambda slot: jnp.asarray(sources.value_of(slot)), held))
    return True


def _split(settings: Settings, node: Node) -> bool:
    parts = sources.split_operands(node) if is_wide(node.output.dtype) else None
    for slot, part in zip(node.outputs, parts or (), strict=False):
        _set(slot, part)
    return parts is not None


def _our_reduce(settings: Settings, node: Node) -> bool:
    x, op = sources.try_operand_of(node.inputs[0]), node.params["op"]
    if not settings.fuse or x is None or x.scale is None or not set(op.block) <= {1, None}:
        return False
    axes = [axis for axis, size in enumerate(op.block) if size is None]
    for slot, result in zip(node.outputs, reduce_operand(op.kind, x, axes), strict=True):
        slot.value = result
    return True


def _custom_derivative(settings: Settings, node: Node) -> bool:
    """Met only while derivatives must be kept. Its dots are fused behind a derivative rule."""
    from jax_fp8.rewriter.derivatives import run_custom_rule  # It rewrites derivatives in turn.

    if node.has_tangent or not (_has_dots(node) and _may_change(settings, node)):
        return False
    if uses_refs(inner_equations(node.eqn)):
        return False

    def call(*args: Any) -> list[Any]:
        return compat.bind_again(
            node.eqn, [dequantize(x) if isinstance(x, Operand) else x for x in args]
        )

    args = [control.lazy_value(slot) for slot in node.inputs]
    outputs = run_custom_rule(settings, jax.make_jaxpr(call)(*args), jax.tree.leaves(args))
    for slot, value in zip(node.outputs, outputs, strict=True):
        slot.value = value
    return True


def _may_change(settings: Settings, node: Node) -> bool:
    if any(slot.from_fp8 or slot.lost_at for slot in node.inputs):
        return True
    if _has_dots(node) and (settings.recipe or settings.has_fp8_dots()):
        return True
    return touches_fp8(inner_equations(node.eqn))


def _control_flow(settings: Settings, node: Node) -> bool:
    if not _may_change(settings, node):
        return False
    inner = settings.replace(scope=dots.full_name(settings, node))

    def enter(
        jaxpr: Any, args: Sequence[Any], outer: Sequence[Slot], lazy_from: int | None = None
    ) -> list[Any]:
        graph = _start(inner, jaxpr, args)
        carries = node.name in ("scan", "while") and node.has_tangent
        for slot, source, arg in zip(graph.inputs, outer, args, strict=True):
            if not isinstance(arg, Operand):
                slot.tangent = source.tangent or (carries and not is_fp8(slot.dtype))
                slot.lost_at = source.lost_at or (
                    node if source.from_fp8 and not source.looked_up and not slot.from_fp8 else None
                )
        # Only a derivative's residuals need to leave a body as operands.
        outputs = _finish(inner, graph, None if settings.fuse else lazy_from)
        if len(graph.outputs) == len(node.outputs):
            for slot, source in zip(node.outputs, graph.outputs, strict=True):
                escapes = source.from_fp8 and not source.looked_up and not is_fp8(source.dtype)
                slot.lost_at = slot.lost_at or source.lost_at or (node if escapes else None)
        return outputs

    outputs = control.RULES[node.name](enter, node)
    for slot, value in zip(node.outputs, outputs or (), strict=False):
        _set(slot, value)
    return outputs is not None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(DOTS, dots.plain_dot),
    **dict.fromkeys(dots.SCALED_DOTS, dots.scaled_dot),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), reductions.reduction),
    **dict.fromkeys(CUSTOM_DERIVATIVES, _custom_derivative),
    **dict.fromkeys(control.RULES, _control_flow),
    "convert_element_type": reductions.quantization,
    **dict.fromkeys(("split", "unstack"), _split),
    "fp8_dot": dots.our_dot,
    "fp8_gemm": dots.our_gemm,
    "fp8_reduce": _our_reduce,
    "fp8_dequantize": _dequantize,
}


def _trace_sources(node: Node) -> None:
    """Records how each output descends from FP8."""
    fed = [slot for slot in node.inputs if slot.from_fp8]
    consumed = (
        node.name in _CONSUMERS or node.name in control.RULES or node.name.startswith("reduce_")
    )
    lost = next((slot.lost_at for slot in node.inputs if slot.lost_at), None)
    # Rows that were looked up in a table are activations from then on.
    if lost is None and node.name not in sources.FOLDS and not all(slot.looked_up for slot in fed):
        lost = node
    for slot in node.outputs:
        slot.tangent = node.has_tangent
        slot.from_fp8 = is_fp8(slot.dtype) or (bool(fed) and node.name in sources.FOLDS)
        slot.looked_up = node.name == "gather" or (
            bool(fed) and all(each.looked_up for each in fed)
        )
        carries_values = jnp.issubdtype(slot.dtype or bool, jnp.floating)
        slot.lost_at = lost if carries_values and not consumed and node.name != "gather" else None


def _absorbed(node: Node) -> bool:
    """Offers the node to the newest pending product among its inputs, and emits the others."""
    pending = sorted({slot.product for slot in node.inputs if slot.product}, key=lambda p: p.serial)
    for product in pending[:-1]:
        product.emit()
    if pending and pending[-1].absorb(node):
        node.output.from_fp8, node.output.lost_at = is_fp8(node.output.dtype), None
        return True
    for product in pending[-1:]:
        product.emit()
    return False


def _visit(settings: Settings, node: Node) -> None:
    _trace_sources(node)
    if _absorbed(node):
        return
    if node.name in _RULES:
        with node.context():
            if _RULES[node.name](settings, node):
                return
    depth = 1 + max((slot.depth for slot in node.inputs), default=0)
    if node.name in _DEFERRED and depth <= _MAX_DEPTH:
        node.output.depth = depth
        return
    if node.name in _DEFERRED:
        _cut_history(node)
        return
    if settings.strict or settings.report is not None:
        has_fp8 = any(slot.from_fp8 for slot in node.inputs) or touches_fp8(
            inner_equations(node.eqn)
        )
        dots.report_unreached(settings, node, has_fp8)
    sources.compute(node)


def _cut_history(node: Node) -> None:
    slot = node.output
    if slot.from_fp8 and not slot.looked_up:
        slot.lost_at = slot.lost_at or node
    slot.operand = sources.try_operand_of(slot)
    sources.value_of(slot)
    slot.producer, slot.emitted = None, True


def _start(settings: Settings, jaxpr: Any, args: Sequence[Any]) -> Graph:
    graph = Graph(jaxpr, inline_custom_derivatives=settings.fuse)
    for slot in (*graph.inputs, *graph.constants):
        slot.from_fp8 = is_fp8(slot.dtype)
    for slot, arg in zip(graph.inputs, args, strict=True):
        _set(slot, arg)
    return graph


def _finish(settings: Settings, graph: Graph, lazy_from: int | None = None) -> list[Any]:
    for node in graph.nodes:
        _visit(settings, node)
        for slot in node.inputs:
            slot.uses -= 1
    return [
        sources.value_of(slot) if lazy_from is None or i < lazy_from else control.lazy_value(slot)
        for i, slot in enumerate(graph.outputs)
    ]


def interpret(settings: Settings, jaxpr: Any, args: Sequence[Any], tangents: int = 0) -> list[Any]:
    """Evaluates the jaxpr, rewritten. It must stay linear in its last `tangents` arguments."""

    @functools.cache
    def has_fp8_dots() -> bool:
        dry = settings.replace(report=[], strict=False)
        jax.eval_shape(lambda: _finish(dry, _start(dry, jaxpr, args)))
        return any(dot.fused for dot in dry.report or ())

    whole = settings.replace(has_fp8_dots=has_fp8_dots) if settings.fuse else settings
    graph = _start(whole, jaxpr, args)
    for slot in graph.inputs[len(args) - tangents :]:
        slot.tangent = True
    return _finish(whole, graph)
