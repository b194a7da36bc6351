"""Reads each kind of dot equation, and decides whether it becomes a product of ours."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Blocks, grid_shape, inverse, permuted
from jax_fp8._src.core.formats import BF16, FLOATS, is_fp8, is_one_of
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import obstacle
from jax_fp8._src.ir.traits import SCALED_DOTS, WRITES
from jax_fp8._src.primitives.contraction import DOTS, LHS, RHS, Contraction, as_group_sizes
from jax_fp8._src.primitives.dot import DEFERRED_SUMS, Dot, DotArgs
from jax_fp8._src.primitives.offsets import bind_dot, centred_dot
from jax_fp8._src.primitives.straight_through import format_of
from jax_fp8._src.rewrite import accounting, casting, lookback
from jax_fp8._src.rewrite.product import Product
from jax_fp8._src.rewrite.rules import gathers
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value

# XLA widens a whole bf16 weight for a product with this few rows; the stream kernels do not.
_FEW_ROWS = 4
_LARGE_WEIGHT = 1 << 16
_REFS = "its epilogue stays in XLA, because the function uses a jax.Ref"


class _Written(NamedTuple):
    """A dot as its equation gives it."""

    op: Dot
    values: Sequence[Value]
    # Operands that the equation spells out. The others are looked for behind `values`.
    spelled: Sequence[Operand | None] = (None, None)
    group_sizes: Array | None = None
    residuals: tuple[Operand | None, Operand | None] = (None, None)


class _Chosen(NamedTuple):
    op: Dot
    args: DotArgs
    # Why an operand that comes from FP8 is wide all the same.
    note: str
    # Whether its recipe leaves the product to XLA. That has been reported.
    is_wide: bool = False
    # The one value that the lhs is made of, if there is one.
    lhs: Value | None = None


def fuse(settings: Settings, step: Step) -> list[Array | Product] | None:
    """The dot as a pending product, which goes on to absorb the steps that follow it."""
    if (marked := _marked_saveable(step)) is not None:
        return [lookback.array_of(marked)]
    chosen = _choose(settings, step)
    if chosen is None or chosen.is_wide:
        return None
    centred, offset_term = centred_dot(chosen.op.contraction, chosen.args)
    args = chosen.op.quantized(centred)
    record = accounting.note_fused(settings, step.node, args.operands, chosen.note)
    return [Product(step.node, chosen.op.contraction, args, record, offset_term, chosen.lhs)]


def fold(settings: Settings, step: Step) -> list[Array] | None:
    """The dot as our differentiable one, with the steps before it folded into its operands."""
    chosen = None if _marked_saveable(step) else _choose(settings, step)
    if chosen is None:
        return None
    if settings.ledger is not None and not chosen.is_wide:
        args = chosen.op.quantized(centred_dot(chosen.op.contraction, chosen.args)[0])
        record = accounting.note_fused(settings, step.node, args.operands, chosen.note or _REFS)
        record(chosen.op.gemm(), args)
    return bind_dot(chosen.op, chosen.args)


def _marked_saveable(step: Step) -> Value | None:
    """The input of `mark_saveable`'s dot."""
    if step.name != "dot_general":
        return None
    value, one = step.inputs
    no_axes, first_axis = ((), ()), ((0,), (0,))
    forms = {(): (no_axes, no_axes), (1,): (no_axes, first_axis)}
    is_product_with_scalar = step.params["dimension_numbers"] == forms.get(one.shape)
    is_mark = is_product_with_scalar and lookback.constant_of(one) == 1
    is_mark &= value.dtype == step.output.dtype
    return value if is_mark else None


def _choose(settings: Settings, step: Step) -> _Chosen | None:
    """None leaves the dot to XLA, and has said why."""
    node, written = step.node, _READERS[step.name](step)
    if isinstance(written, str):
        origins = [value.provenance for value in step.inputs[:2]]
        has_fp8 = any(each.from_fp8 or each.lost_at for each in origins)
        accounting.note_unfused(settings, node, step.inputs[:2], written, has_fp8=has_fp8)
        return None

    (lhs, lhs_loss), (rhs, rhs_loss) = map(find_operand, written.spelled, written.values)
    loss = "; ".join(filter(None, (lhs_loss, rhs_loss)))
    op, backward = written.op.for_operands((lhs, rhs)), casting.is_backward(settings, node)
    if backward:
        op = op.replace(contraction=op.contraction.replace(promoted=True))
    skipped = None
    if settings.recipe is not None and op.weight is None and not (lhs.is_fp8 and rhs.is_fp8):
        skipped = casting.why_skipped(settings, node, op.contraction, (lhs.shape, rhs.shape))
        if skipped is None:
            op = casting.under_recipe(settings, node, op, [x.provenance for x in written.values])

    dtypes = [
        form.dtype if (form := op.forward_form(side, x)) else format_of(x)
        for side, x in enumerate((lhs, rhs))
    ]
    has_fp8, blocked = any(map(is_fp8, dtypes)), obstacle(op.contraction.precision, *dtypes)
    args = DotArgs(lhs, rhs, written.group_sizes, written.residuals)
    if not blocked and (has_fp8 or _streams_bf16(settings, op.contraction, (lhs, rhs))):
        source = written.values[LHS] if written.spelled[LHS] is None else None
        return _Chosen(*gathers.quantized_first(op, args, written.values), loss, lhs=source)
    if op.weight is not None:
        skipped = casting.WIDE_BY_RECIPE
    reason = (
        blocked if has_fp8 and blocked else loss or skipped or accounting.no_fp8(settings, node)
    )
    accounting.note_unfused(settings, node, (lhs, rhs), reason, has_fp8=has_fp8 or bool(loss))
    # Its backward products may still be FP8.
    return None if blocked or op.weight is None else _Chosen(op, args, loss, is_wide=True)


