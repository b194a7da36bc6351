"""The weight gradient of a grouped product: a product along the rows of each group."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.recipes import Spec, Specs
from jax_fp8._src.primitives.base import Op, Target
from jax_fp8._src.primitives.batching import loop_over
from jax_fp8._src.primitives.contraction import LHS, RHS, pair
from jax_fp8._src.primitives.quantize import dequantize, wide_tangent
from jax_fp8._src.primitives.row_groups import GroupGemm, GroupGemmArgs, GroupQuantize
from jax_fp8._src.primitives.straight_through import is_by_group, unwrapped


def group_block(spec: Spec) -> tuple[int | None, int | None]:
    """For a matrix whose rows are contracted."""
    kept, contracted = spec.block or (None, None)
    return contracted, kept


@dataclass(frozen=True)
class ExpertGradient(Op[GroupGemmArgs], name="fp8_expert_gradient"):
    """As `GroupGemm`, for any operands. It is bilinear: quantizing is straight-through."""

    gemm: GroupGemm
    specs: Specs
    # The grouped `Dot` whose gradient it is. Its own transposes are such dots.
    forward: Any

    def result_avals(self, args: GroupGemmArgs) -> list[Any]:
        return self.gemm.result_avals(args)

    def quantized(self, args: GroupGemmArgs) -> GroupGemmArgs:
        def quantize(x: Operand, spec: Spec | None) -> Operand:
            if is_by_group(x):
                return unwrapped(x)
            if x.scale is not None:
                x = Operand.of(dequantize(unwrapped(x)))
            if spec is None or x.is_fp8:
                return Operand.of(x.codes())
            op = GroupQuantize(np.dtype(spec.dtype), np.dtype(spec.scale_dtype), group_block(spec))
            return op.apply(x, args.group_sizes)

        lhs, rhs = map(quantize, args.operands, self.specs)
        return GroupGemmArgs(lhs, rhs, args.group_sizes)

    def lower(self, target: Target, args: GroupGemmArgs) -> list[Array]:
        return self.gemm.bind(self.quantized(args))

    def batch(self, mapped: Any, args: GroupGemmArgs, axes: Any) -> tuple[Sequence[Array], int]:
        return loop_over(mapped.size, self.bind, args, axes), 0

    def jvp(
        self, args: GroupGemmArgs, tangents: GroupGemmArgs
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        terms = []
        for side in (LHS, RHS):
            tangent = wide_tangent(args.operands[side], tangents.operands[side])
            if tangent is not None:
                linear = dataclasses.replace(self, specs=pair(side, None, self.specs[1 - side]))
                lhs, rhs = pair(side, Operand.of(tangent), args.operands[1 - side])
                terms += linear.bind(GroupGemmArgs(lhs, rhs, args.group_sizes))
        return self.bind(args), [sum(terms[1:], terms[0]) if terms else None]

    def transpose(self, cotangents: Sequence[Any], args: GroupGemmArgs) -> GroupGemmArgs:
        side = LHS if ad.is_undefined_primal(args.lhs.data) else RHS
        linear, other = args.operands[side], args.operands[1 - side]
        # The result's axis 1 has the lhs's columns, and its axis 2 the rhs's.
        contracted = 2 if side == LHS else 1
        dtype = linear.data.aval.to_ct_aval().dtype
        rows = self.forward.by_experts(other, cotangents[0], contracted, args.group_sizes, dtype)
        nothing = jax.tree.map(lambda _: None, args, is_leaf=ad.is_undefined_primal)
        own = nothing.operands[side].replace(data=rows.transpose(linear.order))
        return GroupGemmArgs._make([*pair(side, own, nothing.operands[1 - side]), None])
