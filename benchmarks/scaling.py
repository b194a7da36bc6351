"""Time and memory at the usual sizes, and at ten times them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from benchmarks.memory import MIB, peak_growth
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved, rotated

Work = Callable[[], Any]


def tiled(dtype: Any, *shape: int) -> jax.Array:
    """Random values that repeat, because drawing a billion takes longer than the benchmark."""
    values = np.random.default_rng(0).standard_normal(100_003, np.float32).astype(dtype)
    return jnp.asarray(np.resize(values.view(f"u{values.itemsize}"), shape).view(dtype))


def compiled(function: Callable[..., Any], large: Any, *others: Any) -> Work:
    jax.block_until_ready(others)
    program, copies = jax.jit(function).lower(large, *others).compile(), rotated(large, copy_jax)
    return lambda: program(next(copies), *others)


def product(m: int, n: int, k: int) -> Work:
    w = fp8.Fp8Array(tiled(jnp.float8_e4m3fn, n, k), jnp.ones((n, 1)), dtype=jnp.bfloat16)
    return compiled(lambda w, x: fp8.dot(x, w.T), w, tiled(jnp.bfloat16, m, k))


def maximum(*shape: int) -> Work:
    return compiled(lambda x: fp8.max(x, axis=0), tiled(jnp.float8_e4m3fn, *shape))


def quantization(*shape: int) -> Work:
    return compiled(lambda x: fp8.quantize(x, block=(1, None)), tiled(jnp.bfloat16, *shape))


CASES: tuple[tuple[Callable[..., Work], tuple[int, ...], tuple[int, ...]], ...] = (
    (product, (1, 14336, 4096), (1, 143360, 4096)),
    (product, (16, 14336, 4096), (16, 14336, 40960)),
    (product, (2048, 2048, 2048), (20480, 2048, 2048)),
    (product, (2048, 2048, 2048), (2048, 2048, 20480)),
    (maximum, (8192, 8192), (81920, 8192)),
    (quantization, (8192, 8192), (81920, 8192)),
)


def main() -> None:
    rows = []
    for make, *shapes in CASES:
        cases = {shape: make(*shape) for shape in shapes}
        small, large = interleaved(cases).values()
        extra = [
            (peak_growth(make, *shape) - sum(x.nbytes for x in jax.tree.leaves(work()))) / MIB
            for shape, work in cases.items()
        ]
        growth = math.prod(shapes[1]) // math.prod(shapes[0])
        rows.append((f"{make.__name__} {shapes[0]} to {shapes[1]}", growth, large / small, *extra))
    report(
        "scaling",
        "Ten times the size; memory is the peak beyond the operands and the result",
        ("case", "work, times", "time, times", "MiB before", "MiB after"),
        rows,
    )


if __name__ == "__main__":
    main()