def find_operand(spelled: Operand | None, value: Value) -> tuple[Operand, str]:
    """The operand, in FP8 if it can be; and why not, if it comes from an FP8 weight."""
    found = lookback.operand_of(value) if spelled is None else spelled
    if isinstance(found, Operand):
        return found, ""
    wide, node = lookback.wide_operand_of(value), found.node
    is_activation = value.provenance.is_activation and value.provenance.lost_at is None
    if node is None or (is_activation and node.name != "gather"):
        return wide, ""
    usual = "apply it before quantizing, or after the product"
    advice = found.advice or (accounting.USE_A_CACHE if node.name in WRITES else usual)
    return wide, f"`{node.name}` at {node.source} comes between the FP8 data and the dot; {advice}"


def find_behind(given: Any) -> tuple[Operand, str]:
    """`find_operand`, for an Operand whose leaves are Values."""
    if given.scale is not None or given.index is not None or given.is_fp8:
        return with_arrays(given), ""
    found, loss = find_operand(None, given.data)
    return found.transpose(inverse(given.order)).replace(dtype=given.dtype), loss


def _streams_bf16(
    settings: Settings, contraction: Contraction, operands: Sequence[Operand]
) -> bool:
    if contraction.batch[LHS] or contraction.grouped:
        return False
    if compat.is_symbolic(*(x.shape for x in operands)):
        return False
    lhs_rows, rhs_rows = (
        math.prod(permuted(x.shape, contraction.free(side, x.ndim)))
        for side, x in enumerate(operands)
    )
    weight = operands[RHS if rhs_rows > lhs_rows else LHS].data
    is_large_bf16 = weight.dtype == BF16 and weight.size >= _LARGE_WEIGHT
    return min(lhs_rows, rhs_rows) <= _FEW_ROWS and is_large_bf16 and settings.has_fp8_dots()


# Each reader gives the dot, or why no kernel can take it.


def _read_plain_dot(step: Step) -> _Written | str:
    contraction, values = Contraction.of_equation(step.node.eqn), step.inputs[:2]
    if contraction is None:
        return "only the forms that lax.dot_general and lax.ragged_dot make by default have kernels"
    if step.node.defers_sums:
        return DEFERRED_SUMS
    if not all(is_one_of(var.dtype, FLOATS) for var in (*step.node.inputs[:2], step.output)):
        return "the kernels take FP8, bf16, f16 and f32 only; cast the operands and the result"
    sizes = as_group_sizes(lookback.array_of(step.inputs[2])) if contraction.grouped else None
    return _Written(Dot(contraction, step.output.dtype), values, group_sizes=sizes)


def _read_our_dot(step: Step) -> _Written:
    args = step.params["tree"].unflatten(step.inputs)
    spelled = []
    for operand in args.operands:
        # A plain array may be FP8 behind the steps that made it.
        is_plain = operand.scale is None and operand.index is None and not operand.is_fp8
        is_plain &= operand.order == tuple(range(operand.ndim))
        spelled.append(None if is_plain else with_arrays(operand))
    sizes = None if args.group_sizes is None else lookback.array_of(args.group_sizes)
    values, residuals = (
        [x.data for x in args.operands],
        jax.tree.map(lookback.array_of, args.residuals),
    )
    return _Written(step.params["op"], values, spelled, sizes, residuals)


def with_arrays(operand: Operand) -> Operand:
    """From an Operand whose leaves are Values."""
    return jax.tree.map(lookback.jax_array_of, operand)


def _read_scaled_dot(step: Step) -> _Written | str:
    """`lax.scaled_dot` and `jax.nn.scaled_matmul`, whose block sizes follow from the shapes."""
    values, scales = step.inputs[:2], step.inputs[2:]
    refusal = "only FP8 in whole blocks has a kernel"
    if not any(is_fp8(value.dtype) for value in values):
        return refusal
    spelled = []
    for value, scale in zip(values, scales, strict=True):
        block = tuple(max(n // max(m, 1), 1) for n, m in zip(value.shape, scale.shape, strict=True))
        if not is_one_of(value.dtype, FLOATS) or grid_shape(value.shape, block) != scale.shape:
            return refusal
        grid = lookback.jax_array_of(scale)
        grid = grid.astype(BF16) if is_fp8(grid.dtype) else grid
        operand = Operand.of(lookback.jax_array_of(value)).replace(dtype=step.output.dtype)
        spelled.append(operand.with_scales(Blocks(grid, block, value.shape)))
    contracting, batch = step.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    pairs = [(tuple(lhs), tuple(rhs)) for lhs, rhs in (contracting, batch)]
    return _Written(Dot(Contraction(pairs[0], pairs[1]), step.output.dtype), values, spelled)


_READERS: dict[str, Callable[[Step], _Written | str]] = {
    **dict.fromkeys(DOTS, _read_plain_dot),
    **dict.fromkeys(SCALED_DOTS, _read_scaled_dot),
    "fp8_dot": _read_our_dot,
}
READABLE = tuple(_READERS)
