"""What `rewrite` adds to tracing and compiling unrolled models, at several depths."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from benchmarks.results import report
from examples.gpt2_model import Config, empty_cache, forward, make_params, random_tensors

DEPTHS = (12, 48, 192)
DEEPEST = 1000
ROUNDS = 3


def cold_seconds(compiles: bool, function: Callable[..., Any], *args: Any) -> np.ndarray:
    """To trace, to lower, and to compile if asked."""
    jax.clear_caches()
    times = [time.perf_counter()]
    traced = jax.jit(function).trace(*args)
    times.append(time.perf_counter())
    lowered = traced.lower()
    times.append(time.perf_counter())
    if compiles:
        lowered.compile()
        times.append(time.perf_counter())
    return np.diff(times)


def medians(cases: Sequence[Any], *, compiles: bool) -> list[Any]:
    """Each case is a function and its arguments."""
    rounds = [[cold_seconds(compiles, *case) for case in cases] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0).tolist()


def stock_and_ours(function: Callable[..., Any], params: Any, *inputs: Any) -> tuple[Any, Any]:
    params8 = fp8.quantize_params(function, params, *inputs)
    return (function, params, *inputs), (fp8.rewrite(function, strict=True), params8, *inputs)


def gpt2(layers: int) -> tuple[Any, Any]:
    config = Config(layers, heads=4, width=128, vocabulary=512)
    params = make_params(random_tensors(config), config, jnp.float32, stacked=False)
    inputs = jnp.arange(16), empty_cache(config, 16, stacked=False), jnp.int32(0)
    return stock_and_ours(forward, params, *inputs)


def linen_mlp(layers: int) -> tuple[Any, Any]:
    model = nn.Sequential([step for _ in range(layers) for step in (nn.Dense(64), nn.gelu)])
    x = jnp.ones((4, 64))
    return stock_and_ours(model.apply, model.init(jax.random.key(0), x), x)


def tracing_row(model: Callable[[int], tuple[Any, Any]]) -> tuple[Any, ...]:
    stock, ours = medians(model(DEEPEST), compiles=False)
    return model.__name__, *stock, *ours, ours[0] / stock[0] - 1, sum(ours) / sum(stock) - 1


def row(layers: int) -> tuple[Any, ...]:
    stages = medians(gpt2(layers), compiles=True)
    stock, ours = ((tracing + lowering, compiling) for tracing, lowering, compiling in stages)
    added = ours[0] - stock[0]
    return layers, *stock, *ours, added / layers * 1e3, added / sum(stock), sum(ours) / sum(stock)


def main() -> None:
    columns = (
        "model",
        "stock trace, s",
        "stock lower, s",
        "rewritten trace, s",
        "rewritten lower, s",
        "added to tracing",
        "added to both",
    )
    report(
        "rewriting.deep", f"{DEEPEST} layers", columns, [tracing_row(linen_mlp), tracing_row(gpt2)]
    )
    headings = (
        "layers",
        "stock trace, s",
        "stock compile, s",
        "rewritten trace, s",
        "rewritten compile, s",
        "added ms a layer",
        "added / stock total",
        "total / stock total",
    )
    report(
        "rewriting", "The first call; a trace includes lowering", headings, list(map(row, DEPTHS))
    )


if __name__ == "__main__":
    main()
