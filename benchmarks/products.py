"""Timed products: ours in each configuration, and its peers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_fp8 as fp8
from benchmarks.timing import copy_jax, rotated
from jax_fp8._src.core.recipes import NAMED

Case = Callable[[], Any]
# Holds a weight's copies, and makes a case for given activations.
Maker = Callable[[Any], Case]


def random_bf16(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), jnp.bfloat16)


def to_torch(x: jax.Array) -> torch.Tensor:
    return torch.from_numpy(np.array(x, np.float32)).to(getattr(torch, x.dtype.name))


def quantized(x: jax.Array, recipe: str, role: str = "weight") -> fp8.Fp8Array:
    """For an array whose last axis contracts."""
    spec = getattr(NAMED[recipe], role)
    return fp8.quantize(x, spec.dtype, block=spec.block, scale_dtype=spec.scale_dtype)


def check_product(result: jax.Array, x: Any, w: Any) -> None:
    """Against f64 on a corner of x @ w.T, to the rounding of a bf16 result."""
    a, b = (
        np.asarray(each.dequantize(jnp.float32) if isinstance(each, fp8.Fp8Array) else each)[
            :32
        ].astype(np.float64)
        for each in (x, w)
    )
    expected = a @ b.T
    error = np.abs(np.asarray(result)[:32, :32].astype(np.float64) - expected)
    if not (error <= 2**-8 * np.abs(expected) + 2**-20 * (np.abs(a) @ np.abs(b).T)).all():
        raise AssertionError(f"wrong result: off by up to {error.max()}")


def ours(w: fp8.Fp8Array, layout: str = "nk") -> Maker:
    """x @ w.T, with the weight stored as [N, K] or as [K, N]."""
    copies = rotated(w if layout == "nk" else w.T, copy_jax)
    product = jax.jit(lambda x, w: fp8.dot(x, w.T if layout == "nk" else w))

    def make(x: Any) -> Case:
        check_product(product(x, next(copies)), x, w)
        return lambda: product(x, next(copies))

    return make


def xla(w: Any, layout: str) -> Maker:
    """The same by stock XLA. An FP8 weight is scaled after the product, which suits XLA best."""

    @jax.jit
    def product(x: jax.Array, w: Any) -> jax.Array:
        scaled = isinstance(w, fp8.Fp8Array)
        y = jnp.einsum(f"mk,{layout}->mn", x, w.data.astype(x.dtype) if scaled else w)
        return (y * w.scale.ravel()).astype(x.dtype) if scaled else y

    if layout == "kn":
        w = fp8.Fp8Array(w.data.T, w.scale.T) if isinstance(w, fp8.Fp8Array) else w.T
    copies = rotated(w, copy_jax)
    return lambda x: lambda: product(x, next(copies))


def pytorch(w: jax.Array) -> Maker:
    copies = rotated(to_torch(w), torch.clone)

    def make(x: jax.Array) -> Case:
        rows = to_torch(x)
        return lambda: torch.nn.functional.linear(rows, next(copies))

    return make


def rivals(w: jax.Array) -> dict[str, Maker]:
    """Every stock way to multiply by a wide [N, K] weight. The fastest is the one to beat."""

    def in_dtype(maker: Maker, dtype: Any) -> Maker:
        return lambda x: maker(x.astype(dtype))

    makers = {}
    for name, dtype in ("bf16", jnp.bfloat16), ("f32", jnp.float32):
        weight = w.astype(dtype)
        makers[f"XLA {name}, [N, K]"] = in_dtype(xla(weight, "nk"), dtype)
        makers[f"XLA {name}, [K, N]"] = in_dtype(xla(weight, "kn"), dtype)
        makers[f"PyTorch {name}"] = in_dtype(pytorch(weight), dtype)
    return makers
