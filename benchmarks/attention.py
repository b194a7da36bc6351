"""Attention alone, beside XLA's and PyTorch's in f32 and bf16."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_fp8 as fp8
from benchmarks.timing import copy_jax, interleaved, print_table, rotated


class Shape(NamedTuple):
    name: str
    batch: int
    rows: int
    length: int
    heads: int
    kv_heads: int
    depth: int
    is_causal: bool = False


SHAPES = [
    Shape("Decoding, grouped", 1, 1, 16384, 32, 8, 128),
    Shape("Decoding, GPT-2's heads", 8, 1, 1024, 12, 12, 64),
    Shape("Decoding, multi-query", 4, 1, 16384, 16, 1, 128),
    Shape("Causal prefill", 1, 2048, 2048, 12, 4, 128, is_causal=True),
    Shape("An encoder", 4, 512, 512, 12, 12, 64),
    Shape("Short sequences", 16, 64, 64, 12, 12, 32),
    Shape("Very short sequences", 256, 8, 8, 8, 8, 32),
]


def in_jax(function: Callable[..., Any], shape: Shape, query: Any, cache: Any) -> Callable[[], Any]:
    compiled = jax.jit(functools.partial(function, is_causal=shape.is_causal))
    caches = rotated(cache, copy_jax)
    return lambda: compiled(query, next(caches), next(caches))


def in_torch(shape: Shape, query: Any, cache: Any, dtype: torch.dtype) -> Callable[[], Any]:
    rows, vectors = (
        torch.tensor(np.swapaxes(x, 1, 2)).to(dtype).contiguous() for x in (query, cache)
    )
    caches = rotated(vectors, torch.clone)
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: attend(
        rows, next(caches), next(caches), is_causal=shape.is_causal, enable_gqa=True
    )


def row(shape: Shape) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    query = rng.standard_normal((shape.batch, shape.rows, shape.heads, shape.depth), np.float32)
    cache = rng.standard_normal(
        (shape.batch, shape.length, shape.kv_heads, shape.depth), np.float32
    )
    narrow = fp8.quantize_cache(cache, None)
    wide = np.asarray(narrow)
    f32, bf16 = (
        [jnp.asarray(x, dtype) for x in (query, wide)] for dtype in ("float32", "bfloat16")
    )
    cases = {
        "FP8": in_jax(fp8.dot_product_attention, shape, f32[0], narrow),
        "f32": in_jax(fp8.dot_product_attention, shape, *f32),
        "XLA f32": in_jax(jax.nn.dot_product_attention, shape, *f32),
        "XLA bf16": in_jax(jax.nn.dot_product_attention, shape, *bf16),
        "PyTorch f32": in_torch(shape, query, wide, torch.float32),
        "PyTorch bf16": in_torch(shape, query, wide, torch.bfloat16),
    }
    for name in "FP8", "f32":
        np.testing.assert_allclose(cases[name](), cases["XLA f32"](), atol=1e-4)
    ours, wide_ours, *rivals = (each * 1e3 for each in interleaved(cases, rounds=15).values())
    sizes = ", ".join(map(str, shape[1:-1]))
    return shape.name, sizes, ours, wide_ours, min(rivals[:2]), min(rivals[2:]), min(rivals) / ours


def main() -> None:
    sizes = "batch, rows, keys, heads, KV heads, depth"
    headings = "case", sizes, "FP8 keys", "f32 keys", "XLA", "PyTorch", "speed in FP8"
    print_table("Attention, in ms", headings, [row(shape) for shape in SHAPES])


if __name__ == "__main__":
    main()
