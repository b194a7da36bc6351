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


def plot_sweeps(path: Path) -> None:
    sweeps = list(tables("sweep.*"))
    rows = -(-len(sweeps) // 2)
    figure = Figure(figsize=(10, 3.3 * rows), layout="constrained")
    for i, table in enumerate(sweeps):
        panel = figure.add_subplot(rows, 2, i + 1)
        counts, *columns = zip(*table["rows"], strict=True)
        for name, times in zip(table["headings"][1:], columns, strict=True):
            panel.loglog(counts, times, "-" if name.startswith("jax_fp8") else "--", label=name)
        panel.set_title("{title}\n{machine}".format_map(table), fontsize="medium")
        panel.set_xticks([4**i for i in range(6)], [str(4**i) for i in range(6)])
        panel.grid(alpha=0.3)
    figure.supxlabel("Rows of bf16 activations; lower is faster", fontsize="medium")
    figure.axes[0].legend(fontsize="x-small")
    figure.savefig(path, dpi=85)


def main() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    plot_sweeps(ROOT / "docs/sweep.png")


if __name__ == "__main__":
    main()
