"""A product's operands as cuBLASLt takes them: two dense matrices with K contiguous."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from jax_fp8._src.core.blocks import Blocks, permuted
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction

_ROW_MULTIPLE = 4


def as_matrices(contraction: Contraction, operands: Sequence[Operand]) -> list[Operand]:
    """[M, K] with a few more rows if need be, and [N, K]. Only what lies otherwise is copied."""
    matrices = []
    for side in (LHS, RHS):
        x = operands[side].taken()
        free, summed = contraction.free(side, x.ndim), contraction.contracting[side]
        shape = math.prod(permuted(x.shape, free)), math.prod(permuted(x.shape, summed))
        matrices.append(x.transpose((*free, *summed)).reshape(shape).stored_as((0, 1)))
    return [_with_whole_rows(matrices[LHS]), matrices[RHS]]


def _with_whole_rows(x: Operand) -> Operand:
    padding = (0, -x.shape[0] % _ROW_MULTIPLE), (0, 0)
    if padding[0] == (0, 0):
        return x
    padded = x.replace(data=jnp.pad(x.data, padding))
    if (scales := x.scales) is None:
        return padded
    by_row = scales.dense_along([0])
    values = jnp.pad(by_row.values, padding, constant_values=1)
    return padded.with_scales(Blocks(values, by_row.block, padded.shape))
