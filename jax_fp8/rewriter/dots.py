"""Decides what becomes of each dot, and says why."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fp8 import compat
from jax_fp8.blocks import Blocks, grid_shape, permuted
from jax_fp8.epilogue import Epilogue
from jax_fp8.formats import BF16, FLOATS, is_fp8, is_one_of, short_name
from jax_fp8.operand import Operand
from jax_fp8.precision import obstacle, precision_name
from jax_fp8.primitives.contraction import DOTS, LHS, RHS, Contraction, as_group_sizes
from jax_fp8.primitives.dot import DEFERRED_SUMS, Dot, DotArgs
from jax_fp8.primitives.gemm import Gemm, GemmArgs
from jax_fp8.rewriter import sources
from jax_fp8.rewriter.graph import Node, Slot, inner_equations
from jax_fp8.rewriter.product import Product
from jax_fp8.rewriter.report import DotReport
from jax_fp8.rewriter.settings import AUTOCAST_THRESHOLD, DotInfo, RewriteError, Settings
from jax_fp8.tuning import advice

SCALED_DOTS: tuple[str, ...] = ("scaled_dot", "scaled_matmul_wrapper")
ALL_DOTS: tuple[str, ...] = (*DOTS, *SCALED_DOTS, "fp8_dot", "fp8_gemm")

# XLA widens a whole bf16 weight for a product with this few rows; the stream kernels do not.
_FEW_ROWS = 4
_LARGE_WEIGHT = 1 << 16
_NO_FP8 = "neither operand is FP8; quantize the weight with quantize_params, or use autocast"
_REFS = "its epilogue stays in XLA, because the function uses a jax.Ref"
_TOO_SMALL = f"autocast skips dots with M*N*K under {AUTOCAST_THRESHOLD:,}; select it with where="


def full_name(settings: Settings, node: Node) -> str:
    return "/".join(filter(None, (settings.scope, str(node.name_stack))))


def _describe(settings: Settings, node: Node, operands: Sequence[Any]) -> DotReport:
    dtypes = [x.data.dtype if isinstance(x, Operand) else x.dtype for x in operands]
    shapes = tuple(x.shape for x in operands)
    return DotReport(full_name(settings, node), node.source, shapes, tuple(map(short_name, dtypes)))


def _describe_scale(operand: Operand) -> str | None:
    scales = operand.scales
    if scales is None:
        return None
    blocks = "" if scales.values.size == 1 else f" in blocks of {scales.block}"
    return f"{short_name(scales.values.dtype)}{list(scales.values.shape)}{blocks}"


def _platform() -> str:
    client = jax.devices()[0].client
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


def _why_xla(op: Gemm, args: Any) -> str:
    reason = f"XLA's lowering runs it, as no kernel is enabled for it on {_platform()}"
    request = op.request(args) if _platform() == "cuda" else None
    hint = "" if request is None else advice.on_call(request)
    return f"{reason}: {hint}" if hint else reason


def _recorder(settings: Settings, node: Node, operands: Sequence[Operand], note: str = "") -> Any:
    """Keeps the dot's place in the report, and returns what completes the entry."""
    report = settings.report
    if report is None:
        return lambda op, args: None
    position = len(report)
    report.append(_describe(settings, node, operands))

    def record(op: Gemm, args: Any) -> None:
        steps = [step[0] for step in op.epilogue.steps]
        steps += ["absmax" for result in op.epilogue.results if result.absmax]
        kernel, reason = op.kernel(_platform(), args), note
        if kernel is None and not reason:
            reason = _why_xla(op, args)
        report[position] = dataclasses.replace(
            report[position],
            fused=True,
            reason=reason,
            scales=tuple(map(_describe_scale, operands)),
            epilogue=tuple(steps),
            kernel=kernel,
        )

    return record


def _leave(
    settings: Settings, node: Node, operands: Sequence[Any], reason: str, has_fp8: bool
) -> None:
    if settings.report is not None:
        settings.report.append(
            dataclasses.replace(_describe(settings, node, operands), reason=reason)
        )
    if settings.strict and has_fp8:
        raise RewriteError(f"the dot at {node.source} has an FP8 source but is not fused: {reason}")


def _resolve(slot: Slot) -> tuple[Operand | None, str]:
    """The slot as an FP8 operand; or else why not, if it has an FP8 source."""
    try:
        return sources.operand_of(slot), ""
    except sources.DoesNotFold as error:
        if error.node is None:
            return None, ""
        advice = error.advice or "apply it before quantizing, or after the product"
        step = f"`{error.node.name}` at {error.node.source}"
        return None, f"{step} comes between the FP8 data and the dot; {advice}"


