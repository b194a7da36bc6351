"""Derivatives of an array that was quantized from a traced one, since its bytes have none."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_fp8._src.core.formats import F32


@jax.custom_jvp
def straight_through(value: Array, source: Array) -> Array:
    """`value`, with the derivative of `source`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


@jax.custom_jvp
def tied(scale: Array, source: Array) -> Array:
    """`scale`, with a tangent of zero that depends on the source's.

    Across a `jit` or a loop only the leaves travel. This tangent lets `freeze` see there that a
    gradient is wanted, which would otherwise be zero in silence.
    """
    return scale


def _tied_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (scale, source), (own, of_source) = primals, tangents
    if isinstance(of_source, SymbolicZero) or not isinstance(own, SymbolicZero):
        return tied(scale, source), own
    zero = jnp.where(False, of_source.astype(F32).sum(), 0)
    of_zero, of_scale = (jax.typeof(x).manual_axis_type.varying for x in (zero, scale))
    zero = lax.psum(zero, tuple(of_zero - of_scale))
    return tied(scale, source), (jnp.zeros_like(scale, F32) + zero).astype(scale.dtype)


tied.defjvp(_tied_jvp, symbolic_zeros=True)
