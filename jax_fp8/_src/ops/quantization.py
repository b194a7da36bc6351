"""Making and rearranging Fp8Arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jax_fp8._src.array.fp8_array import (
    Fp8Array,
    from_held,
    from_operand,
    held_by,
    source_of,
    to_operand,
)
from jax_fp8._src.core import compat, formats
from jax_fp8._src.core.blocks import Blocks, broadcast_block, other_axes
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.scale_checks import block_of_rank, offset_of_rank, scale_of_rank
from jax_fp8._src.core.stand_ins import original
from jax_fp8._src.primitives.quantize import Quantize, quantize_around


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    block: Sequence[int | None] | None = None,
    scale: ArrayLike | None = None,
    scale_dtype: DTypeLike = jnp.float32,
    offset: ArrayLike | None = None,
) -> Fp8Array:
    """Quantizes a bf16, f16 or f32 array.

    `block=None` is one scale, `(1, None)` one a row, `(128, 128)` one a tile. Unless it is given,
    each scale maps its block's largest magnitude to the format's. Finite values saturate; NaN and
    infinities become NaN, and with a computed scale so does their whole block.

    With an `offset`, what is rounded is `x - offset`, and the result keeps the offset wide.
    """
    wide = x.dequantize() if isinstance(x, Fp8Array) else jnp.asarray(x)
    formats.checked(wide.dtype, formats.WIDE, "the dtype of the array to quantize")
    op = Quantize(
        formats.checked(dtype, formats.FP8, "dtype"),
        formats.checked(scale_dtype, formats.SCALES, "scale_dtype"),
        tuple(range(wide.ndim)),
        as_bytes=True,
    )
    sizes = None if block is None else block_of_rank(block, wide.ndim)
    given = None if scale is None else scale_of_rank(scale, wide.shape, sizes)
    if sizes is None:
        sizes = (None,) * wide.ndim if given is None else broadcast_block(given.shape)
    around = None if offset is None else lax.stop_gradient(offset_of_rank(offset, wide.shape))
    result = quantize_around(op, Operand.of(wide).replace(scale=given, block=sizes), around)
    return from_operand(result, has_block=block is not None, source=wide)


def _checked(q: Any, caller: str) -> Fp8Array:
    q = original(q)
    if not isinstance(q, Fp8Array):
        raise TypeError(f"{caller} takes an Fp8Array; got {type(q).__name__}")
    return q


def prepack(q: Fp8Array, contracting_axes: int | Sequence[int]) -> Fp8Array:
    """The same array, in the device layout that products over `contracting_axes` read fastest.

    No shape or value changes. On a GPU those axes go last in memory. A CPU reads any order, and
    under `jit` the compiler chooses, so there it does nothing.
    """
    q = _checked(q, "prepack")
    last = sorted(normalize_axis_tuple(contracting_axes, q.ndim, "contracting_axes"))  # type: ignore[arg-type]
    held = held_by(q).laid_out((*other_axes(q.ndim, last), *last))
    return q if held is held_by(q) else from_held(held, source_of(q))


_TWINS = {formats.E4M3FN: formats.E4M3FNUZ, formats.E5M2: formats.E5M2FNUZ}


def _recode(data: Array, table: np.ndarray) -> Array:
    """Looks each byte up."""
    aval = jax.typeof(data)
    sharding = aval.sharding if compat.is_sharded(aval) else None
    return jnp.asarray(table.view(np.uint8)).at[data].get(mode="clip", out_sharding=sharding)


def _doubled(scale: Array) -> tuple[Array, Array]:
    """Twice the scale, and where that is too large for its dtype."""
    bits = lax.bitcast_convert_type(scale, f"uint{8 * scale.dtype.itemsize}")
    if scale.dtype == formats.E8M0:
        return lax.bitcast_convert_type(jnp.minimum(bits, 254) + 1, scale.dtype), bits == 254
    return scale * 2, jnp.isfinite(scale) & (jnp.abs(scale) > formats.largest(scale.dtype) / 2)


@functools.partial(jax.jit, static_argnums=1)
def _convert(operand: Operand, dtype: np.dtype) -> Operand:
    data, scale = operand.as_bytes().data, operand.scale
    assert scale is not None
    values = np.arange(256, dtype=np.uint8).view(operand.format).astype(np.float32)
    operand = operand.replace(byte_format=dtype)
    values = np.where(np.isfinite(values), values, np.nan)
    if dtype in _TWINS:
        return operand.replace(data=_recode(data, values.astype(dtype)))
    # The same byte is worth half as much in FNUZ.
    halved = _recode(data, (values / 2).astype(dtype))
    if scale.dtype == formats.F16:
        return operand.replace(data=halved, scale=scale.astype(formats.F32) * 2)
    # Above 2^127 a scale cannot double. Any code past FNUZ's range overflowed f32 there already.
    doubled, stuck = _doubled(scale)
    blocks = Blocks(stuck, operand.block, data.shape)
    everywhere = jnp.broadcast_to(blocks.broadcastable(), data.shape)
    everywhere = compat.placed_as(everywhere, compat.partitions(jax.typeof(data)))
    data = jnp.where(everywhere, _recode(data, values.astype(dtype)), halved)
    return operand.replace(data=data, scale=jnp.where(stuck, scale, doubled))


def convert(q: Fp8Array, dtype: DTypeLike) -> Fp8Array:
    """Converts between an OCP format and its FNUZ twin.

    To FNUZ is exact: the bytes stay and the scale doubles (an f16 scale becomes f32, where it
    cannot overflow). To OCP keeps the scale and rounds only
    the smallest magnitudes. Finite values stay finite, and the others become NaN.
    """
    q, wanted = _checked(q, "convert"), formats.checked(dtype, formats.FP8, "dtype")
    operand = to_operand(q)
    held = operand.format
    if held == wanted:
        return q
    if _TWINS.get(held, formats.F32) != wanted and _TWINS.get(wanted, formats.F32) != held:
        raise ValueError(
            f"convert goes between an OCP format and its FNUZ twin, not from {held} to {wanted}; "
            "use quantize(q.dequantize(), dtype) to change the number of exponent bits"
        )
    return from_operand(
        _convert(operand, wanted), has_block=q.block is not None, source=source_of(q)
    )
