"""Whole models on many tokens, where arithmetic sets the pace: two encoders."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import interleaved

# A function, its parameters in f32, and its other arguments for a dtype.
Model = tuple[Callable[..., Any], Any, Callable[[Any], tuple[Any, ...]]]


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
    stock = min(seconds["stock f32"], seconds["stock bf16"])
    speeds = stock / seconds["FP8 in f32"], stock / seconds["FP8 in bf16"]
    return name, seconds["stock f32"] * 1e3, seconds["stock bf16"] * 1e3, *speeds


def main() -> None:
    report(
        "encoders",
        "Many tokens at once; speed is against the faster stock form",
        ("Model", "Stock f32, ms", "Stock bf16, ms", "Speed, f32 by FP8", "Speed, bf16 by FP8"),
        [
            row("BERT-base's layers, 16 by 64", encoder(768, 12)),
            row("MiniLM's layers, 16 by 64", encoder(384, 6)),
        ],
    )


if __name__ == "__main__":
    main()
