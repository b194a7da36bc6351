"""Pythia in plain JAX, for the accuracy benchmark. Its head is not tied to its table."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Params = dict[str, Array]
Config = Mapping[str, Any]


def empty_cache(config: Config, length: int) -> list[list[Array]]:
    heads = config["num_attention_heads"]
    shape = (heads, length, config["hidden_size"] // heads)
    return [[jnp.zeros(shape) for _ in range(2)] for _ in range(config["num_hidden_layers"])]


def _rotated(config: Config, x: Array, positions: Array) -> Array:
    """Only the first part of each head turns with the position."""
    half = int(x.shape[-1] * config["rotary_pct"]) // 2
    angles = positions[:, None] * config["rotary_emb_base"] ** (-jnp.arange(half) / half)
    a, b, rest = jnp.split(x, [half, 2 * half], -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def forward(
    config: Config, params: Params, tokens: Array, cache: Any, start: Array
) -> tuple[Array, Any]:
    """The logits of `tokens`, which follow `start` cached ones, and the new cache."""

    def linear(name: str, x: Array) -> Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x, positions = params["gpt_neox.embed_in.weight"][tokens], start + jnp.arange(len(tokens))
    written = []
    for i, (keys, values) in enumerate(cache):
        layer = f"gpt_neox.layers.{i}"
        qkv = linear(f"{layer}.attention.query_key_value", norm(f"{layer}.input_layernorm", x))
        q, k, v = qkv.reshape(len(tokens), len(keys), 3, -1).transpose(2, 1, 0, 3)
        q, k = (_rotated(config, each, positions) for each in (q, k))
        keys = lax.dynamic_update_slice_in_dim(keys, k, start, 1)
        values = lax.dynamic_update_slice_in_dim(values, v, start, 1)
        written.append([keys, values])
        scores = jnp.einsum("htd,hsd->hts", q, keys) / q.shape[-1] ** 0.5
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = jnp.einsum("hts,hsd->thd", weights, values).reshape(x.shape)
        hidden = linear(f"{layer}.mlp.dense_h_to_4h", norm(f"{layer}.post_attention_layernorm", x))
        # Attention and the MLP both read the layer's input.
        x += linear(f"{layer}.attention.dense", mixed)
        x += linear(f"{layer}.mlp.dense_4h_to_h", jax.nn.gelu(hidden, approximate=False))
    return norm("gpt_neox.final_layer_norm", x) @ params["embed_out.weight"].T, written
