"""One product for all experts, beside a PyTorch loop in f32 or bf16, and `lax.ragged_dot`."""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jax_fp8 as fp8
from benchmarks.limits import Limits
from benchmarks.products import Case, check_product, random_bf16, to_torch
from benchmarks.results import report
from benchmarks.timing import interleaved

EXPERTS, K, N = 64, 2048, 1408


def row(weights: jax.Array, active: int, rows: int, limits: Limits) -> tuple[Any, ...]:
    """`weights` is [expert, N, K]. Each call picks other experts, so that they come from memory."""
    x = random_bf16(1, active * rows, K)
    quantized = fp8.quantize(weights.transpose(0, 2, 1), block=(1, None, 1))
    experts = fp8.prepack(quantized, 1)
    choices = np.arange(EXPERTS).reshape(-1, active)
    sizes = [jnp.zeros(EXPERTS, jnp.int32).at[chosen].set(rows) for chosen in choices]
    grouped = jax.jit(fp8.ragged_dot)
    last = jax.tree.map(lambda leaf: leaf[active - 1], experts)
    check_product(grouped(x, experts, sizes[0])[-rows:], x[-rows:], last.T)

    next_sizes, next_choice = itertools.cycle(sizes), itertools.cycle(choices.tolist())

    def loop(inputs: Sequence[torch.Tensor], stack: torch.Tensor) -> torch.Tensor:
        pairs = zip(inputs, next(next_choice), strict=True)
        return torch.cat([torch.nn.functional.linear(part, stack[e]) for part, e in pairs])

    cases: dict[str, Case] = {"ours": lambda: grouped(x, experts, next(next_sizes))}
    for name, dtype in ("bf16", torch.bfloat16), ("f32", torch.float32):
        inputs, stack = to_torch(x).to(dtype).split(rows), to_torch(weights).to(dtype)
        cases[name] = functools.partial(loop, inputs, stack)
    seconds = interleaved(cases | limits.cases, patience=10)
    rival = min(seconds["bf16"], seconds["f32"])

    args = x, weights.transpose(0, 2, 1), sizes[0]
    stock = jax.jit(lax.ragged_dot).lower(*args).compile()
    start = time.perf_counter()
    stock(*args).block_until_ready()
    return (
        f"{active} active, {rows} a group",
        seconds["ours"] * 1e3,
        rival * 1e3,
        (time.perf_counter() - start) * 1e3,
        rival / seconds["ours"],
        limits.share(seconds, "ours", active * N * K, 2 * active * rows * N * K),
    )


def gradient_row(weights: jax.Array, rows: int) -> tuple[Any, ...]:
    """The weight gradient under "rowwise", quantizing included."""
    x, g = random_bf16(1, EXPERTS * rows, K), random_bf16(2, EXPERTS * rows, N)
    sizes = jnp.full(EXPERTS, rows)

    @jax.jit
    def ours(experts: jax.Array, x: jax.Array, g: jax.Array) -> jax.Array:
        return jax.vjp(lambda experts: fp8.ragged_dot(x, experts, sizes), experts)[1](g)[0]

    def loop(xs: Sequence[torch.Tensor], gs: Sequence[torch.Tensor]) -> torch.Tensor:
        result = xs[0].new_empty(EXPERTS, K, N)
        for each, part, cotangent in zip(result, xs, gs, strict=True):
            torch.mm(part.T, cotangent, out=each)
        return result

    cases: dict[str, Case] = {"ours": functools.partial(ours, weights.transpose(0, 2, 1), x, g)}
    expected = np.asarray(x[-rows:], np.float32).T @ np.asarray(g[-rows:], np.float32)
    error = np.linalg.norm(np.float32(ours(weights.transpose(0, 2, 1), x, g)[-1]) - expected)
    if not error < 0.05 * np.linalg.norm(expected):
        raise AssertionError("the gradient is wrong")
    for name, dtype in ("bf16", torch.bfloat16), ("f32", torch.float32):
        cases[name] = functools.partial(loop, *(to_torch(a).to(dtype).split(rows) for a in (x, g)))
    seconds = interleaved(cases, patience=10)
    rival = min(seconds["bf16"], seconds["f32"])
    return rows, seconds["ours"] * 1e3, rival * 1e3, rival / seconds["ours"]


def main() -> None:
    weights, limits = random_bf16(0, EXPERTS, N, K), Limits()
    report(
        "experts",
        f"{EXPERTS} experts of {K} by {N}",
        ("rows", "ms", "PyTorch, ms", "lax.ragged_dot, ms", "speed against PyTorch", "share"),
        [row(weights, 8, 1, limits), row(weights, EXPERTS, 32, limits)],
    )
    report(
        "experts.gradient",
        "Their weight gradient",
        ("rows a group", "ms", "PyTorch, ms", "speed against PyTorch"),
        [gradient_row(weights, rows) for rows in (32, 256)],
    )


if __name__ == "__main__":
    main()
