"""What `explain` returns."""

import dataclasses
import html
import os
import re
import shutil
import textwrap
from collections import Counter
from dataclasses import dataclass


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


@dataclass(frozen=True)
class Widening:
    """A step that widens a whole cache, or a whole Fp8Array in order to write to it."""

    source: str
    shape: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        place = os.path.basename(self.source.split(" (")[0])
        return f"{place} widens all of {list(self.shape)}: {self.reason}"


_HEADINGS = ("#", "dot", "operands", "kernel")


def _cells(dot: DotReport, count: int) -> tuple[list[str], list[str]]:
    """A row, and the notes under it."""
    place = os.path.basename(dot.source.split(" (")[0])
    operands = " x ".join(
        f"{dtype}[{','.join(map(str, shape))}]"
        for dtype, shape in zip(dot.formats, dot.shapes, strict=True)
    )
    scales = [f"{side} {s}" for side, s in zip(("lhs", "rhs"), dot.scales, strict=True) if s]
    notes = {
        "name": dot.name,
        "scales": "; ".join(scales),
        "epilogue": " ".join(dot.epilogue),
        "note" if dot.fused else "not fused": dot.reason,
    }
    row = [str(count), place, operands, dot.kernel or "XLA"]
    return row, [f"{label}: {text}" for label, text in notes.items() if text]


@dataclass(frozen=True, repr=False)
class Report:
    dots: tuple[DotReport, ...]
    widenings: tuple[Widening, ...] = ()

    def _summary(self) -> str:
        return f"{sum(dot.fused for dot in self.dots)} of {len(self.dots)} dots fused"

    def _rows(self) -> list[tuple[list[str], list[str]]]:
        """Layers that differ only by a number in their name share a row."""
        keys = [dataclasses.replace(dot, name=re.sub(r"\d+", "*", dot.name)) for dot in self.dots]
        names: dict[DotReport, set[str]] = {}
        for key, dot in zip(keys, self.dots, strict=True):
            names.setdefault(key, set()).add(dot.name)
        return [
            _cells(
                key if len(names[key]) > 1 else dataclasses.replace(key, name=min(names[key])),
                count,
            )
            for key, count in Counter(keys).items()
        ]

    def __repr__(self) -> str:
        rows = [(list(_HEADINGS), []), *self._rows()]
        widths = [max(len(row[i]) for row, _ in rows) for i in range(len(_HEADINGS))]
        indent = " " * (widths[0] + 4)
        wrap = textwrap.TextWrapper(
            shutil.get_terminal_size().columns, subsequent_indent=indent + "  "
        ).wrap
        lines = [self._summary()]
        for row, notes in rows if self.dots else ():
            lines += wrap("  ".join(map(str.ljust, row, widths)))
            lines += [line for note in notes for line in wrap(indent + note)]
        lines += [line for each in dict.fromkeys(self.widenings) for line in wrap(str(each))]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{heading}</th>" for heading in (*_HEADINGS, "details"))
        body = "".join(
            "<tr>"
            + "".join(f"<td>{html.escape(cell)}</td>" for cell in row)
            + f"<td>{'<br>'.join(map(html.escape, notes))}</td></tr>"
            for row, notes in self._rows()
        )
        notes = "".join(f"<p>{html.escape(str(x))}</p>" for x in dict.fromkeys(self.widenings))
        return f"<table><caption>{self._summary()}</caption><tr>{head}</tr>{body}</table>{notes}"
