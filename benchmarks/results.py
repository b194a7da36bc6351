"""Prints each benchmark's tables, and keeps them in a file for the machine that they are from."""

import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cpuinfo
import jax
import psutil

from jax_fp8 import _native

FOLDER = Path(__file__).with_name("results")


def machine_name() -> str:
    """Clouds give many generations one brand, so the family and the model are part of the name."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = cpuinfo.get_cpu_info()
    brand = re.sub(r"\(\w+\)| CPU| Processor| @.*", "", info.get("brand_raw", platform.machine()))
    return f"{brand}, family {info['family']} model {info['model']}" if "model" in info else brand


def _cell(x: object) -> str:
    if not isinstance(x, float):
        return str(x)
    if x >= 1000:
        return f"{x:.0f}"
    return f"{x:.2f}" if 0.1 <= x < 10 else f"{x:.3g}"


def as_markdown(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *([*map(_cell, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(
    name: str,
    title: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    machine: str | None = None,
) -> None:
    """The table replaces any earlier one of its name. An estimate names its `machine` itself."""
    setting = f"jax {jax.__version__}"
    if machine is None and jax.default_backend() == "cpu":
        setting = f"{psutil.cpu_count()} cores, level {_native.cpu_level()}, {setting}"
    machine = machine or machine_name()
    print(f"\n{title}\n({machine}; {setting})\n\n{as_markdown(headings, rows)}", flush=True)

    path = FOLDER / (re.sub(r"\W+", "-", machine.lower()) + ".json")
    saved: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    short = [[float(f"{x:.4g}") if isinstance(x, float) else x for x in row] for row in rows]
    table = {"title": title, "setting": setting, "headings": list(headings), "rows": short}
    tables = dict(sorted({**saved.get("tables", {}), name: table}.items()))
    text = json.dumps({"machine": machine, "tables": tables}, indent=1, ensure_ascii=False)
    FOLDER.mkdir(exist_ok=True)
    # A row a line, so that a change of one figure is a change of one line.
    path.write_text(re.sub(r"\n {5}|\n {4}(?=\])", "", text) + "\n", "utf-8")
