"""Training steps on blocks of Llama-8B's sizes, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

WIDTH, HIDDEN, HEADS, KV_HEADS, DEPTH, RANK = 4096, 14336, 32, 8, 128, 16
SHAPES = {
    "q": (WIDTH, HEADS * DEPTH),
    "k": (WIDTH, KV_HEADS * DEPTH),
    "v": (WIDTH, KV_HEADS * DEPTH),
    "o": (HEADS * DEPTH, WIDTH),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}
NORMS = "attention_norm", "mlp_norm"

Params = dict[str, Any]
Loss = Callable[..., Array]


@jax.custom_vjp
def attention(q: Array, k: Array, v: Array) -> Array:
    """A stand-in that reads, writes and keeps what flash attention does, with no arithmetic.

    Attention's own products are wide under every recipe, and cuDNN cannot compile without a GPU.
    """
    q, k, v = lax.optimization_barrier((q, k, v))
    return lax.optimization_barrier(q + jnp.tile(k * v, HEADS // KV_HEADS))


def _attention_forward(q: Array, k: Array, v: Array) -> tuple[Array, Any]:
    mixed = attention(q, k, v)
    return mixed, (q, k, v, mixed)


def _attention_backward(kept: Any, gradient: Array) -> Any:
    q, k, v, mixed, gradient = lax.optimization_barrier((*kept, gradient))
    part = gradient[:, : k.shape[1]]
    return lax.optimization_barrier((gradient * q + mixed, part * v, part * k))


attention.defvjp(_attention_forward, _attention_backward)


def norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def block(p: Params, x: Array, adapters: Params | None = None) -> Array:
    def dense(name: str, x: Array) -> Array:
        y = x @ p[name].astype(x.dtype)
        return y if adapters is None else y + x @ adapters[name][0] @ adapters[name][1]

    normed = norm(x, p["attention_norm"])
    x += dense("o", attention(*(dense(name, normed) for name in "qkv")))
    normed = norm(x, p["mlp_norm"])
    return x + dense("down", jax.nn.silu(dense("gate", normed)) * dense("up", normed))


def loss(blocks: list[Params], x: Array, remat: bool = False) -> Array:
    for p in blocks:
        x = (jax.checkpoint(block) if remat else block)(p, x)
    return jnp.square(x.astype(jnp.float32)).mean()


def lora_loss(adapters: Params, x: Array, base: Params) -> Array:
    return jnp.square(block(base, x, adapters).astype(jnp.float32)).mean()


def accumulated(loss: Loss) -> Callable[..., Any]:
    """The gradients, summed over the microbatches along the first axis."""

    def step(blocks: list[Params], batches: Array) -> Any:
        def add(total: Any, x: Array) -> tuple[Any, Array]:
            of_blocks, of_x = jax.grad(loss, (0, 1))(blocks, x)
            return jax.tree.map(jnp.add, total, of_blocks), of_x

        return lax.scan(add, jax.tree.map(jnp.zeros_like, blocks), batches)

    return step


def bf16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def block_shapes() -> Params:
    return {name: bf16(*shape) for name, shape in SHAPES.items()} | dict.fromkeys(
        NORMS, bf16(WIDTH)
    )


def adapter_shapes() -> Params:
    return {name: (bf16(k, RANK), bf16(RANK, n)) for name, (k, n) in SHAPES.items()}