def _is_input(slot: Slot) -> bool:
    while node := slot.made_by("convert_element_type", "transpose", "slice", *sources.RESHAPES):
        slot = node.inputs[0]
    return slot.producer is None and not slot.emitted


def _is_backward(name: str) -> bool:
    return "transpose(" in name and "rematted_computation" not in name


def _autocast(
    settings: Settings, node: Node, op: Dot, slots: Sequence[Slot], shapes: Any
) -> tuple[Dot, str]:
    """The dot under the recipe, or as it was with the reason."""
    recipe, contraction, name = settings.recipe, op.contraction, full_name(settings, node)
    if recipe is None:
        return op, _NO_FP8
    if precision_name(contraction.precision) != "DEFAULT":
        return op, f"autocast leaves dots at precision {contraction.precision}; use the default"
    columns = permuted(shapes[RHS], contraction.free(RHS, len(shapes[RHS])))
    if settings.where is not None:
        if not settings.where(DotInfo(shapes, name, node.source)):
            return op, "autocast's `where` returned False for it"
    elif contraction.batch[LHS]:
        return op, "autocast skips dots with batch axes; select it with where="
    elif compat.is_symbolic(*shapes):
        raise RewriteError(
            f"autocast picks dots by size, but the one at {node.source} has a symbolic shape; "
            "pass where="
        )
    elif math.prod((*shapes[LHS], *columns)) < AUTOCAST_THRESHOLD:
        return op, _TOO_SMALL
    if _is_backward(name):
        specs = (recipe.gradient, recipe.gradient)
    elif _is_input(slots[LHS]) and not _is_input(slots[RHS]):
        specs = (recipe.weight, recipe.activation)
    else:
        specs = (recipe.activation, recipe.weight)
    # A custom rule's tangent is quantized as a gradient, once it is transposed.
    kept = tuple(None if slot.tangent else spec for slot, spec in zip(slots, specs, strict=True))
    return op.replace(specs=kept, gradient=recipe.gradient, by_default=False), ""


def _streams_bf16(settings: Settings, op: Dot, operands: Sequence[Operand]) -> bool:
    contraction = op.contraction
    if not settings.fuse or contraction.batch[LHS] or contraction.grouped:
        return False
    if compat.is_symbolic(*(x.shape for x in operands)):
        return False
    rows = [
        math.prod(permuted(x.shape, contraction.free(side, x.ndim)))
        for side, x in enumerate(operands)
    ]
    weight = operands[rows[RHS] > rows[LHS]].data
    fits = min(rows) <= _FEW_ROWS and weight.dtype == BF16 and weight.size >= _LARGE_WEIGHT
    return fits and settings.has_fp8_dots()


def _place(
    settings: Settings,
    node: Node,
    op: Dot,
    slots: Sequence[Slot],
    given: Sequence[Operand | None],
    group_sizes: Array | None,
) -> bool:
    """Makes the dot a pending product, or a differentiable dot of ours; False leaves it as it is.

    `given` holds operands that the equation spells out. The others are looked for behind `slots`.
    """
    found = [(x, "") if x else _resolve(slot) for x, slot in zip(given, slots, strict=True)]
    lost = "; ".join(why for _, why in found if why)
    operands = [
        x or sources.wide_operand_of(slot) for (x, _), slot in zip(found, slots, strict=True)
    ]
    op, reason = op.for_operands(operands), _NO_FP8
    if _is_backward(full_name(settings, node)):
        op = op.replace(contraction=op.contraction.replace(promoted=True))
    if op.specs == (None, None) and not all(x.is_fp8 for x in operands):
        op, reason = _autocast(settings, node, op, slots, tuple(x.shape for x in operands))
    dtypes = [
        s.dtype if s and not x.is_fp8 else x.data.dtype
        for x, s in zip(operands, op.specs, strict=True)
    ]
    has_fp8 = any(map(is_fp8, dtypes))
    blocked = obstacle(op.contraction.precision, *dtypes)
    if blocked or not (has_fp8 or _streams_bf16(settings, op, operands)):
        why = blocked if has_fp8 else lost or reason
        _leave(settings, node, operands, why or reason, has_fp8 or bool(lost))
        return False
    if not settings.fuse:
        node.output.value = op.bind(DotArgs(*operands, group_sizes))[0]
        if settings.report is not None:
            bare = Gemm(op.contraction, Epilogue.cast_to(op.dtype))
            operands = list(op.quantized(DotArgs(*operands, group_sizes)).operands)
            _recorder(settings, node, operands, lost or _REFS)(
                bare, GemmArgs(*operands, group_sizes)
            )
        return True
    operands = list(op.quantized(DotArgs(*operands, group_sizes)).operands)
    Product(node, op.contraction, operands, group_sizes, _recorder(settings, node, operands, lost))
    return True


