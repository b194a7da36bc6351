"""What a walk writes down for `explain`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_fp8._src.primitives.kernel import KernelOp


@dataclass(frozen=True)
class DotReport:
    """One dot. Pairs are (lhs, rhs), and `reason` is empty if there is nothing to change."""

    name: str
    source: str
    shapes: tuple[tuple[int, ...], ...]
    formats: tuple[str, ...]
    fused: bool = False
    reason: str = ""
    scales: tuple[str | None, ...] = (None, None)
    epilogue: tuple[str, ...] = ()
    kernel: str | None = None
    # Over every step of the loops around it.
    multiply_adds: int = 0
    # On a GPU: whether FP8 tensor cores multiply it, and the kernels that `tune` would try.
    fp8_cores: bool = False
    candidates: tuple[str, ...] = ()
    # On a CPU with bf16 instructions: whether only its f32 activations keep it from their speed.
    faster_in_bf16: bool = False


@dataclass(frozen=True)
class Widening:
    """A step that widens a whole cache, or a whole Fp8Array in order to write to it."""

    source: str
    shape: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        return f"{place_of(self.source)} widens all of {list(self.shape)}: {self.reason}"


@dataclass(frozen=True)
class UnfusedAttention:
    """Attention that keeps its scores in memory, and reads every key."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{place_of(self.source)} has attention that is not fused: {self.reason}"


class Runner(NamedTuple):
    """The fields of a `DotReport` that depend on the device."""

    kernel: str | None
    reason: str = ""
    fp8_cores: bool = False
    candidates: tuple[str, ...] = ()
    faster_in_bf16: bool = False


@dataclass(frozen=True)
class Ledger:
    # Says what would run an op on its arguments.
    runner_of: Callable[[KernelOp, Any], Runner]
    dots: list[DotReport] = field(default_factory=list)
    widenings: list[Widening] = field(default_factory=list)
    unfused_attention: list[UnfusedAttention] = field(default_factory=list)


def place_of(source: str) -> str:
    return os.path.basename(source.split(" (")[0])
