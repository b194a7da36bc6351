"""Attention alone, beside XLA's and PyTorch's in f32 and bf16."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved, rotated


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
    ours = {
        "f32": in_jax(fp8.dot_product_attention, shape, f32[0], narrow),
        "bf16": in_jax(fp8.dot_product_attention, shape, bf16[0], narrow.astype(jnp.bfloat16)),
        "bf16 keys": in_jax(fp8.dot_product_attention, shape, *bf16),
    }
    rivals = {
        "XLA f32": in_jax(jax.nn.dot_product_attention, shape, *f32),
        "XLA bf16": in_jax(jax.nn.dot_product_attention, shape, *bf16),
        "PyTorch f32": in_torch(shape, query, wide, torch.float32),
        "PyTorch bf16": in_torch(shape, query, wide, torch.bfloat16),
    }
    exact = rivals["XLA f32"]()
    for name, case in ours.items():
        np.testing.assert_allclose(np.float32(case()), exact, atol=1e-4 if name == "f32" else 0.06)
    ms = [each * 1e3 for each in interleaved(ours | rivals, rounds=11, patience=1.5).values()]
    sizes, xla, pytorch = ", ".join(map(str, shape[1:-1])), min(ms[3:5]), min(ms[5:])
    return shape.name, sizes, *ms[:3], xla, pytorch, min(xla, pytorch) / ms[1]


def main() -> None:
    sizes = "Batch, rows, keys, heads, KV heads, depth"
    ours = "f32 by FP8", "bf16 by FP8", "bf16 by bf16"
    headings = "Case", sizes, *ours, "XLA", "PyTorch", "Speed of bf16 by FP8"
    report("attention", "Attention, in ms", headings, [row(shape) for shape in SHAPES])


if __name__ == "__main__":
    main()
