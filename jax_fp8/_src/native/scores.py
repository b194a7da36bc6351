"""What attention does to its scores before the softmax. docs/ffi.md gives the text form."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.formats import F32
from jax_fp8._src.native import targets

# A mask's fill below this hides its key whatever is added to the scores. f32 cannot hold scores of
# that size to the nearest unit, so no model that works has them.
FAR_BELOW_ANY_SCORE = -1e8

_CONDITIONS: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "abs": operator.abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


class ScoreStep(NamedTuple):
    op: str
    # The name of a bias or a condition.
    input: str | None = None
    constant: float | None = None


@dataclass(frozen=True)
class ScoreProgram:
    steps: tuple[ScoreStep, ...] = ()
    # Each is an op and its inputs: masks m0, m1, and earlier conditions v0, v1.
    conditions: tuple[tuple[str, ...], ...] = ()

    def attributes(self) -> dict[str, Any]:
        constants: list[float] = []
        statements = []
        for op, name, constant in self.steps:
            words = [op] if name is None else [op, name]
            if constant is not None:
                words.append(f"c{len(constants)}")
                constants.append(constant)
            statements.append(" ".join(words))
        attributes: dict[str, Any] = {
            "scores": "; ".join(statements),
            "conditions": "; ".join(map(" ".join, self.conditions)),
        }
        if constants:
            attributes["constants"] = np.array(constants, F32)
        return attributes

    def evaluate(self, scores: Array, biases: Sequence[Array], masks: Sequence[Array]) -> Array:
        values = {f"m{i}": mask for i, mask in enumerate(masks)}
        values |= {f"b{i}": bias.astype(F32) for i, bias in enumerate(biases)}
        for i, (op, *inputs) in enumerate(self.conditions):
            values[f"v{i}"] = _CONDITIONS[op](*(values[name] for name in inputs))
        for op, name, constant in self.steps:
            side, number = values.get(name or "", scores), np.float32(constant or 0)
            if op == "mul":
                scores = scores * number
            elif op == "tanh":
                scores = jnp.tanh(scores)
            elif op == "round_f16":
                scores = lax.reduce_precision(scores, 5, 10)
            elif op in ("min", "max"):
                scores = (jnp.minimum if op == "min" else jnp.maximum)(scores, number)
            elif op == "add":
                scores = scores + side
            elif op == "where":
                scores = jnp.where(side, scores, number)
            else:
                scores = jnp.where(side, scores, scores + number)
        return scores


@dataclass
class ScoreBuilder:
    """Collects a program and its sides. The methods that add an input return its name."""

    steps: list[ScoreStep] = field(default_factory=list)
    conditions: list[tuple[str, ...]] = field(default_factory=list)
    biases: list[Any] = field(default_factory=list)
    masks: list[Any] = field(default_factory=list)

    def bias(self, side: Any) -> str:
        self.biases.append(side)
        return f"b{len(self.biases) - 1}"

    def mask(self, side: Any) -> str:
        self.masks.append(side)
        return f"m{len(self.masks) - 1}"

    def condition(self, op: str, *inputs: str) -> str:
        self.conditions.append((op, *inputs))
        return f"v{len(self.conditions) - 1}"

    def fits(self) -> bool:
        return (
            len(self.steps) <= targets.MAX_SCORE_STEPS
            and len(self.conditions) <= targets.MAX_CONDITION_STEPS
            and max(len(self.biases), len(self.masks)) <= targets.MAX_SCORE_SIDES
        )

    def finish(self) -> ScoreProgram:
        return ScoreProgram(tuple(self.steps), tuple(self.conditions))
