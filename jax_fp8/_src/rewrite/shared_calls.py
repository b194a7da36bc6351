"""Binds finished products, in one call if they have one lhs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.multi_gemm import Member, MemberArgs, MultiGemm, MultiGemmArgs


class Gate(NamedTuple):
    """A weight whose product with the same lhs is read by another product's epilogue."""

    weight: Operand
    dtype: np.dtype


class Finished(NamedTuple):
    op: Gemm
    args: GemmArgs
    gate: Gate | None


def form_of(operand: Operand) -> Any:
    """All of an operand but its values."""
    leaves, tree = jax.tree.flatten(operand)
    return tree, [(leaf.shape, leaf.dtype) for leaf in leaves]


def bind(products: Sequence[Finished]) -> list[Array]:
    """Each one's results in turn."""
    first = products[0]
    if len(products) == 1 and first.gate is None:
        return first.op.bind(first.args)
    members = tuple(Member(op, gate and gate.dtype) for op, _, gate in products)
    own = tuple(MemberArgs(x.rhs, x.sides, gate and gate.weight) for _, x, gate in products)
    return MultiGemm(members).bind(MultiGemmArgs(first.args.lhs, own))
