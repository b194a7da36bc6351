"""Attention on many rows as a call to cuDNN, which keeps no matrix of scores.

cuDNN takes one factor and one added bias, so the steps on the scores are folded into those.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core.blocks import inverse, permuted
from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native.scores import ScoreProgram
from jax_fp8._src.primitives import kept_casts

KERNEL = "cudnn attention"
SHAPE_CLASS = "cudnn: attention in bf16, many rows"

# With fewer rows on each key, or fewer keys, the scores are too small to matter.
_MANY = 256
# In f32, a number this low swallows the score that is added to it.
_HIDDEN = -(2.0**24)
# cuDNN subtracts scores from each other, and does it wrongly near the ends of f32's range.
_FLOOR = -(2.0**30)


def takes(scores: ScoreProgram, query: Array, key: Operand, value: Operand) -> bool:
    """Whether cuDNN has these shapes and steps."""
    keys, depth = key.shape[-2:]
    rows = math.prod(query.shape[:-1]) // max(math.prod(key.shape[:-2]), 1)
    return (
        key.shape == value.shape
        and min(rows, keys) >= _MANY
        and keys % 8 == depth % 8 == 0
        and 0 < depth <= 128
        and _factor(scores) is not None
    )


def _factor(scores: ScoreProgram) -> float | None:
    """What the steps multiply the scores by, if they only do that, add to them and hide them."""
    factor = 1.0
    for op, _, constant in reversed(scores.steps):
        if op in ("tanh", "round_f16", "min", "max"):
            return None
        if op == "mul":
            factor *= constant or 0
        if op == "where" and not (constant or 0) * factor <= _HIDDEN:
            return None
    return factor if 0 < factor < math.inf else None


def attend(
    scores: ScoreProgram,
    query: Array,
    key: Operand,
    value: Operand,
    biases: Sequence[Array],
    masks: Sequence[Array],
) -> Array:
    """The arguments and the result have the axes of `AttentionArgs`."""
    query = query.astype(BF16)
    keys, values = (kept_casts.for_loop(x).widened().astype(BF16) for x in (key, value))
    outer, bias = query.ndim - 1, None
    if biases or masks:
        bias = scores.evaluate(jnp.zeros((*(1,) * outer, key.shape[-2]), F32), biases, masks)
        # A row with no visible key weighs the keys by their biases alone.
        top = bias.max(-1, keepdims=True)
        query = jnp.where(top <= _HIDDEN, 0, query)
        # A slot that no row sees may hold a NaN, which adding would not hide.
        shared = [axis for axis in range(outer) if key.shape[axis] == 1]
        keys = jnp.where((bias <= _HIDDEN).all(shared, keepdims=True)[..., None], 0, keys)
        bias = jnp.maximum(bias - jnp.where(top <= _HIDDEN, top, 0), _FLOOR).astype(BF16)

    # cuDNN's bias is shared by the heads, and its keys by the rows and by a group of heads.
    def axes(has_keys: bool, has_bias: bool) -> list[int]:
        return [
            axis
            for axis in range(outer)
            if (key.shape[axis] != 1) == has_keys
            and (bias is not None and bias.shape[axis] != 1) == has_bias
        ]

    batch, heads = axes(True, True), axes(True, False)
    rows, group = axes(False, True), axes(False, False)
    if not rows:
        rows = [max(group, key=lambda axis: query.shape[axis])]
        group.remove(rows[0])

    def arranged(x: Array, *parts: Sequence[int]) -> Array:
        merged = [math.prod(permuted(x.shape, part)) for part in parts]
        return x.transpose([axis for part in parts for axis in part]).reshape(merged)

    if bias is not None:
        bias = arranged(bias, batch, [*heads, *group], rows, [outer])
        length = math.prod(permuted(query.shape, rows))
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], length, bias.shape[3]))
    keys, values = (
        arranged(x, batch, [outer], [*heads, *rows, *group], [outer + 1]) for x in (keys, values)
    )
    mixed = jax.nn.dot_product_attention(
        arranged(query, batch, rows, [*heads, *group], [outer]),
        keys,
        values,
        bias,
        scale=_factor(scores),
        implementation="cudnn",
    )
    order = (*batch, *rows, *heads, *group, outer)
    return mixed.reshape(permuted(query.shape, order)).transpose(inverse(order))
