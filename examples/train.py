"""Trains one transformer in bf16 and under each FP8 recipe: `python -m examples.train`."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from matplotlib.figure import Figure
from tqdm.auto import tqdm

import jax_fp8 as fp8
from examples.train_model import Transformer
from examples.train_text import bigram_loss, python_reference, windows

# Each run's arguments to `autocast`.
RECIPES: dict[str, dict[str, Any]] = {
    "tensorwise": {"recipe": "tensorwise"},
    "rowwise": {"recipe": "rowwise"},
    "rowwise, save=fp8": {"recipe": "rowwise", "save": "fp8"},
    "blockwise": {"recipe": "blockwise"},
    "mxfp8": {"recipe": "mxfp8"},
    "rowwise_wide_wgrad": {"recipe": "rowwise_wide_wgrad"},
}
SEED = 0


@dataclass(frozen=True)
class Plan:
    model: Transformer
    steps: int = 800
    batch: int = 16
    length: int = 64
    learning_rate: float = 3e-3

    def optimizer(self) -> optax.GradientTransformation:
        warmup = self.steps // 10
        schedule = optax.warmup_cosine_decay_schedule(0, self.learning_rate, warmup, self.steps)
        return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.99))


@dataclass(frozen=True)
class Run:
    losses: np.ndarray
    held_out_loss: float
    kernel_products: int  # In one compiled training step.


def loss_of(model: nn.Module, recipe: str | None = None) -> Callable[..., jax.Array]:
    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    if recipe is None:
        return loss
    # These layers are under the size from which autocast picks a dot by itself.
    return fp8.autocast(loss, **RECIPES[recipe], where=lambda dot: "dense_" in dot.name)


def train_step(
    loss: Callable[..., jax.Array],
    optimizer: optax.GradientTransformation,
    params: Any,
    state: Any,
    batch: jax.Array,
) -> tuple[Any, Any, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(params, batch)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


class Experiment:
    """The starting weights and the batches, which every run shares."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        text = python_reference()
        starts = np.random.default_rng(SEED).integers(
            len(text.training) - plan.length, size=(plan.steps, plan.batch)
        )
        self.batches = windows(text.training, starts, plan.length)
        count = (len(text.held_out) - 1) // (plan.batch * plan.length)
        starts = plan.length * np.arange(count * plan.batch).reshape(count, plan.batch)
        self.held_out = windows(text.held_out, starts, plan.length)
        self.bigram_loss = bigram_loss(text.training, self.held_out)
        self.params = jax.jit(plan.model.init)(jax.random.key(SEED), self.batches[0, :, :-1])
        self.dense_layers = sum(path[-1] == "kernel" for path in flatten_dict(self.params))

    def train(self, recipe: str | None) -> Run:
        loss, optimizer = loss_of(self.plan.model, recipe), self.plan.optimizer()
        step = functools.partial(train_step, loss, optimizer)
        params, state, losses = self.params, optimizer.init(self.params), []
        compiled = jax.jit(step).lower(params, state, self.batches[0]).compile()
        with tqdm(self.batches, desc=f"{recipe or 'bf16':<18}", unit="step") as progress:
            for batch in progress:
                params, state, value = compiled(params, state, batch)
                losses.append(value.item())
                progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        evaluate = jax.jit(loss)
        return Run(
            np.array(losses),
            float(np.mean([evaluate(params, batch) for batch in self.held_out])),
            str(compiled.as_text()).count('custom_call_target="jax_fp8_gemm"'),
        )


def table(experiment: Experiment, runs: dict[str, Run]) -> str:
    products = 3 * experiment.dense_layers
    lines = [
        f"{experiment.dense_layers} dense layers, each with a forward and two backward products",
        f"{'':<20}{'held-out loss':>14}{'from bf16':>11}{'products on the kernels':>25}",
        f"{'bigram':<20}{experiment.bigram_loss:>14.4f}",
    ]
    for name, run in runs.items():
        gap = run.held_out_loss / runs["bf16"].held_out_loss - 1
        share = f"{run.kernel_products} of {products}"
        lines.append(f"{name:<20}{run.held_out_loss:>14.4f}{gap:>+11.2%}{share:>25}")
    return "\n".join(lines)


def plot(experiment: Experiment, runs: dict[str, Run], path: Path) -> None:
    """The curves lie on each other, so a second panel shows how they differ."""
    span = max(1, experiment.plan.steps // 40)
    steps = np.arange(span, experiment.plan.steps + 1)
    curves = {
        name: np.convolve(run.losses, np.ones(span) / span, "valid") for name, run in runs.items()
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for name, curve in curves.items():
        losses.plot(steps, curve, linewidth=1, label=f"{name}: {runs[name].held_out_loss:.3f}")
        gaps.plot(steps, 100 * (curve / curves["bf16"] - 1), linewidth=1)
    losses.axhline(
        experiment.bigram_loss,
        color="gray",
        linestyle=":",
        label=f"bigram: {experiment.bigram_loss:.3f}",
    )
    losses.legend(title="held-out loss")
    losses.set(title=f"Training loss, mean of {span} steps", xlabel="step", ylabel="nats a byte")
    gaps.set(title="Difference from bf16", xlabel="step", ylabel="%")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=Plan.steps)
    parser.add_argument("--plot", type=Path, default=Path("build/training.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    experiment = Experiment(Plan(Transformer(), options.steps))
    runs = {recipe or "bf16": experiment.train(recipe) for recipe in (None, *RECIPES)}
    print(table(experiment, runs))
    plot(experiment, runs, options.plot)
    print(f"The plot is in {options.plot}")


if __name__ == "__main__":
    main()
