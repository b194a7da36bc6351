"""Whole steps of Llama-like layers, in FP8 and in bf16, with which `tune` ends its report."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core.formats import BF16, E4M3FN, F32
from jax_fp8._src.ops.attention import dot_product_attention
from jax_fp8._src.ops.products import dot
from jax_fp8._src.ops.quantization import prepack, quantize
from jax_fp8._src.quantizing.caches import quantize_cache

Run = Callable[[], Any]
_DEPTH = 128


class Sizes(NamedTuple):
    width: int
    hidden: int
    kv_heads: int


LLAMA_8B = Sizes(4096, 14336, 8)


def _normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, BF16)


def _weights(seed: int, **shapes: tuple[int, int]) -> dict[str, Array]:
    return {
        name: _normal(16 * seed + i, *shape) * shape[0] ** -0.5
        for i, (name, shape) in enumerate(shapes.items(), 1)
    }


def _mlp_shapes(sizes: Sizes) -> dict[str, tuple[int, int]]:
    up = sizes.width, sizes.hidden
    return {"gate": up, "up": up, "down": up[::-1]}


def _mlp(product: Callable[..., Array], weights: dict[str, Any], x: Array) -> Array:
    gate, up = (product(x, weights[name]) for name in ("gate", "up"))
    return product(jax.nn.silu(gate) * up, weights["down"])


def _normed(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True)).astype(x.dtype)


@dataclass(frozen=True)
class Training:
    recipe: str
    tokens: int = 8192
    sizes: Sizes = LLAMA_8B

    def __str__(self) -> str:
        return f'Gradients of an MLP on {self.tokens} tokens, "{self.recipe}"'

    def runs(self) -> tuple[Run, Run]:
        """In FP8, and in bf16."""

        def step(product: Callable[..., Array]) -> Run:
            def loss(weights: dict[str, Array], x: Array) -> Array:
                return jnp.square(_mlp(product, weights, x).astype(F32)).sum()

            return functools.partial(jax.jit(jax.grad(loss, (0, 1))), weights, x)

        weights, x = _weights(0, **_mlp_shapes(self.sizes)), _normal(0, self.tokens, self.sizes[0])
        return step(functools.partial(dot, recipe=self.recipe)), step(jnp.dot)


@dataclass(frozen=True)
class Decoding:
    sequences: int
    context: int = 4096
    layers: int = 4
    sizes: Sizes = LLAMA_8B

    def __str__(self) -> str:
        return f"Decoding {self.sequences} x {self.context} tokens of cache, {self.layers} layers"

    def runs(self) -> tuple[Run, Run]:
        """With row-scaled weights and an FP8 cache, and in bf16."""

        def step(product: Callable[..., Array], attend: Any, layers: Any, x: Array) -> Array:
            for weights, cache in layers:
                query = product(_normed(x), weights["q"]).reshape(len(x), 1, -1, _DEPTH)
                x += product(attend(query, *cache).reshape(x.shape), weights["o"])
                x += _mlp(product, weights, _normed(x))
            return x

        square = self.sizes.width, self.sizes.width
        slots = self.sequences, self.context, self.sizes.kv_heads, _DEPTH
        wide, narrow, x = [], [], _normal(0, self.sequences, self.sizes.width)
        for i in range(self.layers):
            weights = _weights(i, q=square, o=square, **_mlp_shapes(self.sizes))
            cache = [_normal(-1 - 2 * i - j, *slots) for j in range(2)]
            wide.append((weights, cache))
            codes = {name: prepack(quantize(w, block=(None, 1)), 0) for name, w in weights.items()}
            narrow.append((codes, quantize_cache(cache, None, dtype=E4M3FN)))
        ours = jax.jit(functools.partial(step, dot, dot_product_attention))
        stock = jax.jit(functools.partial(step, jnp.dot, jax.nn.dot_product_attention))
        return functools.partial(ours, narrow, x), functools.partial(stock, wide, x)


Step = Training | Decoding
STEPS: tuple[Step, ...] = (Training("rowwise"), Training("blockwise"), Decoding(1), Decoding(16))


@jax.jit
def relative_error(results: Any, expected: Any) -> Array:
    """The largest, over the leaves, of the difference's norm over the expected one's."""

    def of_leaf(a: Array, b: Array) -> Array:
        return jnp.linalg.norm(a.astype(F32) - b.astype(F32)) / jnp.linalg.norm(b.astype(F32))

    return jnp.max(jnp.array(jax.tree.leaves(jax.tree.map(of_leaf, results, expected))))
