"""What a call costs beyond its bytes: many small dependent products, beside a few large ones."""

import jax
import jax.numpy as jnp
from jax import lax

import jax_fp8 as fp8
from benchmarks.products import Case, check_product, quantized, random_bf16
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved

N, K, MANY, FEW = 3072, 768, 192, 8


def layer(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.tanh((x @ w.T)[:, :K])


def unrolled(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    for w in weights:
        x = layer(x, w)
    return x


def scanned(x: jax.Array, stack: jax.Array) -> jax.Array:
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


def chain(products: int, stacked: bool) -> Case:
    """One-row products that read MANY * N * K bytes between them, each waiting for the last."""
    x = random_bf16(0, 1, K)
    weight = quantized(random_bf16(1, N * MANY // products, K) / K**0.5, "rowwise")
    check_product(fp8.dot(x, weight.T), x, weight)
    if stacked:
        weights = jax.tree.map(lambda leaf: jnp.stack([leaf] * products), weight)
    else:
        weights = [copy_jax(weight) for _ in range(products)]
    run = jax.jit(fp8.rewrite(scanned if stacked else unrolled, strict=True))
    return lambda: run(x, weights)


def row(stacked: bool) -> tuple[object, ...]:
    seconds = interleaved({count: chain(count, stacked) for count in (MANY, FEW)}, rounds=61)
    return (
        "one stack, under scan" if stacked else "an argument each",
        seconds[MANY] * 1e3,
        seconds[FEW] * 1e3,
        MANY * N * K / seconds[FEW] / 1e9,
        seconds[FEW] / seconds[MANY],
    )


def main() -> None:
    report(
        "chain",
        f"{MANY} dependent one-row products of {N} by {K}, and the same bytes in {FEW}",
        ("weights", f"{MANY}, ms", f"{FEW}, ms", f"{FEW}, GB/s", f"speed of {MANY}"),
        [row(stacked=False), row(stacked=True)],
    )


if __name__ == "__main__":
    main()
