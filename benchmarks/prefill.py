"""Whole models on many tokens, where arithmetic sets the pace: a prefill and two encoders."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from benchmarks.llamas import LLAMA
from benchmarks.results import report
from benchmarks.timing import interleaved
from examples import llama_model

# A function, its parameters in f32, and its other arguments for a dtype.
Model = tuple[Callable[..., Any], Any, Callable[[Any], tuple[Any, ...]]]


def llama_prefill(tokens: int) -> Model:
    """0.33B parameters, with a tied head that scores the last token."""
    settings = {**LLAMA, "tie_word_embeddings": True}
    config = llama_model.Config.from_json(settings)

    def prefill(params: Any, *inputs: Any) -> jax.Array:
        logits, _ = llama_model.forward(config, params, *inputs)
        return logits[-1]

    def inputs(dtype: Any) -> tuple[Any, ...]:
        return jnp.arange(tokens), jnp.int32(0), llama_model.empty_cache(config, tokens, dtype)

    return prefill, jax.device_put(llama_model.random_tensors(settings)), inputs


class Encoder(nn.Module):
    """BERT's layers."""

    width: int
    layers: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x = nn.LayerNorm()(x + nn.MultiHeadAttention(num_heads=12)(x))
            hidden = nn.gelu(nn.Dense(4 * self.width)(x), approximate=False)
            x = nn.LayerNorm()(x + nn.Dense(self.width)(hidden))
        return x


def encoder(width: int, layers: int) -> Model:
    model = Encoder(width, layers)
    x = jax.random.normal(jax.random.key(0), (16, 64, width))
    params = jax.jit(model.init)(jax.random.key(1), x)
    return model.apply, params, lambda dtype: (x.astype(dtype),)


def row(name: str, model: Model) -> tuple[Any, ...]:
    function, params, inputs = model
    cases = {}
    for label, dtype in ("f32", jnp.float32), ("bf16", jnp.bfloat16):
        wide, args = (
            jax.tree.map(functools.partial(jnp.asarray, dtype=dtype), params),
            inputs(dtype),
        )
        narrow = fp8.quantize_params(function, wide, *args)
        rewritten = fp8.rewrite(function, strict=True)
        cases[f"stock {label}"] = functools.partial(jax.jit(function), wide, *args)
        cases[f"FP8 in {label}"] = functools.partial(jax.jit(rewritten), narrow, *args)
    exact, ours = cases["stock f32"](), cases["FP8 in f32"]()
    error = float(np.linalg.norm(ours - exact) / np.linalg.norm(exact))
    # Each weight is within 2^-4 of its own, and a wrong product would be off by about one.
    if not error < 0.25:
        raise AssertionError(f"{name}: the result is off by {error}")
    seconds = interleaved(cases, rounds=21, patience=35)
    return (
        name,
        *(each * 1e3 for each in seconds.values()),
        seconds["stock f32"] / seconds["FP8 in f32"],
        error,
    )


def main() -> None:
    report(
        "prefill",
        "Many tokens at once, in ms",
        ("model", "stock f32", "FP8 in f32", "stock bf16", "FP8 in bf16", "speed in f32", "error"),
        [
            row("Llama-style prefill of 256", llama_prefill(256)),
            row("BERT-base's layers, 16 by 64", encoder(768, 12)),
            row("MiniLM's layers, 16 by 64", encoder(384, 6)),
        ],
    )


if __name__ == "__main__":
    main()
