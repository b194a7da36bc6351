"""What `load` will read, worked out from the headers alone so that errors come early."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_fp8._src.checkpoints import patterns, published, refusals, saved_format
from jax_fp8._src.checkpoints.container import Header
from jax_fp8._src.checkpoints.entries import Entry, Scaled
from jax_fp8._src.checkpoints.layouts import SCALE_ORDERS, checked_uneven_block
from jax_fp8._src.checkpoints.patterns import Names
from jax_fp8._src.checkpoints.published import Overrides
from jax_fp8._src.checkpoints.refusals import Refused


@dataclass(frozen=True)
class Selection:
    include: Names | None
    exclude: Names | None
    raw: Names | bool


def checked_overrides(blocks: Any, scale_order: Any, ignore_metadata: Any) -> Overrides:
    for argument, given in ("blocks", blocks), ("scale_order", scale_order):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{argument} must be a dict with names for keys; got {given!r}")
        patterns.as_list(given or (), argument)
    for order in (scale_order or {}).values():
        if order not in SCALE_ORDERS:
            raise ValueError(f"a scale_order must be one of {SCALE_ORDERS}; got {order!r}")
    return Overrides(
        {name: checked_uneven_block(block) for name, block in (blocks or {}).items()},
        scale_order or {},
        patterns.as_list(ignore_metadata or (), "ignore_metadata"),
    )


def plan(
    headers: Sequence[Header], folder: Path, selection: Selection, overrides: Overrides
) -> dict[str, Entry]:
    entries: Mapping[str, Entry | Refused]
    if selection.raw is True:
        entries = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    else:
        entries = _arrays(headers, folder, overrides)

    wanted = set(entries)
    if selection.include is not None:
        wanted = patterns.selected(selection.include, entries, "include")
    if selection.exclude is not None:
        wanted -= patterns.selected(selection.exclude, entries, "exclude")
    raw = set()
    if not isinstance(selection.raw, bool):
        raw = patterns.selected(selection.raw, entries, "raw")

    chosen: dict[str, Entry] = {}
    refused: dict[str, Refused] = {}
    for name, entry in entries.items():
        if name not in wanted:
            continue
        if name in raw and isinstance(entry, Scaled | Refused):
            chosen |= {tensor.name: tensor for tensor in entry.stored}
        elif isinstance(entry, Refused):
            refused[name] = entry
        else:
            chosen[name] = entry
    if refused:
        raise ValueError(refusals.explain(refused, entries))
    return chosen


def _arrays(
    headers: Sequence[Header], folder: Path, overrides: Overrides
) -> dict[str, Entry | Refused]:
    entries: dict[str, Entry | Refused] = {}
    foreign = []
    for header in headers:
        if saved_format.holds_tree(header) and len(headers) > 1:
            raise ValueError(f"{header.file} holds a whole tree; load that file alone")
        if saved_format.VERSION_KEY in header.metadata:
            entries |= saved_format.plan(header)
        else:
            foreign.append(header)
    if foreign:
        return entries | published.plan(foreign, folder, overrides)
    if overrides.blocks or overrides.scale_order:
        raise ValueError(
            f"{headers[0].file} was written by save, and records its own blocks; "
            "pass neither blocks nor scale_order"
        )
    return entries
