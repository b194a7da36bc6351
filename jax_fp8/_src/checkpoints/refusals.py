"""Why an array cannot be loaded, and the arguments of `load` that get past it."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.patterns import summarized

_MOST_PATTERNS = 16


class Remedy(NamedTuple):
    """An argument that settles a layout, if the user knows that `condition` holds."""

    condition: str
    argument: str
    value: str  # As Python.


class LayoutError(ValueError):
    """Concerns one array only, so it is kept until the user turns out to want that array."""

    def __init__(self, cause: str, *remedies: Remedy) -> None:
        super().__init__(cause)
        self.remedies = remedies


@dataclass(frozen=True)
class Refused:
    stored: tuple[Tensor, ...]
    cause: str
    remedies: tuple[Remedy, ...] = ()


def unknown_metadata(cause: str, key: str) -> LayoutError:
    condition = "its weights are data times scale all the same"
    return LayoutError(cause, Remedy(condition, "ignore_metadata", repr([key])))


def explain(refused: Mapping[str, Refused], names: Collection[str]) -> str:
    """The first cause, and ways out that cover every array that they apply to."""
    first = refused[min(refused)]
    lines = [f"{first.cause}."]
    if len(refused) > 1:
        lines[0] += f" In all, {len(refused)} of the {len(names)} arrays cannot be loaded."
    for remedy in first.remedies:
        value = remedy.value
        if remedy.argument != "ignore_metadata":
            alike = [name for name, each in refused.items() if remedy in each.remedies]
            items = (f"{pattern!r}: {remedy.value}" for pattern in summarized(alike, names))
            value = f"{{{_joined(items)}}}"
        lines.append(f"If {remedy.condition}, pass {remedy.argument}={value}")
    if len(refused) == len(names):
        lines.append("To get the tensors as they are stored, pass raw=True")
    else:
        patterns = _joined(map(repr, summarized(refused, names)))
        lines.append(f"To get the tensors as they are stored, pass raw=[{patterns}]")
        lines.append(f"To load only the rest, pass exclude=[{patterns}]")
    return "\n".join(lines)


def _joined(items: Iterable[str]) -> str:
    shown = list(itertools.islice(items, _MOST_PATTERNS + 1))
    return ", ".join(shown if len(shown) <= _MOST_PATTERNS else [*shown[:-1], "..."])
