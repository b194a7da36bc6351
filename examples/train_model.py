"""A small byte-level transformer in Flax linen. It knows nothing of FP8."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY = 256

# f32 master weights, bf16 arithmetic.
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)


def attention_bias(heads: int, length: int) -> jax.Array:
    """Hides the future, and fades the past at a rate a head, so no positions need learning."""
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    slopes = 0.25 ** jnp.arange(heads)
    return jnp.where(distance < 0, -jnp.inf, -slopes[:, None, None] * distance)


class Block(nn.Module):
    heads: int
    dense: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = self.dense(3 * width, name="dense_qkv")(Norm()(x))
        q, k, v = jnp.unstack(qkv.reshape(batch, length, 3, self.heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, attention_bias(self.heads, length))
        x += self.dense(width, name="dense_mix")(mixed.reshape(x.shape))
        hidden = nn.relu(self.dense(4 * width, name="dense_up")(Norm()(x)))
        return x + self.dense(width, name="dense_down")(hidden)


class Transformer(nn.Module):
    width: int = 128
    layers: int = 2
    heads: int = 4
    dense: Callable[..., nn.Module] = Dense

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens).astype(jnp.bfloat16)
        for _ in range(self.layers):
            x = Block(self.heads, self.dense)(x)
        return self.dense(VOCABULARY, name="dense_logits")(Norm()(x)).astype(jnp.float32)
