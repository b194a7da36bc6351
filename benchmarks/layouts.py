"""A [K, N] weight, as Flax holds it, beside an [N, K] one, from 1 to 64 rows at each level."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fp8 as fp8
from benchmarks.products import Case, check_product, quantized, random_bf16
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved, rotated
from jax_fp8 import _native

ROWS = (1, 2, 4, 8, 16, 32, 64)
# N, K, and whether the weight comes from memory: the MLPs of SmolLM2-135M and GPT-2, and the
# attention of Llama 3 8B.
LAYERS = ((1536, 576, False), (768, 3072, False), (768, 3072, True), (4096, 4096, True))
# A call multiplies about this many bytes of weights, which hides its dispatch.
BYTES_A_CALL = 8 << 20


@functools.partial(jax.jit, static_argnums=0)
def chain(layout: str, x: jax.Array, weights: list[fp8.Fp8Array]) -> jax.Array:
    """Each product waits for the one before, as a model's do."""
    for w in weights:
        y = fp8.dot(x, w.T if layout == "nk" else w)
        x = x.at[0, 0].add(0 * y[0, 0])
    return y


def calls(w: fp8.Fp8Array, from_memory: bool) -> Iterator[list[fp8.Fp8Array]]:
    """The weights of one call after another."""
    copies = rotated(w, copy_jax) if from_memory else itertools.repeat(w)
    count = max(BYTES_A_CALL // w.size, 1)
    while True:
        yield list(itertools.islice(copies, count))


def checked(
    layout: str, x: jax.Array, corner: jax.Array, weights: Iterator[list[fp8.Fp8Array]]
) -> Case:
    check_product(chain(layout, x, next(weights)), x, corner)
    return lambda: chain(layout, x, next(weights))


def speeds(n: int, k: int, from_memory: bool, recipe: str) -> Iterator[tuple[str, str, int, float]]:
    """The level, the activations' dtype, the rows, and [K, N]'s speed against [N, K]'s."""
    w = quantized(random_bf16(1, n, k), recipe)
    corner = w.dequantize(jnp.float32)[:32]
    layouts = {"nk": calls(w, from_memory), "kn": calls(w.T, from_memory)}
    for dtype, rows in itertools.product(("bfloat16", "float32"), ROWS):
        x = jnp.asarray(random_bf16(0, rows, k), dtype)
        for level in vector_levels():
            _native.select_cpu_level(level)
            cases = {name: checked(name, x, corner, each) for name, each in layouts.items()}
            seconds = interleaved(cases, 21, sample_seconds=0.002, settle_seconds=0)
            yield level, dtype, rows, seconds["nk"] / seconds["kn"]


def vector_levels() -> list[str]:
    usable = [name for name, usable in _native.cpu_levels() if usable]
    return [name for name in usable if name != "portable" and not name.endswith("-model")]


def main() -> None:
    default = _native.cpu_level()
    found: dict[Any, list[float]] = {}
    for layer, recipe in itertools.product(LAYERS, ("rowwise", "blockwise")):
        for level, dtype, rows, speed in speeds(*layer, recipe):
            for group in (
                (level, dtype),
                (f"{layer[0]} by {layer[1]}", "memory" if layer[2] else "cache"),
            ):
                found.setdefault((group, rows), []).append(speed)
    _native.select_cpu_level(default)
    groups = dict.fromkeys(group for group, _ in found)
    report(
        "layouts",
        "The speed of a [K, N] weight against an [N, K] one: the median case, then the worst",
        ("rows", *map(str, ROWS)),
        [
            (", ".join(group), *(summary(found[group, rows]) for rows in ROWS))
            for group in sorted(groups, key=lambda group: group[0][0].isdigit())
        ],
    )


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}, {min(ratios):.2f}"


if __name__ == "__main__":
    main()
