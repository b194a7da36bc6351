"""Llama, Qwen2 and Qwen3 in plain JAX, on tensors under their Hugging Face names.

Nothing here knows about FP8.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Params = Mapping[str, Any]
# Each layer's keys and values, as (position, head, feature).
Pair = tuple[Array, Array]
Cache = list[Pair]
# Writes the new tokens' keys and values to a layer's cache, and attends their queries to it.
Attend = Callable[[Array, Array, Array, Pair], tuple[Array, Pair]]

# Each model type, with what transformers takes for the settings that its config omits.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
}
MODEL_TYPES = tuple(DEFAULTS)


@dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]
    is_tied: bool

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Config":
        if config.get("model_type") not in MODEL_TYPES:
            raise ValueError(f"model_type {config.get('model_type')!r} is not in {MODEL_TYPES}")
        if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
            raise ValueError("this example has only full attention and the SiLU activation")
        config = {**DEFAULTS[config["model_type"]], **config}
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return cls(
            layers=config["num_hidden_layers"],
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            epsilon=config.get("rms_norm_eps", 1e-6),
            frequencies=tuple(rotary_frequencies(config, head_size)),
            is_tied=bool(config.get("tie_word_embeddings")),
        )

    def head(self, params: Params) -> str:
        """A checkpoint's own head wins over the table that its config ties it to."""
        return (
            "model.embed_tokens" if self.is_tied and "lm_head.weight" not in params else "lm_head"
        )


def rotary_frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    frequencies = float(base) ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"this example has no rotary scaling of type {kind!r}")
    # Waves that turn few times in the original context are slowed; the others are kept.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, limits, (1 / rope["factor"], 1))


def random_tensors(config: Mapping[str, Any], seed: int = 0) -> dict[str, np.ndarray]:
    """Weights in f32 for a Llama `config.json`."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": 0.02 * rng.standard_normal(shape, np.float32) + ("norm" in name)
        for name, shape in shapes.items()
    }


def empty_cache(config: Config, length: int, dtype: Any) -> Cache:
    shape = length, config.kv_heads, config.head_size
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)]


def linear(params: Params, name: str, x: Array) -> Array:
    y = x @ params[f"{name}.weight"].astype(x.dtype).T
    return y + params[f"{name}.bias"].astype(x.dtype) if f"{name}.bias" in params else y


def rms_norm(config: Config, params: Params, name: str, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.epsilon)
    return (wide * params[f"{name}.weight"].astype(jnp.float32)).astype(x.dtype)


def rotate(config: Config, x: Array, positions: Array) -> Array:
    angles = positions[:, None, None] * jnp.array(config.frequencies, jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attention(
    config: Config,
    params: Params,
    name: str,
    x: Array,
    positions: Array,
    attend: Attend,
    cached: Pair,
) -> tuple[Array, Pair]:
    q, k, v = (
        linear(params, f"{name}.{part}_proj", x).reshape(len(x), -1, config.head_size)
        for part in "qkv"
    )
    if f"{name}.q_norm.weight" in params:
        q = rms_norm(config, params, f"{name}.q_norm", q)
        k = rms_norm(config, params, f"{name}.k_norm", k)
    mixed, cached = attend(rotate(config, q, positions), rotate(config, k, positions), v, cached)
    return linear(params, f"{name}.o_proj", mixed.reshape(len(x), -1)), cached


def mlp(params: Params, name: str, x: Array) -> Array:
    gate = jax.nn.silu(linear(params, f"{name}.gate_proj", x))
    return linear(params, f"{name}.down_proj", gate * linear(params, f"{name}.up_proj", x))


def layers(
    config: Config, params: Params, tokens: Array, positions: Array, attend: Attend, cache: Cache
) -> tuple[Array, Cache]:
    x = params["model.embed_tokens.weight"][tokens].astype(cache[0][0].dtype)
    new_cache = []
    for index, cached in enumerate(cache):
        layer = f"model.layers.{index}"
        normed = rms_norm(config, params, f"{layer}.input_layernorm", x)
        update, cached = attention(
            config, params, f"{layer}.self_attn", normed, positions, attend, cached
        )
        x += update
        normed = rms_norm(config, params, f"{layer}.post_attention_layernorm", x)
        x += mlp(params, f"{layer}.mlp", normed)
        new_cache.append(cached)
    return x, new_cache


def logits(config: Config, params: Params, x: Array) -> Array:
    return linear(params, config.head(params), rms_norm(config, params, "model.norm", x))


def forward(
    config: Config,
    params: Params,
    tokens: Array,
    start: Array,
    cache: Cache,
    only_last: bool = False,
    only_at: Array | None = None,
) -> tuple[Array, Cache]:
    """The logits after each of `tokens`, or only the last, or only the one at an index.

    The tokens begin at position `start`, and the logits have the cache's dtype.
    """
    positions = start + jnp.arange(len(tokens))

    def attend(q: Array, k: Array, v: Array, cached: Pair) -> tuple[Array, Pair]:
        keys = lax.dynamic_update_slice_in_dim(cached[0], k, start, 0)
        values = lax.dynamic_update_slice_in_dim(cached[1], v, start, 0)
        visible = jnp.arange(len(keys)) <= positions[:, None]
        return jax.nn.dot_product_attention(q, keys, values, mask=visible), (keys, values)

    x, cache = layers(config, params, tokens, positions, attend, cache)
    if only_at is not None:
        x = lax.dynamic_slice_in_dim(x, only_at, 1)
    return logits(config, params, x[-1:] if only_last else x), cache
