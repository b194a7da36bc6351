"""Writes the manual's tables and plots from benchmarks/results/: `make docs`.

A page asks for the tables whose names match a pattern by these two lines, and gets them between:

    <!-- results: gemm.* -->
    <!-- end -->
"""

import fnmatch
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import FOLDER, as_markdown

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
_BLOCK = re.compile(r"^(<!-- results: (\S+) -->\n).*?^(?=<!-- end -->)", re.DOTALL | re.MULTILINE)


def tables(pattern: str) -> Iterator[dict[str, Any]]:
    for path in sorted(FOLDER.glob("*.json")):
        saved = json.loads(path.read_bytes())
        for name in fnmatch.filter(saved["tables"], pattern):
            yield {**saved["tables"][name], "machine": saved["machine"]}


def _captioned(table: dict[str, Any]) -> str:
    caption = "**{title}.** {machine}; {setting}.".format_map(table)
    return f"\n{caption}\n\n{as_markdown(table['headings'], table['rows'])}\n"


def with_tables(page: str) -> str:
    def filled(block: re.Match[str]) -> str:
        found = list(tables(block[2]))
        if not found:
            raise ValueError(f"no file in {FOLDER} has a table named {block[2]}")
        return block[1] + "".join(map(_captioned, found)) + "\n"

    return _BLOCK.sub(filled, page)


def plot_models(path: Path) -> None:
    """Each engine's speed in each case, as a share of the fastest one's."""
    models = list(tables("models.*"))
    figure = Figure(figsize=(9, 0.6 + 2.6 * len(models)), layout="constrained")
    for panel, table in zip(figure.subplots(len(models), squeeze=False).flat, models, strict=True):
        engines, cases = table["headings"][1:-1], [row for row in table["rows"] if row[-1]]
        rates = np.array([[x or np.nan for x in row[1:-1]] for row in cases])
        shares, width = rates / np.nanmax(rates, 1, keepdims=True), 0.8 / len(engines)
        for i, engine in enumerate(engines):
            panel.bar(np.arange(len(cases)) + i * width - 0.4, shares[:, i], width, label=engine)
        panel.set_xticks(np.arange(len(cases)) - width / 2, [row[0] for row in cases], size="small")
        panel.set_title(f"{table['title'].partition(',')[0]} on {table['machine']}", size="medium")
        panel.set_ylabel("Share of the fastest")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=85)


def main() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    plot_models(ROOT / "docs/models.png")


if __name__ == "__main__":
    main()
