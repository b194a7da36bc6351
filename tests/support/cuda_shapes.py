"""Calls at real models' shapes, with no data."""

from jax import ShapeDtypeStruct as Spec

from tests.support.cuda_cases import BF16, E4M3, F32, Operand, gemm_case, grid_shape

ROWS, TILES, BLOCKS = (1, 0), (1, 128), (128, 128)


def side(axes, shape, dtype, block=None, scale_dtype=F32):
    scale = block and Spec(grid_shape(shape, block), scale_dtype)
    return Operand(axes, Spec(shape, dtype), scale, block)


def linear(m, n, lhs, rhs, **others):
    lhs, rhs = side("mk", (m, 4096), *lhs), side("nk", (n, 4096), *rhs)
    return gemm_case(lhs, rhs, **{"results": [BF16], **others})


def experts(m, lhs):
    rhs = side("gnk", (64, 1408, 2048), E4M3, (1, 128, 128))
    return gemm_case(side("mk", (m, 2048), *lhs), rhs, group_sizes=[0] * 64, results=[BF16])
