"""The memory that XLA plans for the training example's step, beside bf16, Qwix's FP8 and Flax's."""

import argparse
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.memory import MIB
from benchmarks.results import report
from benchmarks.training import saved_bytes, with_qwix
from examples import train
from examples.train_model import Dense, Transformer
from tests.support.gpu_compiler import GPUS, devices

PLANS = {
    "the example": train.Plan(Transformer()),
    "8 layers of 1024, 16 by 256 tokens": train.Plan(Transformer(1024, 8, 8), length=256),
}


def measure(plan: train.Plan, model: nn.Module, recipe: str | None, device: Any) -> list[float]:
    """MiB saved for the backward pass, and at the step's peak with its weights and Adam's state."""
    batch = jnp.zeros((plan.batch, plan.length + 1), jnp.int32)
    loss, optimizer = train.loss_of(model, recipe), plan.optimizer()
    params = jax.eval_shape(model.init, jax.random.key(0), batch[:, :-1])
    placed = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed),
        (params, jax.eval_shape(optimizer.init, params), batch),
    )
    step = jax.jit(functools.partial(train.train_step, loss, optimizer), donate_argnums=(0, 1))
    sizes: Any = step.lower(*args).compile().memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    peak = sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes
    return [saved_bytes(loss, params, batch) / MIB, peak / MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, help="compile for it; see make bench-gpu-compile")
    gpu = parser.parse_args().gpu
    device = devices(gpu)[0] if gpu else jax.devices()[0]
    flax_fp8 = functools.partial(Dense, dot_general_cls=nn.fp8_ops.Fp8DirectDotGeneralOp)
    for title, plan in PLANS.items():
        peers = {
            "bf16": plan.model,
            "Qwix FP8": with_qwix(plan.model, ".*dense_.*"),
            "Flax FP8": plan.model.clone(dense=flax_fp8),
        }
        rows = [(name, *measure(plan, model, None, device)) for name, model in peers.items()]
        rows += [(recipe, *measure(plan, plan.model, recipe, device)) for recipe in train.RECIPES]
        headings = "step", "MiB saved for backward", "MiB at the peak"
        report(
            f"training_memory.{plan.model.layers}",
            f"{title}, compiled for {gpu or device.platform}",
            headings,
            rows,
            gpu and f"{gpu}, compiled only",
        )


if __name__ == "__main__":
    main()
