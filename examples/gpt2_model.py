"""GPT-2 in plain JAX, with a KV cache. Nothing here knows about FP8."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Params = dict[str, Any]
_LINEARS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


@dataclass(frozen=True)
class Config:
    layers: int = 12
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Config":
        if config.get("model_type") != "gpt2":
            raise ValueError(f"model_type {config.get('model_type')!r} is not 'gpt2'")
        names = "n_layer", "n_head", "n_embd", "vocab_size", "n_positions"
        return cls(*(config[name] for name in names))


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """By the names in the released checkpoint."""
    d = config.width
    sizes = dict(zip(_LINEARS, ((d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)), strict=True))
    modules: dict[str, tuple[int, ...]] = {"ln_f": (d,)}
    for i in range(config.layers):
        modules |= {
            f"h.{i}.{name}": size for name, size in {**sizes, "ln_1": (d,), "ln_2": (d,)}.items()
        }
    return (
        {"wte.weight": (config.vocabulary, d), "wpe.weight": (config.positions, d)}
        | {f"{name}.weight": size for name, size in modules.items()}
        | {f"{name}.bias": size[-1:] for name, size in modules.items()}
    )


def random_tensors(config: Config, seed: int = 0) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        name: 0.02 * rng.standard_normal(shape, np.float32) + ("ln_" in name and "weight" in name)
        for name, shape in tensor_shapes(config).items()
    }


def make_params(
    tensors: Mapping[str, np.ndarray], config: Config, dtype: Any, stacked: bool
) -> Params:
    """With `stacked`, the layers are one tree of stacked arrays, which `forward` scans over."""

    def module(name: str) -> Params:
        return {part: tensors[f"{name}.{part}"] for part in ("weight", "bias")}

    layers: Any = [
        {name: module(f"h.{i}.{name}") for name in (*_LINEARS, "ln_1", "ln_2")}
        for i in range(config.layers)
    ]
    if stacked:
        layers = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    params = {
        "wte": tensors["wte.weight"],
        "wpe": tensors["wpe.weight"],
        "ln_f": module("ln_f"),
        "layers": layers,
    }
    return jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params)


def empty_cache(config: Config, length: int, stacked: bool) -> Any:
    """Keys and values, in f32."""
    shape = (config.heads, length, config.width // config.heads)
    if stacked:
        return [jnp.zeros((config.layers, *shape)) for _ in range(2)]
    return [[jnp.zeros(shape) for _ in range(2)] for _ in range(config.layers)]


def _norm(p: Params, x: Array) -> Array:
    x = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
    return (x * p["weight"] + p["bias"]).astype(p["weight"].dtype)


def _linear(p: Params, x: Array) -> Array:
    return x @ p["weight"] + p["bias"]


Remember = Callable[[list[Array]], tuple[list[Array], Any]]


def _layer(p: Params, x: Array, start: Array, heads: int, remember: Remember) -> tuple[Array, Any]:
    """`remember` stores the new keys and values, and returns all of them and the new cache."""
    tokens = x.shape[0]
    qkv = _linear(p["attn.c_attn"], _norm(p["ln_1"], x)).astype(jnp.float32)
    q, *new = qkv.reshape(tokens, 3, heads, -1).transpose(1, 2, 0, 3)
    (keys, values), cache = remember(new)
    visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(tokens)[:, None]
    scores = jnp.einsum("htd,hsd->hts", q, keys) / q.shape[-1] ** 0.5
    mixed = jnp.einsum("hts,hsd->thd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), values)
    x = x + _linear(p["attn.c_proj"], mixed.reshape(tokens, -1).astype(x.dtype))
    hidden = jax.nn.gelu(_linear(p["mlp.c_fc"], _norm(p["ln_2"], x)))
    return x + _linear(p["mlp.c_proj"], hidden), cache


def forward(params: Params, tokens: Array, cache: Any, start: Array) -> tuple[Array, Any]:
    """The f32 logits of `tokens`, which follow `start` cached ones, and the new cache."""
    x = params["wte"][tokens] + lax.dynamic_slice_in_dim(params["wpe"], start, len(tokens))
    heads = jax.tree.leaves(cache)[0].shape[-3]
    if isinstance(params["layers"], list):
        cache = list(cache)
        for i, layer in enumerate(params["layers"]):

            def remember(new: list[Array], old: list[Array] = cache[i]) -> tuple[list[Array], Any]:
                both = [
                    lax.dynamic_update_slice_in_dim(a, b, start, 1)
                    for a, b in zip(old, new, strict=True)
                ]
                return both, both

            x, cache[i] = _layer(layer, x, start, heads, remember)
    else:

        def step(carry: tuple[Array, Any], scanned: tuple[Array, Params]) -> tuple[Any, None]:
            (x, stacks), (i, layer) = carry, scanned

            def remember(new: list[Array]) -> tuple[list[Array], Any]:
                both = [
                    lax.dynamic_update_slice(a, b[None], (i, 0, start, 0))
                    for a, b in zip(stacks, new, strict=True)
                ]
                return [stack[i] for stack in both], both

            return _layer(layer, x, start, heads, remember), None

        (x, cache), _ = lax.scan(step, (x, cache), (jnp.arange(len(cache[0])), params["layers"]))
    hidden = _norm(params["ln_f"], x)
    logits = jnp.einsum("vd,td->tv", params["wte"], hidden, preferred_element_type=jnp.float32)
    return logits, cache
