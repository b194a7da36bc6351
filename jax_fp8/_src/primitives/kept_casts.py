"""Keeps a program's narrowing cast when a lowering widens the result again.

XLA's GPU compiler joins two casts into one, which would drop the rounding and the overflow.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.formats import BF16, F32, is_fp8
from jax_fp8._src.core.operand import Operand


def for_dot(operand: Operand) -> Operand:
    """The codes lie in memory, and XLA can still widen them inside a dot's kernel."""
    if not operand.is_fp8:
        return operand
    return operand.replace(data=lax.optimization_barrier(operand.data))


def for_loop(operand: Operand) -> Operand:
    """The codes need never reach memory, if elementwise steps or a reduction read them."""
    return operand.replace(data=opaque(operand.taken().data), index=None)


def as_f32(x: Array) -> Array:
    """If XLA dropped the cast that made a bf16, it would keep the f32 before it in memory."""
    if x.dtype != BF16:
        return x.astype(F32)
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, F32)


def opaque(array: Array) -> Array:
    """The same array. FP8 goes through a step that XLA cannot see to be idle."""
    if not is_fp8(array.dtype):
        return array
    return lax.bitcast_convert_type(opaque_bits(array), array.dtype)


def opaque_bits(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.uint8) | lax.optimization_barrier(np.uint8(0))
