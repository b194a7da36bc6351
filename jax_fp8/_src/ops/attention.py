"""The drop-in for `jax.nn.dot_product_attention`."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.array.derivatives import straight_through
from jax_fp8._src.array.fp8_array import Fp8Array, source_of, to_operand
from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import BF16, F32, is_fp8, is_wide, largest
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.stand_ins import original
from jax_fp8._src.native.scores import ScoreBuilder, ScoreStep
from jax_fp8._src.primitives.attention import Attention, AttentionArgs
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.offsets import bind_attention

# What JAX puts in place of a masked score.
_MASKED = float(np.float32(-0.7 * largest(F32)))


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, on keys and values that are Fp8Arrays, FP8 or wide.

    Nothing is quantized that was not, and the softmax and the sums are in f32. A bare FP8 array
    stands for the query's dtype. Keys and values that a mask hides are not read.
    """
    arrays = [original(x) for x in (query, key, value)]
    arrays = [x if isinstance(x, Fp8Array) else jnp.asarray(x) for x in arrays]
    freeze([x for x in arrays if is_fp8(x.dtype)])
    dtype = next((x.dtype for x in arrays if not is_fp8(x.dtype)), F32)
    sides = {
        "bias": bias,
        "mask": mask,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    sides = {name: None if x is None else jnp.asarray(x) for name, x in sides.items()}
    by_jax = functools.partial(
        jax.nn.dot_product_attention,
        **sides,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
    )

    def widened(x: Any) -> Array:
        if isinstance(x, Fp8Array):
            return x.dequantize()
        return x.astype(dtype) if is_fp8(x.dtype) else x

    # This gives JAX's own errors, and the results' shapes and shardings.
    expected = jax.eval_shape(lambda: by_jax(*map(widened, arrays)))
    if implementation == "cudnn" or not is_wide(dtype) or getattr(scale, "ndim", 0) > 0:
        return by_jax(*map(widened, arrays))

    operands = [to_operand(x) if isinstance(x, Fp8Array) else Operand.of(x) for x in arrays[1:]]
    window = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
    factor = 1 / math.sqrt(arrays[0].shape[-1] or 1) if scale is None else scale
    results = _attend(
        widened(arrays[0]),
        *(x.replace(dtype=dtype) for x in operands),
        **sides,
        window=window,
        traced_scale=factor if isinstance(factor, jax.Array) else None,
        scale=1.0 if isinstance(factor, jax.Array) else float(factor),
        is_causal=bool(is_causal),
        gives_logsumexp=bool(return_residual),
    )
    results = jax.tree.map(_shaped_as, results, expected)
    if any(isinstance(x, Fp8Array) and source_of(x) is not None for x in arrays[1:]):
        return jax.tree.map(straight_through, results, by_jax(*map(widened, arrays)))
    return results


def _shaped_as(x: Array, expected: Any) -> Array:
    spec = compat.partitions(jax.typeof(expected))
    return compat.placed_as(x.reshape(expected.shape).astype(expected.dtype), spec)


def _with_batch(x: Any) -> Any:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _by_group(side: Array, kv_heads: int) -> Array:
    """From (batch, head, row, position) to (batch, KV head, head of its group, row, position)."""
    batch, heads, *rest = _with_batch(side).shape
    groups = (1, 1) if heads == 1 else (kv_heads, heads // kv_heads)
    return side.reshape(batch, *groups, *rest)


def _shared_by_rows(x: Operand) -> Operand:
    """From (batch, position, KV head, depth) to the op's axes."""
    x = _with_batch(x).transpose((0, 2, 1, 3))
    return x.reshape((*x.shape[:2], 1, 1, *x.shape[2:]))


@functools.partial(jax.jit, static_argnames=("scale", "is_causal", "gives_logsumexp"), inline=True)
def _attend(
    query: Array,
    key: Operand,
    value: Operand,
    *,
    bias: Array | None,
    mask: Array | None,
    query_seq_lengths: Array | None,
    key_value_seq_lengths: Array | None,
    window: tuple[Array, Array] | None,
    traced_scale: Array | None,
    scale: float,
    is_causal: bool,
    gives_logsumexp: bool,
) -> Array | tuple[Array, Array]:
    """The results have (batch, row, KV head, head of its group) for their first axes."""
    key, value, dtype = _shared_by_rows(key), _shared_by_rows(value), query.dtype
    kv_heads, length = key.shape[1], key.shape[-2]
    query = _by_group(_with_batch(query).transpose(0, 2, 1, 3), kv_heads)
    if traced_scale is not None:
        query = query.astype(F32) * traced_scale.astype(F32)

    program, conditions = ScoreBuilder([ScoreStep("mul", constant=scale)]), []
    rows = jnp.arange(query.shape[-2], dtype=jnp.int32).reshape(1, 1, 1, -1, 1)
    positions = jnp.arange(length, dtype=jnp.int32).reshape(1, 1, 1, 1, length)

    def require_at_most(low: Array, high: Array) -> None:
        names = (program.mask(x.astype(jnp.int32)) for x in (low, high))
        conditions.append(program.condition("le", *names))

    if bias is not None:
        bias = _by_group(bias if is_wide(bias.dtype) else bias.astype(F32), kv_heads)
        program.steps.append(ScoreStep("add", program.bias(bias)))
    if mask is not None:
        conditions.append(program.mask(_by_group(mask, kv_heads)))
    if is_causal:
        require_at_most(positions, rows)
    if window is not None:
        require_at_most(rows, positions + window[0])
        require_at_most(positions - window[1], rows)
    if key_value_seq_lengths is not None:
        conditions.append(program.mask(positions < key_value_seq_lengths.reshape(-1, 1, 1, 1, 1)))
    is_row = None if query_seq_lengths is None else rows < query_seq_lengths.reshape(-1, 1, 1, 1, 1)
    if is_row is not None and gives_logsumexp:
        # Otherwise only the result shows a padded row, and that is set to zero.
        conditions.append(program.mask(is_row))
    program.steps += [ScoreStep("where", name, _MASKED) for name in conditions]

    is_default = jax.default_matmul_precision.value in (None, "default", "bfloat16")
    precision = lax.Precision.DEFAULT if is_default else lax.Precision.HIGHEST
    in_bf16 = dtype == value.dtype == BF16
    op = Attention(program.finish(), dtype, precision, gives_logsumexp, bf16_weights=in_bf16)
    args = AttentionArgs(query, key, value, tuple(program.biases), tuple(program.masks))
    mixed, *logsumexp = bind_attention(op, args)
    if is_row is not None:
        mixed = jnp.where(is_row, mixed, 0)
    mixed = jnp.moveaxis(mixed, 3, 1)
    return (mixed, lax.stop_gradient(jnp.moveaxis(logsumexp[0], 3, 1))) if logsumexp else mixed
