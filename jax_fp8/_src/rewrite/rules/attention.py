"""Binds the attention that a plan describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.axes import Axis, Seen, flattened, unsplit
from jax_fp8._src.analysis.page_tables import Paging
from jax_fp8._src.analysis.score_sides import Positions, Term
from jax_fp8._src.core import compat, primitive_moves
from jax_fp8._src.core.blocks import Shape, permuted
from jax_fp8._src.core.formats import BF16, F32, is_fp8, is_wide
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import precision_name
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.primitives.attention import Attention, AttentionArgs
from jax_fp8._src.primitives.offsets import bind_attention, bind_paged_attention
from jax_fp8._src.primitives.paged_attention import PagedArgs, PagedAttention
from jax_fp8._src.rewrite import accounting, lookback
from jax_fp8._src.rewrite.attention_plans import SCALINGS, Plan
from jax_fp8._src.rewrite.rules import dots
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value


def _outer_axes(plan: Plan) -> list[Axis]:
    """In the order of the largest side, which then need not be transposed."""
    pattern = plan.pattern
    sides = sorted(plan.sides(), key=lambda seen: -math.prod(seen.var.shape))
    ordered = [flattened(seen.view) for seen in sides[:1] if len(flattened(seen.view)) > 2]
    axes = dict.fromkeys((*(ordered[0] if ordered else ()), *flattened(pattern.query.view)))
    return [axis for axis in axes if axis not in (pattern.position, pattern.depth)]


@dataclass(frozen=True)
class _Arranger:
    """Gives each of a plan's inputs the kernel's axes."""

    plan: Plan
    values: dict[Var, Value]
    outer: Sequence[Axis]

    def array(self, seen: Seen, last: Axis) -> Array:
        return seen.arranged(lookback.jax_array_of(self.values[seen.var]), (*self.outer, last))

    def query(self) -> Array:
        pattern = self.plan.pattern
        query = self.array(pattern.query, pattern.depth)
        query = query if is_wide(query.dtype) else query.astype(F32)
        for kind, side, _ in pattern.edits:
            if kind in SCALINGS:
                factor = self.array(side, pattern.depth).astype(F32)
                query = query.astype(F32) * (factor if kind == "scale" else 1 / factor)
        return query

    def mask(self, term: Term) -> Array:
        pattern = self.plan.pattern
        if isinstance(term, Seen):
            return self.array(term, pattern.position)
        axes = term.axes if isinstance(term, Positions) else ()
        count = math.prod(axis.size for axis in axes)
        numbers = jnp.arange(count, dtype=np.int32) if isinstance(term, Positions) else term
        flat = Seen(pattern.query.var, (unsplit(axes),))
        return flat.arranged(jnp.asarray(numbers, np.int32), (*self.outer, pattern.position))

    def bias(self, seen: Seen, is_negated: bool) -> Array:
        bias = self.array(seen, self.plan.pattern.position)
        bias = bias if is_wide(bias.dtype) else bias.astype(F32)
        return -bias if is_negated else bias

    def vectors(self, seen: Seen, depth: Axis) -> tuple[Operand, str]:
        """The keys or values as they lie, and why they are wide if they come from FP8."""
        operand, loss = self._operand(seen.var)
        return seen.arranged(operand, (*self.outer, self.plan.pattern.position, depth)), loss

    def pool(self, paging: Paging, depth: Axis) -> tuple[Operand, str]:
        operand, loss = self._operand(paging.pool.var)
        for axis in paging.fixed:
            # Only one layer of a stack is read, and so only its offset counts.
            if operand.offset is not None:
                index = self._indices(paging)[..., paging.indexed.index(axis)].ravel()[0]
                own = lax.dynamic_index_in_dim(operand.offset, jnp.maximum(index, 0), axis)
                operand = operand.replace(offset=own)
        return paging.pool.arranged(operand, (paging.page, *self.outer, paging.place, depth)), loss

    def _operand(self, var: Var) -> tuple[Operand, str]:
        steps = self.plan.lookups[var]
        stack = self.values[steps[0].inputs[0] if steps else var]
        operand, loss = dots.find_operand(None, stack)
        for node in steps:
            starts = [lookback.array_of(self.values[each]) for each in node.inputs[1:]]
            (operand,) = primitive_moves.move_operands(node.eqn, [operand], starts)
        return operand, loss

    def _indices(self, paging: Paging) -> Array:
        return lookback.jax_array_of(self.values[paging.table.var]).astype(np.int32)

    def table(self, paging: Paging) -> Array:
        """Several indices become one number of a page, or -1 if that is to be filled."""
        indices, sizes = self._indices(paging), permuted(paging.pool.var.shape, paging.indexed)
        if len(sizes) > 1:
            columns = tuple(jnp.unstack(indices, axis=-1))
            pages = jnp.ravel_multi_index(columns, sizes, mode="clip")
            fits = ((indices >= 0) & (indices < np.array(sizes, np.int32))).all(-1)
            indices = pages if paging.stray == "clamp" else jnp.where(fits, pages, -1)
        return paging.table.arranged(indices.astype(np.int32), (*self.outer, paging.entry))


def fuse(settings: Settings, step: Step) -> list[Array]:
    plan: Plan = step.params["plan"]
    pattern, outer = plan.pattern, _outer_axes(plan)
    inputs = _Arranger(plan, dict(zip(step.node.inputs, step.inputs, strict=True)), outer)
    dtype = step.output.dtype if pattern.sink is None else F32
    mixed, *logsumexp = _attend(settings, inputs, dtype)

    if pattern.sink is not None:
        # The keys' share of the weight.
        sink = inputs.array(pattern.sink, pattern.position).astype(F32)
        mixed = mixed * jax.nn.sigmoid(logsumexp[0][..., None] - sink)
    if pattern.zeroes_empty_rows:
        mixed = jnp.where(logsumexp[0][..., None] == -np.inf, 0, mixed)
    if pattern.result_depth is not pattern.value_depth:
        mixed = lax.dynamic_slice_in_dim(mixed, pattern.result_start, pattern.result_depth.size, -1)
    axes = [*outer, pattern.result_depth]
    order = [axes.index(axis) for axis in flattened(pattern.result)]
    mixed = _transposed(mixed.astype(step.output.dtype), order, step.output.shape)
    return [compat.placed_as(mixed, compat.partitions(step.output.aval))]


def _transposed(x: Array, order: Sequence[int], shape: Shape) -> Array:
    """Axes of size 1 are added first if they can be. XLA then cancels a transpose that follows."""
    if tuple(size for size in shape if size != 1) != permuted(x.shape, order):
        return lax.transpose(x, order).reshape(shape)
    added = len(shape) - x.ndim
    ones, own = iter(range(added)), iter(order)
    x = lax.expand_dims(x, range(added))
    return lax.transpose(x, [next(ones) if size == 1 else added + next(own) for size in shape])


def _attend(settings: Settings, inputs: _Arranger, dtype: np.dtype) -> list[Array]:
    """The result, and the logsumexp if the pattern needs that."""
    pattern, program = inputs.plan.pattern, inputs.plan.program
    query, depths = inputs.query(), (pattern.depth, pattern.value_depth)
    biases = tuple(inputs.bias(*each) for each in program.biases)
    masks = tuple(map(inputs.mask, program.masks))
    gives_logsumexp = pattern.zeroes_empty_rows or pattern.sink is not None
    score_dtype = pattern.dots[0].output.dtype
    bf16_weights = all(var.dtype == BF16 or is_fp8(var.dtype) for var in pattern.dots[1].inputs)
    precision = _precision(pattern.dots)
    fields = program.finish(), dtype, precision, gives_logsumexp, score_dtype, bf16_weights

    if pattern.pagings is None:
        vectors = pattern.key, pattern.value
        (key, key_loss), (value, value_loss) = map(inputs.vectors, vectors, depths)
        op, args = Attention(*fields), AttentionArgs(query, key, value, biases, masks)
        accounting.note_attention(settings, pattern.dots, op, args, (key_loss, value_loss))
        return bind_attention(op, args)

    (key, key_loss), (value, value_loss) = map(inputs.pool, pattern.pagings, depths)
    of_keys, of_values = pattern.pagings
    paged = PagedAttention(*fields, (of_keys.stray, of_values.stray))
    tables = inputs.table(of_keys), inputs.table(of_values)
    pools = PagedArgs(query, key, value, *tables, biases, masks)
    accounting.note_attention(settings, pattern.dots, paged, pools, (key_loss, value_loss))
    return bind_paged_attention(paged, pools)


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
