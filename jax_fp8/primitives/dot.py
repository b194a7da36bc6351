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
from jax.interpreters import ad

from jax_fp8 import compat
from jax_fp8.blocks import inverse, other_axes, permuted
from jax_fp8.epilogue import Epilogue
from jax_fp8.formats import BF16, F32
from jax_fp8.operand import Operand
from jax_fp8.precision import needs_fp8_operands, obstacle
from jax_fp8.primitives.base import Op, Target
from jax_fp8.primitives.batching import is_batched, loop_over
from jax_fp8.primitives.contraction import LHS, RHS, AxisPair, Contraction
from jax_fp8.primitives.gemm import Gemm, GemmArgs
from jax_fp8.primitives.quantize import Quantize, dequantize, wide_tangent
from jax_fp8.recipes import Spec

Specs = tuple[Spec | None, Spec | None]
DEFERRED_SUMS = "FP8 products take no `reduced` or `unreduced` spec; shard with a plain one"


def _pair(side: int, own: Any, other: Any) -> Any:
    return (own, other) if side == LHS else (other, own)


class DotArgs(NamedTuple):
    lhs: Operand
    rhs: Operand
    group_sizes: Array | None = None

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs


@dataclass(frozen=True)
class Dot(Op[DotArgs], name="fp8_dot"):
    """It is bilinear: quantizing is straight-through."""

    contraction: Contraction
    dtype: np.dtype
    specs: Specs = (None, None)
    gradient: Spec | None = None
    # Whether the specs lapse if an operand is FP8 already, which a rewriter may find out later.
    by_default: bool = False
    # Axes that vmap added. Each example has scales of its own.
    mapped: AxisPair = ((), ())

    def replace(self, **changes: Any) -> "Dot":
        return dataclasses.replace(self, **changes)

    def for_operands(self, operands: Sequence[Operand]) -> "Dot":
        """Without the default's specs, if one of these is FP8."""
        if self.by_default and any(each.is_fp8 for each in operands):
            return self.replace(specs=(None, None), gradient=None, by_default=False)
        return self

    def gemm(self) -> Gemm:
        return Gemm(self.contraction, Epilogue.cast_to(self.dtype))

    def quantized(self, args: DotArgs) -> GemmArgs:
        """The operands as the GEMM takes them."""
        lhs, rhs, group_sizes = args
        lhs_spec, rhs_spec = self.for_operands(args.operands).specs
        if lhs_spec is not None and not lhs.is_fp8:
            spans_rows = lhs_spec.block is None or lhs_spec.block[0] != 1
            if spans_rows and group_sizes is not None:
                # Rows past the last group may hold anything, and must not set a shared scale.
                end = jnp.clip(group_sizes, 0, lhs.shape[0]).sum()
                live = jnp.arange(lhs.shape[0])[:, None] < end
                lhs = Operand.of(jnp.where(live, dequantize(lhs), 0))
            lhs = self._quantize(LHS, lhs, lhs_spec)
        if rhs_spec is not None and not rhs.is_fp8:
            rhs = self._quantize(RHS, rhs, rhs_spec)
        return GemmArgs(lhs, rhs, group_sizes)

    def _quantize(self, side: int, operand: Operand, spec: Spec) -> Operand:
        if operand.scale is not None:
            # To Quantize, a wide operand's own scale would be the one to divide by.
            operand = Operand.of(operand.widened()).replace(dtype=operand.dtype)
        contracting = self.contraction.contracting[side]
        separate = (*self.mapped[side], *self.contraction.group_axes(side))
        block = spec.block_for(operand.ndim, contracting, separate)
        # FP8 tensor cores need K contiguous.
        order = (*other_axes(operand.ndim, contracting), *contracting)
        op = Quantize(np.dtype(spec.dtype), np.dtype(spec.scale_dtype), order)
        return op.apply(operand.replace(block=permuted(block, operand.order)))

    def result_avals(self, args: DotArgs) -> list[Any]:
        shardings = self.contraction.out_sharding, args.lhs.data.sharding, args.rhs.data.sharding
        if any(map(compat.defers_sums, shardings)):
            raise NotImplementedError(DEFERRED_SUMS)
        return [self.contraction.result_aval(args.lhs, args.rhs, args.group_sizes, self.dtype)]

    def lower(self, target: Target, args: DotArgs) -> list[Array]:
        quantized = self.quantized(args)
        lhs, rhs = quantized.operands
        blocked = obstacle(self.contraction.precision, lhs.data.dtype, rhs.data.dtype)
        if (lhs.is_fp8 or rhs.is_fp8) and not blocked:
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
        added = tuple(
            (0, *(axis + 1 for axis in own)) if is_batched(operand_axes) else own
            for own, operand_axes in zip(self.mapped, axes.operands, strict=True)
        )
        return self.replace(contraction=contraction, mapped=added).bind(DotArgs(lhs, rhs)), position

    def _scaled_afterwards(self, scaled: int, args: DotArgs) -> list[Array]:
        (lhs, rhs), factor = self.contraction.without_outer_scale(scaled, args.operands)
        (product,) = self.replace(dtype=F32).bind(DotArgs(lhs, rhs))
        return [(product * factor).astype(self.dtype)]

    def jvp(self, args: DotArgs, tangents: DotArgs) -> tuple[Sequence[Array], Sequence[Any]]:
        op, terms = self.for_operands(args.operands), []
        contraction = op.contraction
        if needs_fp8_operands(contraction.precision):
            contraction = contraction.replace(precision=(lax.Precision.HIGH,) * 2)
        for side in (LHS, RHS):
            tangent = wide_tangent(args.operands[side], tangents.operands[side])
            if tangent is None:
                continue
            linear = op.replace(
                contraction=contraction, specs=_pair(side, None, op.specs[1 - side])
            )
            lhs, rhs = _pair(side, Operand.of(tangent), args.operands[1 - side])
            terms += linear.bind(DotArgs(lhs, rhs, args.group_sizes))
        (result,) = op.bind(args)
        return [mark_saveable(result, contraction)], [sum(terms[1:], terms[0]) if terms else None]

    def transpose(self, cotangents: Sequence[Any], args: DotArgs) -> DotArgs:
        side = LHS if ad.is_undefined_primal(args.lhs.data) else RHS
        linear, other = args.operands[side], args.operands[1 - side]
        aval = linear.data.aval.to_ct_aval()
        op = self.replace(
            # A gradient sums many small terms of mixed sizes, which short sums would lose.
            contraction=self.contraction.replace(promoted=True),
            dtype=aval.dtype,
            specs=(self.gradient, self.specs[1 - side]),
            mapped=((), ()),
        )
        if args.group_sizes is not None:
            result = op._transpose_grouped(side, cotangents[0], aval, other, args.group_sizes)
        else:
            spec = permuted(compat.partitions(aval), inverse(linear.order))
            result = op._transpose_plain(side, cotangents[0], aval.sharding, spec, other)
        nothing = jax.tree.map(lambda _: None, args, is_leaf=ad.is_undefined_primal)
        own = nothing.operands[side].replace(data=lax.transpose(result, linear.order))
        return DotArgs(*_pair(side, own, nothing.operands[1 - side]))

    def _transpose_plain(
        self, side: int, cotangent: Array, sharding: Any, spec: Sequence[Any], other: Operand
    ) -> Array:
        forward, ndim = self.contraction, len(spec)
        places = forward.result_axes(1 - side, _pair(side, ndim, other.ndim))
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
        operands, specs = (Operand.of(cotangent), other), self.specs
        # The operand's axis at each axis of the backward product, in either order of its factors.
        axes, swapped = (*batch, *free, *contracted), (*batch, *contracted, *free)
        if swapped == tuple(range(ndim)) and axes != swapped:
            # The other order gives the result as it is wanted, with no transpose.
            backward = backward.exchanged()
            operands, specs, axes = operands[::-1], specs[::-1], swapped
        placed = sharding.update(spec=jax.P(*permuted(spec, axes)))
        backward = backward.replace(out_sharding=placed if sharding.mesh.explicit_axes else None)
        (result,) = self.replace(contraction=backward, specs=specs).bind(DotArgs(*operands))
        return lax.transpose(result, inverse(axes))

    def _transpose_grouped(
        self, side: int, cotangent: Array, aval: Any, other: Operand, group_sizes: Array
    ) -> Array:
        forward = self.contraction
        if side == LHS:
            backward = forward.replace(contracting=((1,), forward.free(RHS, 3)))
            args = DotArgs(Operand.of(cotangent), other, group_sizes)
            return self.replace(contraction=backward).bind(args)[0]
        # Here the groups cut the contracted axis, a form that has no kernel.
        in_bf16 = other.scale is None and other.data.dtype == cotangent.dtype == aval.dtype == BF16
        dtype = BF16 if in_bf16 else F32
        lhs = dequantize(other.replace(dtype=dtype))
        pull_back = jax.linear_transpose(
            lambda rhs: forward.plain(lhs, rhs, group_sizes, dtype),
            compat.struct_of(aval.update(dtype=dtype)),
        )
        return pull_back(cotangent.astype(dtype))[0].astype(aval.dtype)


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
