"""Experts and attention against stock bf16 on the first GPU. `make bench-gpu` runs this."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_fp8 as fp8
from benchmarks.gpu_timing import Timed, normal, over, own_kernels, speeds, start
from benchmarks.results import report
from jax_fp8._src.cuda_tuning.steps import relative_error

EXPERTS = 64, 2048, 1408
HEADS, KV_HEADS, DEPTH = 32, 8, 128


def checked(cases: dict[str, Timed], copies: int, most_error: float) -> dict[str, str]:
    expected = cases["bf16"]()
    for name, case in cases.items():
        if not (error := float(relative_error(case(), expected))) <= most_error:
            raise SystemExit(f"{name} is off by {error:.2g} of the result's norm")
    return speeds(cases, copies)


def routed(rows: int) -> Array:
    """About one expert in five gets half as many rows again as the mean."""
    rng = np.random.default_rng(rows)
    return jnp.asarray(rng.multinomial(rows, rng.dirichlet(np.full(EXPERTS[0], 2))), jnp.int32)


def experts_row(rows: int, recipe: str | None) -> list[str]:
    """With no recipe, the forward pass on row-scaled weights."""
    copies, (_, k, n) = 1 if recipe else 4, EXPERTS
    wide: list[tuple[Any, ...]]
    wide = [(normal(i, rows, k), normal(~i, *EXPERTS), routed(rows)) for i in range(copies)]
    stock: Callable[..., Any] = lax.ragged_dot
    ours: Callable[..., Any] = functools.partial(fp8.ragged_dot, recipe=recipe)
    if recipe:
        narrow = wide = [(*each, normal(9, rows, n)) for each in wide]
        stock, ours = (functools.partial(with_gradients, each) for each in (stock, ours))
    else:
        narrow = [(x, fp8.prepack(fp8.quantize(w, block=(1, None, 1)), 1), s) for x, w, s in wide]
    cases = {"bf16": over(wide, stock), "xla": over(narrow, ours)}
    cases["ours"] = over(narrow, ours, own_kernels())
    label = f'Forward and both gradients, "{recipe}"' if recipe else "bf16 by row-scaled FP8"
    return [str(rows), label, *checked(cases, copies, 0.06).values()]


def with_gradients(product: Any, x: Array, w: Array, sizes: Array, cotangent: Array) -> Any:
    y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
    return y, pull_back(cotangent)


def decoding_row(sequences: int, slots: int, kv_heads: int) -> list[str]:
    copies, shape = max(16 // sequences, 2), (sequences, slots, kv_heads, DEPTH)
    query = normal(0, sequences, 1, HEADS, DEPTH)
    wide = [(query, normal(i + 1, *shape), normal(~i, *shape)) for i in range(copies)]
    narrow = [(query, *fp8.quantize_cache(cache, None)) for query, *cache in wide]
    cases = {
        "bf16": over(wide, jax.nn.dot_product_attention),
        "xla": over(narrow, fp8.dot_product_attention),
    }
    label = f"Decoding {sequences} x {slots} tokens, {kv_heads} heads of FP8 keys"
    return [label, *checked(cases, copies, 0.06).values(), ""]


def causal_attention(query: Array, key: Array, value: Array) -> Array:
    scores = jnp.einsum("bthd,bshd->bhts", query, key) * DEPTH**-0.5
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
    return jnp.einsum("bhts,bshd->bthd", weights, value)


def prefill_row(tokens: int) -> list[str]:
    """`rewrite` touches attention only in a function that has FP8 products."""

    def layer(query: Array, key: Array, value: Array, small: Any) -> tuple[Array, Array]:
        return causal_attention(query, key, value), query[0, 0] @ small

    vectors = [normal(i, 1, tokens, HEADS, DEPTH) for i in range(3)]
    small = fp8.quantize(normal(3, DEPTH, DEPTH))
    cases = {"bf16": over([(*vectors, small.dequantize())], layer)}
    for choice in "off", "cudnn":
        cases[choice] = over([(*vectors, small)], fp8.rewrite(layer), choice)
    return [f"Causal, {tokens} tokens, bf16 keys", *checked(cases, 1, 0.02).values()]


def main() -> None:
    start()
    experts = [(8, None), (64, None), (8192, None), (8192, "rowwise"), (8192, "blockwise")]
    report(
        "gpu.experts",
        "{} experts of {} by {}. Speed as a multiple of `lax.ragged_dot`'s:".format(*EXPERTS),
        ("Rows", "Case", "bf16, us", "Default lowering", "Our kernels"),
        [experts_row(*each) for each in experts],
    )
    decoding = [(1, 8192, KV_HEADS), (16, 4096, KV_HEADS), (4, 4096, HEADS)]
    report(
        "gpu.attention",
        f"Attention with {HEADS} heads of {DEPTH}. Speed as a multiple of plain JAX's:",
        ("Case", "bf16, us", "Default lowering", "cuDNN"),
        [*(decoding_row(*each) for each in decoding), prefill_row(4096)],
    )


if __name__ == "__main__":
    main()
