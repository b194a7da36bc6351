"""A few vectors times a matrix, as a sum in f32 and not as a dot.

XLA may widen a dot's FP8 operand in memory, or copy it to another layout. A sum reads it where it
lies.
"""

import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core.blocks import inserted, inverse
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives import kept_casts
from jax_fp8._src.primitives.device import Device


def vector_products(device: Device, vectors: Array, matrix: Operand) -> Array:
    """[..., vectors, K] by [..., columns, K] gives [..., vectors, columns]."""
    outer_scale = None
    if (scales := matrix.scales) is not None and not scales.varies_along([matrix.ndim - 1]):
        outer_scale, matrix = scales.broadcastable().astype(F32), matrix.with_scales(None)

    # The terms' axes are [..., vectors, columns, K]. They are put in the matrix's stored order,
    # with the vectors next to last, so that threads which read the same bytes run together.
    vector_axis, k_axis = matrix.ndim - 2, matrix.ndim
    stored = [axis + (axis >= vector_axis) for axis in matrix.order]
    order = inserted(stored, len(stored) - 1, vector_axis)
    values = kept_casts.for_loop(matrix).widened()[..., None, :, :].transpose(order)
    terms = values * vectors.astype(F32)[..., None, :].transpose(order)
    if vectors.shape[-2] > 1:
        # XLA would rather transpose the matrix, in f32.
        terms = device.row_major(terms)
    sums = terms.sum(order.index(k_axis))
    product = sums.transpose(inverse([axis for axis in order if axis != k_axis]))
    return product if outer_scale is None else product * jnp.swapaxes(outer_scale, -1, -2)
