"""e3m4's speed against e4m3fn's, in products and attention, at each level."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

import jax_fp8 as fp8
from benchmarks import attention
from benchmarks.gemm import SHAPES
from benchmarks.layouts import vector_levels
from benchmarks.products import Case, ours, random_bf16
from benchmarks.results import report
from benchmarks.timing import interleaved
from jax_fp8 import _native

FORMATS = {"e4m3fn": jnp.float8_e4m3fn, "e3m4": jnp.float8_e3m4}


def products() -> Iterator[tuple[str, dict[str, Case]]]:
    for (m, n, k), layout in itertools.product(SHAPES, ("nk", "kn")):
        x, w = random_bf16(0, m, k), random_bf16(1, n, k)
        makers = {
            name: ours(fp8.quantize(w, dtype, block=(1, None)), layout)
            for name, dtype in FORMATS.items()
        }
        for dtype in "bfloat16", "float32":
            cases = {name: make(x.astype(dtype)) for name, make in makers.items()}
            yield f"{m}, {n}, {k}, {layout}, {dtype}", cases


def attentions() -> Iterator[tuple[str, dict[str, Case]]]:
    for shape in attention.SHAPES:
        query = random_bf16(0, shape.batch, shape.rows, shape.heads, shape.depth).astype("float32")
        keys = random_bf16(1, shape.batch, shape.length, shape.kv_heads, shape.depth)
        cases = {}
        for name, dtype in FORMATS.items():
            cache = fp8.quantize_cache(keys.astype("float32"), None, dtype=dtype)
            cases[name] = attention.in_jax(fp8.dot_product_attention, shape, query, cache)
        yield shape.name, cases


def main() -> None:
    default, levels = _native.cpu_level(), vector_levels()
    rows: list[list[Any]] = []
    for name, cases in itertools.chain(products(), attentions()):
        rows.append([name])
        for level in levels:
            _native.select_cpu_level(level)
            seconds = interleaved(cases, rounds=15, settle_seconds=0)
            rows[-1].append(seconds["e4m3fn"] / seconds["e3m4"])
    _native.select_cpu_level(default)
    report("formats", "The speed of e3m4 against e4m3fn", ("case", *levels), rows)


if __name__ == "__main__":
    main()
