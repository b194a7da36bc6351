"""The differentiable product. It lowers to its recipe's quantizations and a GEMM."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
from jax_fp8.primitives.batching import is_batched
from jax_fp8.primitives.contraction import LHS, RHS, AxisPair, Contraction
from jax_fp8.primitives.gemm import Gemm, loop_over
from jax_fp8.primitives.quantize import Quantize, dequantize, wide_tangent
from jax_fp8.recipes import Spec

Specs = tuple[Spec | None, Spec | None]
DEFERRED_SUMS = "FP8 products take no `reduced` or `unreduced` spec; shard with a plain one"


def _pair(side: int, own: Any, other: Any) -> Any:
    return (own, other) if side == LHS else (other, own)


@dataclass(frozen=True)
class Dot(Op, name="fp8_dot"):
    """Binds (lhs, rhs, group_sizes or None). It is bilinear: quantizing is straight-through."""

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

    def settled(self, operands: Sequence[Operand]) -> "Dot":
        if self.by_default and any(each.is_fp8 for each in operands):
            return self.replace(specs=(None, None), gradient=None, by_default=False)
        return self

    def quantized(self, operands: Sequence[Operand], group_sizes: Array | None) -> list[Operand]:
        specs, (lhs, rhs) = self.settled(operands).specs, operands
        spec = specs[LHS]
        spans_rows = spec and not lhs.is_fp8 and (spec.block is None or spec.block[0] != 1)
        if spans_rows and group_sizes is not None:
            # Rows past the last group may hold anything, and must not set a shared scale.
            end = jnp.clip(group_sizes, 0, lhs.shape[0]).sum()
            live = jnp.arange(lhs.shape[0])[:, None] < end
            operands = Operand.of(jnp.where(live, lhs.codes(), 0)), rhs
        return [
            operand if spec is None or operand.is_fp8 else self._quantize(side, operand, spec)
            for side, (operand, spec) in enumerate(zip(operands, specs, strict=True))
        ]

    def _quantize(self, side: int, operand: Operand, spec: Spec) -> Operand:
        contracting = self.contraction.contracting[side]
        separate = (*self.mapped[side], *self.contraction.group_axes(side))
        block = spec.block_for(operand.ndim, contracting, separate)
        # FP8 tensor cores need K contiguous.
        order = (*other_axes(operand.ndim, contracting), *contracting)
        op = Quantize(np.dtype(spec.dtype), np.dtype(spec.scale_dtype), order)
        return op.apply(operand.replace(block=permuted(block, operand.order)))

    def result_avals(self, *args: Any) -> list[Any]:
        shardings = (self.contraction.out_sharding, *(x.data.sharding for x in args[:2]))
        if any(map(compat.defers_sums, shardings)):
            raise NotImplementedError(DEFERRED_SUMS)
        return [self.contraction.result_aval(args[LHS], args[RHS], args[2], self.dtype)]

    def lower(self, target: Target, *args: Any) -> list[Array]:
        lhs, rhs = self.quantized(args[:2], args[2])
        if (lhs.is_fp8 or rhs.is_fp8) and not obstacle(
            self.contraction.precision, lhs.data.dtype, rhs.data.dtype
        ):
            return Gemm(self.contraction, Epilogue.cast_to(self.dtype)).bind(lhs, rhs, args[2], ())
        return [self.contraction.plain(dequantize(lhs), dequantize(rhs), args[2], self.dtype)]

    def batch(self, mapped: Any, args: Any, axes: Any) -> tuple[Sequence[Array], int]:
        if self.contraction.grouped:
            return loop_over(mapped.size, self.bind, args, axes), 0
        scaled = self.contraction.would_copy_data(args[:2], axes[:2])
        if scaled is not None:

            def scale_afterwards(*args: Any) -> list[Array]:
                operands = list(args[:2])
                factor = self.contraction.outer_scale(scaled, operands)
                operands[scaled] = operands[scaled].with_scales(None)
                return [
                    (self.replace(dtype=F32).bind(*operands, None)[0] * factor).astype(self.dtype)
                ]

            return jax.vmap(scale_afterwards, axes)(*args), 0
        contraction, operands, position = self.contraction.batched(mapped, args[:2], axes[:2])
        added = tuple(
            (0, *(axis + 1 for axis in own)) if is_batched(axes[side]) else own
            for side, own in enumerate(self.mapped)
        )
        return self.replace(contraction=contraction, mapped=added).bind(*operands, None), position

    def jvp(self, args: Any, tangents: Any) -> tuple[Sequence[Array], Sequence[Any]]:
        op, terms = self.settled(args[:2]), []
        contraction = op.contraction
        if needs_fp8_operands(contraction.precision):
            contraction = contraction.replace(precision=(lax.Precision.HIGH,) * 2)
        for side in (LHS, RHS):
            if (tangent := wide_tangent(args[side], tangents[side])) is not None:
                linear = op.replace(
                    contraction=contraction, specs=_pair(side, None, op.specs[1 - side])
                )
                terms += linear.bind(*_pair(side, Operand.of(tangent), args[1 - side]), args[2])
        return [mark_saveable(op.bind(*args)[0])], [sum(terms[1:], terms[0]) if terms else None]

    def transpose(self, cotangents: Sequence[Any], args: Any) -> Any:
        side = LHS if ad.is_undefined_primal(args[LHS].data) else RHS
        linear, other = args[side], args[1 - side]
        aval = linear.data.aval.to_ct_aval()
        op = self.replace(
            # A gradient sums many small terms of mixed sizes, which short sums would lose.
            contraction=self.contraction.replace(promoted=True),
            dtype=aval.dtype,
            specs=(self.gradient, self.specs[1 - side]),
            mapped=((), ()),
        )
        if self.contraction.grouped:
            result = op._transpose_grouped(side, cotangents[0], aval, other, args[2])
        else:
            spec = permuted(compat.partitions(aval), inverse(linear.order))
            result = op._transpose_plain(side, cotangents[0], aval.sharding, spec, other)
        nothing = jax.tree.map(lambda _: None, args, is_leaf=ad.is_undefined_primal)
        own = nothing[side].replace(data=lax.transpose(result, linear.order))
        return (*_pair(side, own, nothing[1 - side]), None)

    def _transpose_plain(
        self, side: int, cotangent: Array, sharding: Any, spec: Sequence[Any], other: Operand
    ) -> Array:
        forward, ndim = self.contraction, len(spec)
        places = forward.result_axes(1 - side, _pair(side, ndim, other.ndim))
        other_free = forward.free(1 - side, other.ndim)
        pairs = sorted(zip(forward.contracting[1 - side], forward.contracting[side], strict=True))
        # The operand's axis at each axis of the backward product.
        axes = (*forward.batch[side], *forward.free(side, ndim), *(own for _, own in pairs))
        backward = forward.replace(
            contracting=(permuted(places, other_free), other_free),  # type: ignore[arg-type]
            batch=(tuple(range(len(forward.batch[side]))), forward.batch[1 - side]),
        )
        operands, specs = (Operand.of(cotangent), other), self.specs
        batch = len(forward.batch[side])
        swapped = (*axes[:batch], *axes[ndim - len(pairs) :], *axes[batch : ndim - len(pairs)])
        if swapped == tuple(range(ndim)) != axes:
            # The other order gives the result as it is wanted, with no transpose.
            backward = backward.exchanged()
            operands, specs, axes = operands[::-1], specs[::-1], swapped
        placed = sharding.update(spec=jax.P(*permuted(spec, axes)))
        backward = backward.replace(out_sharding=placed if sharding.mesh.explicit_axes else None)
        (result,) = self.replace(contraction=backward, specs=specs).bind(*operands, None)
        return lax.transpose(result, inverse(axes))

    def _transpose_grouped(
        self, side: int, cotangent: Array, aval: Any, other: Operand, group_sizes: Array
    ) -> Array:
        forward = self.contraction
        if side == LHS:
            backward = forward.replace(contracting=((1,), forward.free(RHS, 3)))
            return self.replace(contraction=backward).bind(
                Operand.of(cotangent), other, group_sizes
            )[0]
        # Here the groups cut the contracted axis, a form that has no kernel.
        in_bf16 = other.scale is None and other.data.dtype == cotangent.dtype == aval.dtype == BF16
        dtype = BF16 if in_bf16 else F32
        lhs = dequantize(other.replace(dtype=dtype))
        pull_back = jax.linear_transpose(
            lambda rhs: forward.plain(lhs, rhs, group_sizes, dtype),
            compat.struct_of(aval.update(dtype=dtype)),
        )
        return pull_back(cotangent.astype(dtype))[0].astype(aval.dtype)


def mark_saveable(x: Array) -> Array:
    """A dot_general with the scalar one, which XLA removes and `dots_saveable` recognises."""
    one = np.ones((), x.dtype)
    return lax.dot_general(x, one, (((), ()), ((), ())), precision=lax.Precision.HIGHEST)
