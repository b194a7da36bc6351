"""What the GPU benchmarks share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.timing import interleaved
from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda

ROUNDS = 9
_QUEUED = 4

Timed = Callable[[], Any]
Copies = Sequence[tuple[Any, ...]]


def start() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit(f"this benchmark needs JAX on a CUDA GPU: {cuda.status()}")
    print(f"{cuda.status()}; jax {jax.__version__}")


def own_kernels() -> str:
    """The value of JAX_FP8_CUDA that selects all of ours that this GPU can run."""
    return "wgmma" if backend.device()[1] == 90 else "mma"


def normal(seed: int, *shape: int) -> Array:
    """Drawn in bf16 they would have only 128 values, whose rounding errors do not average out."""
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(jnp.bfloat16)


def over(copies: Copies, function: Callable[..., Any], choice: str = "off") -> Timed:
    """One program, compiled under `JAX_FP8_CUDA=choice`, that runs the function on each copy.

    That takes the weights far past L2, and spreads the cost of a dispatch.
    """
    with mock.patch.dict(os.environ, JAX_FP8_CUDA=choice):
        lowered = jax.jit(lambda copies: [function(*each) for each in copies]).lower(copies)
    run = lowered.compile()
    return lambda: run(copies)


def speeds(cases: Mapping[str, Timed], copies: int) -> dict[str, str]:
    """The microseconds of "bf16", and each other case's speed over that."""
    seconds = interleaved({name: _queued(case) for name, case in cases.items()}, ROUNDS)
    cells = {name: f"{seconds['bf16'] / each:.2f}" for name, each in seconds.items()}
    return cells | {"bf16": f"{seconds['bf16'] / copies / _QUEUED * 1e6:.1f}"}


def _queued(case: Timed) -> Timed:
    """The GPU runs one call while Python dispatches the next."""
    return lambda: [case() for _ in range(_QUEUED)][-1]
