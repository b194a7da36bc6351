"""What `explain` returns."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from jax_fp8._src.core.tables import Row, Table, as_html, as_text
from jax_fp8._src.cuda_tuning.forecast import is_on_fp8_cores
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.rewrite.ledger import DotReport, UnfusedAttention, Widening, place_of


@dataclass(frozen=True)
class WeightReport:
    """An operand of products, or a table.

    `reason` says why it is wide. It is empty for FP8, and for a weight that the recipe quantizes.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    nbytes: int
    reason: str


@dataclass(frozen=True)
class HeavyStep:
    """Work that is not a dot, and so stays in XLA. Only a convolution's is counted."""

    primitive: str
    source: str
    multiply_adds: int | None


@dataclass(frozen=True)
class CacheCopy:
    """A step that copies a whole cache, in FP8."""

    source: str
    shape: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        return f"{place_of(self.source)} copies all of {list(self.shape)}: {self.reason}"


T = TypeVar("T", DotReport, WeightReport)


@dataclass(frozen=True, repr=False)
class Report:
    dots: tuple[DotReport, ...]
    widenings: tuple[Widening, ...] = ()
    weights: tuple[WeightReport, ...] = ()
    heavy_steps: tuple[HeavyStep, ...] = ()
    # Whether a loop's length is known only as it runs, and so was counted as one.
    has_while: bool = False
    # The GPU that it describes, if any.
    device: str | None = None
    unfused_attention: tuple[UnfusedAttention, ...] = ()
    copies: tuple[CacheCopy, ...] = ()

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def parameters(self) -> int:
        return sum(counted_size(weight.shape) for weight in self.weights)

    @property
    def multiply_adds(self) -> int:
        in_dots = sum(dot.multiply_adds for dot in self.dots)
        return in_dots + sum(step.multiply_adds or 0 for step in self.heavy_steps)

    @property
    def fp8_share(self) -> float:
        """Of the parameters."""
        in_fp8 = sum(counted_size(weight.shape) for weight in self.weights if not weight.reason)
        return in_fp8 / max(self.parameters, 1)

    @property
    def kernel_share(self) -> float:
        """Of the multiply-adds."""
        return self._share_of(dot for dot in self.dots if dot.kernel)

    @property
    def fp8_core_share(self) -> float:
        """Of the multiply-adds."""
        return self._share_of(dot for dot in self.dots if dot.fp8_cores)

    def _share_of(self, steps: Iterable[DotReport | HeavyStep]) -> float:
        return sum(step.multiply_adds or 0 for step in steps) / max(self.multiply_adds, 1)

    def _totals(self) -> list[str]:
        fused = [dot for dot in self.dots if dot.fused]
        parameters, count = (
            _count(n).replace(" ", "") for n in (self.parameters, self.multiply_adds)
        )
        work = f"{_percent(self.kernel_share)} of {count} multiply-adds are on the kernels"
        if any(dot.kernel is None for dot in fused):
            in_xla = self._share_of(dot for dot in fused if dot.kernel is None)
            work += f", and {_percent(in_xla)} are FP8 products in XLA"
        if self.has_while:
            work += ", counting each while loop as one step"
        return [
            f"{_percent(self.fp8_share)} of {parameters} parameters are in FP8",
            work,
            *([self._on_gpu()] if self.device else []),
            f"{len(fused)} of {len(self.dots)} dots fused"
            + (", but not all attention" if self.unfused_attention else ""),
            *self._on_bf16(),
        ]

    def _on_bf16(self) -> list[str]:
        share = self._share_of(dot for dot in self.dots if dot.faster_in_bf16)
        line = f"{_percent(share)} of the work would be faster on this CPU with bf16 activations"
        return [line] if share else []

    def _on_gpu(self) -> str:
        line = f"On {self.device}, {_percent(self.fp8_core_share)} use FP8 tensor cores"
        others = [dot for dot in self.dots if not dot.fp8_cores]
        added = self._share_of(dot for dot in others if any(map(is_on_fp8_cores, dot.candidates)))
        tried = self._share_of(dot for dot in self.dots if dot.candidates)
        if tried:
            line += f"; `tune` would try kernels on {_percent(tried)}"
        return f"{line}, and could add {_percent(added)} to those cores" if added else line

    def _dot_table(self) -> Table:
        rows = []
        for name, dots in _alike(self.dots, "name"):
            dot = dots[0]
            scales = zip(("lhs", "rhs"), dot.scales, strict=True)
            notes = {
                "kernel": (dot.kernel or "XLA")
                + (", on FP8 tensor cores" if dot.fp8_cores else ""),
                "name": name,
                "scales": "; ".join(f"{side} {scale}" for side, scale in scales if scale),
                "epilogue": " ".join(dot.epilogue),
                "note" if dot.fused else "not fused": dot.reason,
            }
            operands = " x ".join(map(_array, dot.formats, dot.shapes))
            share = _percent(self._share_of(dots))
            cells = [str(len(dots)), place_of(dot.source), operands, share]
            rows.append(Row(cells, [f"{label}: {text}" for label, text in notes.items() if text]))
        return Table(("#", "dot", "operands", "work"), rows)

    def _weight_table(self) -> Table:
        groups = _alike([weight for weight in self.weights if weight.reason], "path")
        groups.sort(key=lambda group: -len(group[1]) * group[1][0].nbytes)
        # Each reason is given once, under the last of its weights.
        by_reason: dict[str, list[Row]] = {}
        for path, weights in groups:
            weight, size = weights[0], f"{_count(len(weights) * weights[0].nbytes)}B"
            cells = [str(len(weights)), path, _array(weight.format, weight.shape), size]
            by_reason.setdefault(weight.reason, []).append(Row(cells, []))
        for reason, rows in by_reason.items():
            rows[-1].notes.append(reason if len(rows) == 1 else f"each of these: {reason}")
        all_rows = [row for rows in by_reason.values() for row in rows]
        return Table(("#", "wide weight", "array", "size"), all_rows)

    def _heavy_table(self) -> Table:
        groups: dict[tuple[str, str], list[HeavyStep]] = {}
        for step in self.heavy_steps:
            groups.setdefault((step.primitive, place_of(step.source)), []).append(step)
        rows = []
        for key, steps in groups.items():
            is_counted = steps[0].multiply_adds is not None
            share = _percent(self._share_of(steps)) if is_counted else "not counted"
            rows.append(Row([str(len(steps)), *key, share], []))
        return Table(("#", "left to XLA", "at", "work"), rows)

    def _page(self) -> list[str | Table]:
        costs = dict.fromkeys(map(str, (*self.unfused_attention, *self.widenings, *self.copies)))
        tables = self._dot_table(), self._weight_table(), self._heavy_table()
        return [*self._totals(), *tables, *costs]

    def __repr__(self) -> str:
        return as_text(self._page())

    def _repr_html_(self) -> str:
        return as_html(self._page())


def _alike(entries: Sequence[T], field: str) -> list[tuple[str, list[T]]]:
    """Layers that differ only by the numbers in a name share a row."""
    groups: dict[T, list[T]] = {}
    for entry in entries:
        starred: dict[str, Any] = {field: re.sub(r"\d+", "*", getattr(entry, field))}
        groups.setdefault(dataclasses.replace(entry, **starred), []).append(entry)
    named = []
    for key, group in groups.items():
        names = {getattr(entry, field) for entry in group}
        named.append((names.pop() if len(names) == 1 else getattr(key, field), group))
    return named


def _array(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _percent(share: float) -> str:
    """Never rounded to none or to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 1 else f"{share:.0%}"


def _count(number: int) -> str:
    """To three digits, with a metric prefix for a unit to follow."""
    rounded = float(f"{number:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, 5)
    return f"{rounded / 1000**power:g} {('', *'kMGTP')[power]}"
