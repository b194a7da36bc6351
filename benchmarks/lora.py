"""A LoRA step on a frozen FP8 base, beside stock JAX on a wide one."""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import interleaved

TOKENS, WIDTH, HIDDEN, BLOCKS, RANK = 512, 2048, 8192, 2, 16
SHAPES = [(WIDTH, HIDDEN), (HIDDEN, WIDTH)] * BLOCKS


def loss(adapters: Any, base: Any, x: jax.Array) -> jax.Array:
    def layer(i: int, x: jax.Array) -> jax.Array:
        down, up = (each.astype(x.dtype) for each in adapters[i])
        return x @ base[i] + x @ down @ up

    for i in range(0, len(base), 2):
        x += layer(i + 1, jax.nn.gelu(layer(i, x)))
    return jnp.square(x.astype(jnp.float32)).mean()


def widens_the_base(text: str) -> bool:
    shapes = re.findall(r"= (?:f32|bf16|f16)\[([\d,]+)\]", text)
    return any(math.prod(map(int, shape.split(","))) >= WIDTH * HIDDEN for shape in shapes)


def main() -> None:
    rng = np.random.default_rng(0)

    def normal(rows: int, columns: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal((rows, columns), np.float32) / math.sqrt(rows))

    base, x = [normal(*shape) for shape in SHAPES], normal(TOKENS, WIDTH) * math.sqrt(TOKENS)
    adapters = [(normal(rows, RANK), normal(RANK, columns) / 8) for rows, columns in SHAPES]
    steps = {}
    for name, dtype in ("f32", jnp.float32), ("bf16", jnp.bfloat16):
        wide, rows = [w.astype(dtype) for w in base], x.astype(dtype)
        frozen = [fp8.prepack(fp8.quantize(w, block=(None, 1)), 0) for w in wide]
        ours = jax.jit(jax.grad(fp8.rewrite(loss))).lower(adapters, frozen, rows).compile()
        if widens_the_base(str(ours.as_text())):
            raise AssertionError("the base is widened")
        steps[f"stock {name}"] = functools.partial(jax.jit(jax.grad(loss)), adapters, wide, rows)
        steps[f"FP8 base in {name}"] = functools.partial(ours, adapters, frozen, rows)

    gradients = {name: np.asarray(step()[0][1]) for name, step in steps.items()}
    exact = gradients["stock f32"]
    errors = {
        n: float(np.linalg.norm(g - exact) / np.linalg.norm(exact)) for n, g in gradients.items()
    }
    if not max(errors.values()) < 0.1:
        raise AssertionError(f"wrong gradients: {errors}")
    seconds = interleaved(steps, patience=20)
    stock = min(seconds["stock f32"], seconds["stock bf16"])
    report(
        "lora",
        f"Rank-{RANK} adapters on {BLOCKS} blocks of {WIDTH}-{HIDDEN}-{WIDTH}, {TOKENS} tokens",
        ("step", "ms", "speed against the faster stock", "gradient error"),
        [(n, seconds[n] * 1e3, stock / seconds[n], errors[n]) for n in steps],
    )


if __name__ == "__main__":
    main()
