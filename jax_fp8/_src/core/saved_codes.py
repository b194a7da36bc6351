"""Keeps FP8 codes whole when remat saves them, on releases of JAX that would spoil them.

Remat passes what it saves through `reduce_precision` to the array's own format, which should do
nothing. Older XLA takes every format to have infinities, and so turns e4m3fn's 448 into NaN. Any
policy may save any FP8 value, so the mending is here and not where those values are made.
"""

from typing import Any

import jax
import ml_dtypes
from jax.extend.core.primitives import reduce_precision_p
from jax.interpreters import mlir

from jax_fp8.formats import is_fp8

# The oldest release that has been seen to leave such codes alone.
_MENDED_IN = (0, 12, 2)


def install() -> None:
    if jax.__version_info__ >= _MENDED_IN:
        return
    usual = mlir._lowerings[reduce_precision_p].rule

    def lower(context: Any, operand: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
        dtype = context.avals_in[0].dtype
        if is_fp8(dtype):
            own = ml_dtypes.finfo(dtype)
            if (exponent_bits, mantissa_bits) == (own.nexp, own.nmant):
                return [operand]
        return usual(context, operand, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)

    mlir.register_lowering(reduce_precision_p, lower)
