"""A training step of an MLP block under each recipe, beside stock JAX, Qwix's FP8 and Flax's."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import qwix

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import interleaved
from jax_fp8._src.core.recipes import NAMED

TOKENS, WIDTH, HIDDEN = 2048, 2048, 8192
Loss = Callable[[Any, jax.Array], jax.Array]


class Block(nn.Module):
    dtype: Any = jnp.bfloat16
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype, dot_general_cls=self.dot_general_cls)
        return x + dense(WIDTH, name="down")(nn.gelu(dense(HIDDEN, name="up")(x)))


def loss_of(model: nn.Module) -> Loss:
    return lambda params, x: jnp.square(jnp.asarray(model.apply(params, x), jnp.float32)).sum()


def saved_bytes(loss: Loss, params: Any, x: jax.Array) -> int:
    """What the forward pass keeps for the backward one, before XLA fuses or recomputes any."""
    forward = jax.jit(lambda params, x: jax.vjp(loss, params, x)[1])
    residuals = jax.tree.leaves(jax.eval_shape(forward, params, x))
    return sum(each.size * each.dtype.itemsize for each in residuals)


def with_qwix(model: nn.Module, modules: str = ".*") -> nn.Module:
    formats = dict.fromkeys(("weight_qtype", "act_qtype", "bwd_qtype"), jnp.float8_e4m3fn)
    return qwix.quantize_model(
        model, qwix.QtProvider([qwix.QtRule(module_path=modules, **formats)])
    )


def main() -> None:
    key = jax.random.key(0)
    x = jax.random.normal(key, (TOKENS, WIDTH), jnp.bfloat16)
    peers = {
        "bf16": Block(),
        "f32": Block(jnp.float32),
        "Qwix FP8": with_qwix(Block()),
        "Flax FP8": Block(dot_general_cls=nn.fp8_ops.Fp8DirectDotGeneralOp),
    }
    models = {name: (loss_of(model), model.init(key, x[:8])) for name, model in peers.items()}
    loss, params = models["bf16"]
    models |= {recipe: (fp8.autocast(loss, recipe), params) for recipe in NAMED}
    models["rowwise, save=fp8"] = fp8.autocast(loss, save="fp8"), params

    steps = {
        name: functools.partial(jax.jit(jax.value_and_grad(loss, (0, 1))), params, x)
        for name, (loss, params) in models.items()
    }
    gradients = {
        name: np.asarray(step()[1][0]["params"]["up"]["kernel"]) for name, step in steps.items()
    }
    errors = {
        name: float(np.linalg.norm(each - gradients["bf16"]) / np.linalg.norm(gradients["bf16"]))
        for name, each in gradients.items()
    }
    if not all(errors[recipe] < 0.1 for recipe in models.keys() - peers):
        raise AssertionError(f"wrong gradients: {errors}")
    seconds = interleaved(steps, rounds=5, patience=60)
    stock = min(seconds["bf16"], seconds["f32"])
    report(
        "training",
        f"Loss and gradients of a {WIDTH}-{HIDDEN}-{WIDTH} block on {TOKENS} tokens",
        (
            "step",
            "ms",
            "speed against the faster stock",
            "MiB saved for backward",
            "gradient error",
        ),
        [
            (
                name,
                seconds[name] * 1e3,
                stock / seconds[name],
                saved_bytes(*models[name], x) >> 20,
                errors[name],
            )
            for name in models
        ],
    )


if __name__ == "__main__":
    main()
