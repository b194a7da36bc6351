"""Interleaved timing."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

# Each case cycles through this much weight, several times the largest last-level cache in use.
ROTATED_BYTES = 512 << 20
# Idle threads of XLA and of OpenMP spin for a while, and would slow whoever runs next.
_SETTLE_SECONDS = 0.02
_SAMPLE_SECONDS = 0.03

Name = TypeVar("Name")


def interleaved(
    cases: Mapping[Name, Callable[[], object]],
    rounds: int = 7,
    patience: float = 3,
    summary: Callable[[list[float]], float] = statistics.median,
    sample_seconds: float = _SAMPLE_SECONDS,
    settle_seconds: float = _SETTLE_SECONDS,
) -> dict[Name, float]:
    """Seconds a call. Cases take turns, so a noisy machine slows them all alike.

    A slow case drops out once its samples add up to `patience` seconds.
    """

    def sample(case: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(case())
        return (time.perf_counter() - start) / repeats

    repeats, samples = {}, {}
    for name, case in cases.items():
        sample(case, 1)
        samples[name] = [sample(case, 1)]
        repeats[name] = max(1, int(sample_seconds / samples[name][0]))
    for turn in range(rounds):
        for name, case in cases.items():
            if turn == 0 or sum(samples[name]) < patience:
                time.sleep(settle_seconds)
                samples[name].append(sample(case, repeats[name]))
    return {name: summary(values[1:]) for name, values in samples.items()}


def rotated(weight: Any, copy: Callable[[Any], Any]) -> Iterator[Any]:
    """Copies of `weight` in turn, without end, so that each comes from memory."""
    count = min(-(-ROTATED_BYTES // weight.nbytes), 256)
    return itertools.cycle([copy(weight) for _ in range(count)])


def copy_jax(tree: Any) -> Any:
    return jax.block_until_ready(jax.tree.map(lambda leaf: leaf.copy(), tree))
