"""The differentiable product. It lowers to its recipe's quantizations and a GEMM."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, partial_eval

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import inverse, other_axes, permuted
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import needs_fp8_operands, obstacle
from jax_fp8._src.core.recipes import Recipe, Spec, Specs
from jax_fp8._src.native.epilogue import Epilogue
from jax_fp8._src.primitives.base import Op, Target
from jax_fp8._src.primitives.batching import batched_operand, is_batched, loop_over
from jax_fp8._src.primitives.contraction import LHS, RHS, AxisPair, Contraction, pair
from jax_fp8._src.primitives.expert_gradient import ExpertGradient, group_block
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.quantize import Form, dequantize, wide_tangent
from jax_fp8._src.primitives.residuals import Prequantize, PrequantizeArgs, as_ordinary
from jax_fp8._src.primitives.row_groups import GroupGemm, GroupGemmArgs
from jax_fp8._src.primitives.straight_through import is_wrapped

DEFERRED_SUMS = "FP8 products take no `reduced` or `unreduced` spec; shard with a plain one"
WIDE: Specs = (None, None)


class DotArgs(NamedTuple):
    lhs: Operand
    rhs: Operand
    group_sizes: Array | None = None
    # Each operand as the other one's gradient will multiply it, if that is made already.
    residuals: tuple[Operand | None, Operand | None] = (None, None)

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs


@dataclass(frozen=True)
class Dot(Op[DotArgs], name="fp8_dot"):
    """It is bilinear: quantizing is straight-through."""

    contraction: Contraction
    dtype: np.dtype
    specs: Specs = WIDE
    # For the product that gives each side's gradient: the cotangent's spec, and the other side's.
    backward: tuple[Specs, Specs] = (WIDE, WIDE)
    # Under a recipe, the side that is the weight. In a backward product, whichever is no cotangent.
    weight: int | None = None
    # Whether it is part of a derivative. Such a product makes no residuals.
    is_derivative: bool = False
    # Whether the specs lapse if an operand is FP8 already, which a rewriter may find out later.
    by_default: bool = False
    # Axes that vmap added. Each example has scales of its own.
    mapped: AxisPair = ((), ())

    def replace(self, **changes: Any) -> "Dot":
        return dataclasses.replace(self, **changes)

    def under(self, recipe: Recipe, weight: int, *, by_default: bool = False) -> "Dot":
        return self.replace(
            specs=pair(1 - weight, *recipe.specs("forward")),
            backward=pair(weight, recipe.specs("weight_gradient"), recipe.specs("input_gradient")),
            weight=weight,
            by_default=by_default,
        )

    def linear_in(self, side: int) -> "Dot":
        """For a tangent on this side, which no product may quantize until it is transposed."""
        of_other = self.backward[1 - side][0], None
        return self.replace(
            specs=pair(side, None, self.specs[1 - side]),
            backward=pair(side, self.backward[side], of_other),
            is_derivative=True,
        )

    def for_operands(self, operands: Sequence[Operand]) -> "Dot":
        """Without the default's specs, if one of these is FP8."""
        if self.by_default and any(each.is_fp8 for each in operands):
            return Dot(self.contraction, self.dtype, mapped=self.mapped)
        return self

    def gemm(self) -> Gemm:
        return Gemm(self.contraction, Epilogue.cast_to(self.dtype))

    def forward_form(self, side: int, operand: Operand) -> Form | None:
        """None if this product does not quantize the operand."""
        separate = (*self.mapped[side], *self.contraction.group_axes(side))
        return _form(self.specs[side], operand, self.contraction.contracting[side], separate)

    def residual_form(self, side: int, operand: Operand) -> Form | None:
        """For the product that gives the other side's gradient, which sums over the free axes."""
        spec, free = self.backward[1 - side][1], self.contraction.free(side, operand.ndim)
        form = _form(spec, operand, free, self.contraction.group_axes(side))
        if spec and form and self.contraction.grouped and side == LHS:
            return dataclasses.replace(form, block=group_block(spec), order=(0, 1))
        return form

    def weight_form(self, args: DotArgs) -> Form | None:
        """None unless this product quantizes its weight."""
        op = self.for_operands(args.operands)
        return None if op.weight is None else op.forward_form(op.weight, args.operands[op.weight])

    def with_weight_quantized(self, args: DotArgs) -> DotArgs:
        """The same product's arguments, with that done in a step of its own."""
        form, side = self.weight_form(args), self.weight
        assert form is not None and side is not None
        (weight,) = Prequantize((form,), True).apply(PrequantizeArgs(args.operands[side]))
        lhs, rhs = pair(side, weight, args.operands[1 - side])
        return args._replace(lhs=lhs, rhs=rhs)

    def _with_scales_moved(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        """In its input's gradient, a row-scaled weight has its scales along K.

        No FP8 tensor core takes those. So they go into the gradient before that is quantized.
        """
        side, axes = self.weight, self.contraction
        if side is None or not self.is_derivative or axes.grouped or axes.batch[LHS]:
            return operands
        weight, gradient = operands[side], operands[1 - side]
        scales, free = weight.scales, axes.free(side, weight.ndim)
        if not (weight.is_fp8 and scales and self.forward_form(1 - side, gradient)):
            return operands
        if scales.varies_along(free) or not scales.varies_along(axes.contracting[side]):
            return operands
        in_order = permuted(axes.contracting[side], np.argsort(axes.contracting[1 - side]).tolist())
        factors = lax.transpose(scales.broadcastable(), (*in_order, *free))
        factors = lax.squeeze(factors, range(len(in_order), weight.ndim)).astype(F32)
        factors = lax.expand_dims(factors, axes.free(1 - side, gradient.ndim))
        scaled = Operand.of(gradient.widened() * factors).replace(dtype=gradient.dtype)
        return pair(side, weight.with_scales(None), scaled)

    def quantized(self, args: DotArgs) -> GemmArgs:
        """The operands as the GEMM takes them."""
        op, group_sizes = self.for_operands(args.operands), args.group_sizes
        is_frozen = op.weight is not None and not is_wrapped(args.operands[op.weight])
        operands = [as_ordinary(x, group_sizes) for x in args.operands]
        lhs, rhs = op._with_scales_moved(operands) if is_frozen else operands
        if form := op.forward_form(LHS, lhs):
            if form.block[:1] != (1,) and group_sizes is not None:
                # Rows past the last group may hold anything, and must not set a shared scale.
                end = jnp.clip(group_sizes, 0, lhs.shape[0]).sum()
                live = jnp.arange(lhs.shape[0])[:, None] < end
                lhs = Operand.of(jnp.where(live, dequantize(lhs), 0))
            lhs = form.quantize(lhs)
        if form := op.forward_form(RHS, rhs):
            rhs = form.quantize(rhs)
        return GemmArgs(lhs, rhs, group_sizes)

    def result_avals(self, args: DotArgs) -> list[Any]:
        shardings = self.contraction.out_sharding, args.lhs.data.sharding, args.rhs.data.sharding
        if any(map(compat.defers_sums, shardings)):
            raise NotImplementedError(DEFERRED_SUMS)
        return [self.contraction.result_aval(args.lhs, args.rhs, args.group_sizes, self.dtype)]

    def lower(self, target: Target, args: DotArgs) -> list[Array]:
        quantized = self.quantized(args)
        if target.device.is_gpu:
            # A residual may lie as the forward product needed it.
            lhs, rhs = (
                x.stored_as(_k_last(x.ndim, axes)) if is_wrapped(given) else x
                for given, x, axes in zip(
                    args.operands, quantized.operands, self.contraction.contracting, strict=True
                )
            )
            quantized = quantized._replace(lhs=lhs, rhs=rhs)
        lhs, rhs = quantized.operands
        blocked = obstacle(self.contraction.precision, lhs.format, rhs.format)
        # XLA's CPU backend multiplies every row by every expert too.
        is_dense = target.device.platform == "cpu" or target.device.multiplies_every_expert
        is_slow_in_xla = self.contraction.grouped and is_dense
        if (
            lhs.is_fp8 or rhs.is_fp8 or (is_slow_in_xla and self.weight is not None)
        ) and not blocked:
            return self.gemm().bind(quantized)
        wide = dequantize(lhs), dequantize(rhs)
        return [self.contraction.plain(*wide, args.group_sizes, self.dtype)]

    def batch(self, mapped: Any, args: DotArgs, axes: Any) -> tuple[Sequence[Array], int]:
        if self.contraction.grouped:
            return loop_over(mapped.size, self.bind, args, axes), 0
        scaled = self.contraction.would_copy_data(args.operands, axes.operands)
        if scaled is not None:
            return jax.vmap(functools.partial(self._scaled_afterwards, scaled), (axes,))(args), 0
        contraction, (lhs, rhs), position = self.contraction.batched(
            mapped, args.operands, axes.operands
        )
        added, residuals = list(self.mapped), list(args.residuals)
        for side, residual in enumerate(args.residuals):
            if is_batched(axes.operands[side]):
                added[side] = (0, *(axis + 1 for axis in added[side]))
                if residual is not None:
                    residuals[side] = batched_operand(residual, axes.residuals[side], mapped.size)
        op = self.replace(contraction=contraction, mapped=tuple(added))
        return op.bind(DotArgs(lhs, rhs, None, pair(LHS, *residuals))), position

    def _scaled_afterwards(self, scaled: int, args: DotArgs) -> list[Array]:
        (lhs, rhs), factor = self.contraction.without_outer_scale(scaled, args.operands)
        (product,) = self.replace(dtype=F32).bind(DotArgs(lhs, rhs))
        return [(product * factor).astype(self.dtype)]

    def jvp(self, args: DotArgs, tangents: DotArgs) -> tuple[Sequence[Array], Sequence[Any]]:
        op = self.for_operands(args.operands).replace(by_default=False)
        wide_tangents = list(map(wide_tangent, args.operands, tangents.operands))
        moves = [each is not None for each in wide_tangents]
        operands, residuals = list(args.operands), list(args.residuals)
        for side in (LHS, RHS):
            # The caller holds a frozen weight anyway, so an FP8 copy would only add to it.
            is_frozen_weight = side == op.weight and not moves[side]
            if moves[1 - side] and residuals[side] is None and not is_frozen_weight:
                operands[side], residuals[side] = op._with_residual(side, args)

        contraction, terms = op.contraction, []
        if needs_fp8_operands(contraction.precision):
            contraction = contraction.replace(precision=(lax.Precision.HIGH,) * 2)
        for side, tangent in enumerate(wide_tangents):
            if tangent is not None:
                lhs, rhs = pair(side, Operand.of(tangent), operands[1 - side])
                saved = pair(side, None, residuals[1 - side])
                linear = op.linear_in(side).replace(contraction=contraction)
                terms += linear.bind(DotArgs(lhs, rhs, args.group_sizes, saved))
        (result,) = op.bind(DotArgs(operands[LHS], operands[RHS], args.group_sizes))
        return [mark_saveable(result, contraction)], [sum(terms[1:], terms[0]) if terms else None]

    def _with_residual(self, side: int, args: DotArgs) -> tuple[Operand, Operand | None]:
        """The operand for this product, and for the other side's gradient."""
        x = args.operands[side]
        forward, residual = self.forward_form(side, x), self.residual_form(side, x)
        if self.is_derivative or residual is None or not residual.shrinks(x):
            return x, None
        if self.contraction.grouped and side == LHS:
            return x, Prequantize((residual,)).apply(PrequantizeArgs(x, args.group_sizes))[0]
        if forward is not None and forward.has_values_of(residual):
            return Prequantize((forward,), side == self.weight).apply(PrequantizeArgs(x))[0], None
        if forward is None or side == self.weight:
            # On its own, XLA can put off quantizing a weight until the backward pass.
            return x, Prequantize((residual,), side == self.weight).apply(PrequantizeArgs(x))[0]
        now, later = Prequantize((forward, residual)).apply(PrequantizeArgs(x))
        return now, later

    def transpose(self, cotangents: Sequence[Any], args: DotArgs) -> DotArgs:
        side = LHS if ad.is_undefined_primal(args.lhs.data) else RHS
        linear, other = args.operands[side], args.residuals[1 - side] or args.operands[1 - side]
        aval = linear.data.aval.to_ct_aval()
        gradient, other_spec = self.backward[side]
        op = self.replace(
            # A gradient sums many small terms of mixed sizes, which short sums would lose.
            contraction=self.contraction.replace(promoted=True),
            dtype=aval.dtype,
            specs=(gradient, other_spec),
            backward=((gradient, other_spec), (gradient, gradient)),
            is_derivative=True,
            by_default=False,
            mapped=((), ()),
            weight=None if self.weight is None else RHS,
        )
        spec = permuted(compat.partitions(aval), inverse(linear.order))
        if args.group_sizes is None:
            result = op._transpose_plain(side, cotangents[0], aval.sharding, spec, other)
        elif side == LHS:
            backward = op.contraction.replace(contracting=((1,), op.contraction.free(RHS, 3)))
            rows = DotArgs(Operand.of(cotangents[0]), other, args.group_sizes)
            (result,) = op.replace(contraction=backward).bind(rows)
        else:
            placed = aval.sharding.update(spec=jax.P(*spec))
            result = op._expert_gradient(cotangents[0], other, args.group_sizes, placed)
        nothing = jax.tree.map(lambda _: None, args, is_leaf=ad.is_undefined_primal)
        own = nothing.operands[side].replace(data=lax.transpose(result, linear.order))
        lhs, rhs = pair(side, own, nothing.operands[1 - side])
        return nothing._replace(lhs=lhs, rhs=rhs)

    def _transpose_plain(
        self, side: int, cotangent: Array, sharding: Any, spec: Sequence[Any], other: Operand
    ) -> Array:
        forward, ndim = self.contraction, len(spec)
        places = forward.result_axes(1 - side, pair(side, ndim, other.ndim))
        other_free = forward.free(1 - side, other.ndim)
        # The operand's contracted axes come back in the order of their partners in `other`.
        partners = sorted(
            zip(forward.contracting[1 - side], forward.contracting[side], strict=True)
        )
        contracted = tuple(own for _, own in partners)
        batch, free = forward.batch[side], forward.free(side, ndim)
        backward = forward.replace(
            contracting=(tuple(places[axis] for axis in other_free), other_free),
            batch=(tuple(range(len(batch))), forward.batch[1 - side]),
        )
        op, operands = self, (Operand.of(cotangent), other)
        # The operand's axis at each axis of the backward product, in either order of its factors.
        axes, swapped = (*batch, *free, *contracted), (*batch, *contracted, *free)
        if swapped == tuple(range(ndim)) and axes != swapped:
            # The other order gives the result as it is wanted, with no transpose.
            backward = backward.exchanged()
            weight = None if op.weight is None else LHS
            op = op.replace(specs=op.specs[::-1], backward=op.backward[::-1], weight=weight)
            operands, axes = operands[::-1], swapped
        placed = sharding.update(spec=jax.P(*permuted(spec, axes)))
        backward = backward.replace(out_sharding=placed if sharding.mesh.explicit_axes else None)
        (result,) = op.replace(contraction=backward).bind(DotArgs(*operands))
        return lax.transpose(result, inverse(axes))

    def _expert_gradient(
        self, cotangent: Array, rows: Operand, group_sizes: Array, sharding: Any
    ) -> Array:
        placed = sharding if sharding.mesh.explicit_axes else None
        gemm = GroupGemm(self.dtype, self.contraction.precision, placed)
        # The rows meet an expert's contracted axis, and the cotangent meets its other one.
        side = LHS if self.contraction.contracting[RHS] == (1,) else RHS
        lhs, rhs = pair(side, rows, Operand.of(cotangent))
        op = ExpertGradient(gemm, pair(side, self.specs[RHS], self.specs[LHS]), self)
        return op.bind(GroupGemmArgs(lhs, rhs, group_sizes))[0]

    def by_experts(
        self, rows: Operand, experts: Array, axis: int, group_sizes: Array, dtype: np.dtype
    ) -> Array:
        """A transpose of `_expert_gradient`. The rows meet this axis of each expert."""
        contraction = self.contraction.replace(contracting=((1,), (axis,)), out_sharding=None)
        gradient = self.specs[LHS]
        op = self.replace(contraction=contraction, dtype=dtype, specs=(gradient, gradient))
        return op.bind(DotArgs(rows, Operand.of(experts), group_sizes))[0]


def _k_last(ndim: int, contracting: Sequence[int]) -> tuple[int, ...]:
    """FP8 tensor cores need K contiguous."""
    return (*other_axes(ndim, contracting), *contracting)


def _form(
    spec: Spec | None, x: Operand, contracting: Sequence[int], separate: Sequence[int]
) -> Form | None:
    if spec is None or x.is_fp8 or is_wrapped(x):
        return None
    block, order = spec.block_for(x.ndim, contracting, separate), _k_last(x.ndim, contracting)
    return Form(np.dtype(spec.dtype), np.dtype(spec.scale_dtype), block, order)


def _keep_only_residuals(trace: Any, *tracers: Any, op: Dot, tree: Any) -> Any:
    """A tangent's product has an operand in two forms, for forward mode and for its transpose.

    Partial evaluation sets the product aside to be transposed, and saves whatever it reads.
    """
    args = tree.unflatten(tracers)
    if op.is_derivative and not all(each.pval.is_known() for each in tracers):
        lhs, rhs = (saved or x for saved, x in zip(args.residuals, args.operands, strict=True))
        args = DotArgs(lhs, rhs, args.group_sizes)
    leaves, tree = jax.tree.flatten(args)
    return trace.default_process_primitive(Dot.primitive, leaves, {"op": op, "tree": tree})


partial_eval.custom_partial_eval_rules[Dot.primitive] = _keep_only_residuals


def mark_saveable(x: Array, contraction: Contraction) -> Array:
    """A dot_general with one, which XLA removes and remat's policies recognise.

    It has a batch axis if the product has, since some policies save only dots that have none.
    """
    one, highest = np.ones((), x.dtype), lax.Precision.HIGHEST
    if not contraction.batch[LHS]:
        return lax.dot_general(x, one, (((), ()), ((), ())), precision=highest)
    numbers = (((), ()), ((0,), (0,)))
    marked = lax.dot_general(x[None], lax.broadcast(one, (1,)), numbers, precision=highest)
    return lax.squeeze(marked, [0])