def plain_dot(settings: Settings, node: Node) -> bool:
    contraction, slots = Contraction.of_equation(node.eqn), node.inputs[:2]
    if node.name == "dot_general" and (slot := _scaled_by_one(node)) is not None:
        if settings.fuse:
            node.output.value = sources.value_of(slot)
        return settings.fuse
    if contraction is None:
        reason = (
            "only the forms that lax.dot_general and lax.ragged_dot make by default have kernels"
        )
    elif node.defers_sums:
        reason = DEFERRED_SUMS
    elif not all(is_one_of(slot.dtype, FLOATS) for slot in (*slots, node.output)):
        reason = "the kernels take FP8, bf16, f16 and f32 only; cast the operands and the result"
    else:
        group_sizes = (
            as_group_sizes(sources.value_of(node.inputs[2])) if contraction.grouped else None
        )
        return _place(
            settings, node, Dot(contraction, node.output.dtype), slots, (None, None), group_sizes
        )
    _leave(settings, node, slots, reason, any(slot.from_fp8 or slot.lost_at for slot in slots))
    return False


def _scaled_by_one(node: Node) -> Slot | None:
    """The input of `mark_saveable`'s dot."""
    slot, one = node.inputs
    marks = one.shape == () and sources.constant_of(one) == 1 and slot.dtype == node.output.dtype
    return slot if marks else None


def our_dot(settings: Settings, node: Node) -> bool:
    *held, group_sizes = node.params["tree"].unflatten(node.inputs)
    given: list[Operand | None] = []
    for operand in held:
        # A plain array may be FP8 behind the steps that made it.
        is_plain = (
            operand.scale is None and operand.index is None and not is_fp8(operand.data.dtype)
        )
        if is_plain and operand.order == tuple(range(operand.ndim)):
            given.append(None)
        else:
            given.append(jax.tree.map(lambda slot: jnp.asarray(sources.value_of(slot)), operand))
    sizes = None if group_sizes is None else sources.value_of(group_sizes)
    return _place(settings, node, node.params["op"], [x.data for x in held], given, sizes)


def our_gemm(settings: Settings, node: Node) -> bool:
    """Left by an earlier rewrite."""
    args = node.params["tree"].unflatten([compat.struct_of(slot.aval) for slot in node.inputs])
    if settings.report is not None:
        jax.eval_shape(
            lambda args: _recorder(settings, node, args[:2])(node.params["op"], args), args
        )
    return False


def scaled_dot(settings: Settings, node: Node) -> bool:
    """`lax.scaled_dot` and `jax.nn.scaled_matmul`, whose block sizes follow from the shapes."""
    slots, scales = node.inputs[:2], node.inputs[2:]
    contracting, batch = node.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    given = []
    for slot, scale in zip(slots, scales, strict=True):
        block = tuple(max(n // max(m, 1), 1) for n, m in zip(slot.shape, scale.shape, strict=True))
        if (
            not is_one_of(slot.dtype, FLOATS)
            or grid_shape(slot.shape, block) != scale.shape
            or not any(is_fp8(s.dtype) for s in slots)
        ):
            _leave(
                settings,
                node,
                slots,
                "only FP8 in whole blocks has a kernel",
                any(s.from_fp8 for s in slots),
            )
            return False
        values = jnp.asarray(sources.value_of(scale))
        values = values.astype(BF16) if is_fp8(values.dtype) else values
        operand = Operand.of(jnp.asarray(sources.value_of(slot))).replace(dtype=node.output.dtype)
        given.append(operand.with_scales(Blocks(values, block, slot.shape)))
    contraction = Contraction(*(tuple(map(tuple, pair)) for pair in (contracting, batch)))  # type: ignore[arg-type]
    return _place(settings, node, Dot(contraction, node.output.dtype), slots, given, None)


def report_unreached(settings: Settings, node: Node, has_fp8: bool) -> None:
    """Accounts for the dots inside an equation that is bound again as it is."""
    reason = f"it is inside `{node.name}`, which rewrite cannot enter; rewrite the inner function"
    for eqn in inner_equations(node.eqn):
        if eqn.primitive.name in DOTS:
            inner = Node(eqn, [], node.name_stack + eqn.source_info.name_stack)
            avals = [var.aval for var in eqn.invars[:2]]
            wide = _NO_FP8 if settings.recipe is None else reason
            _leave(settings, inner, avals, reason if has_fp8 else wide, has_fp8)
