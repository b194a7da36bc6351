"""A page of lines and tables, for a terminal or a notebook."""

import html
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    cells: Sequence[str]
    # Lines that go under it.
    notes: list[str]


class Table(NamedTuple):
    """One with no rows is left out."""

    headings: Sequence[str]
    rows: Sequence[Row]


def as_text(page: Sequence[str | Table]) -> str:
    lines: list[str] = []
    for part in page:
        if isinstance(part, str):
            lines += _wrapped(part, "  ")
        elif part.rows:
            lines += ["", *_table_lines(part)]
    return "\n".join(lines)


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, shutil.get_terminal_size().columns, subsequent_indent=indent)


def _table_lines(table: Table) -> list[str]:
    rows = [Row(table.headings, []), *table.rows]
    widths = [max(map(len, column)) for column in zip(*(row.cells for row in rows), strict=True)]
    indent, lines = " " * (widths[0] + 4), []
    for cells, notes in rows:
        for text in "  ".join(map(str.ljust, cells, widths)), *(indent + note for note in notes):
            lines += _wrapped(text, indent + "  ")
    return lines


def as_html(page: Sequence[str | Table]) -> str:
    return "".join(
        f"<p>{html.escape(part)}</p>" if isinstance(part, str) else _table_html(part)
        for part in page
    )


def _table_html(table: Table) -> str:
    if not table.rows:
        return ""
    head = "".join(f"<th>{heading}</th>" for heading in table.headings)
    body = ""
    for cells, notes in table.rows:
        texts = [*map(html.escape, cells), "<br>".join(map(html.escape, notes))]
        body += "<tr>" + "".join(f"<td>{text}</td>" for text in texts) + "</tr>"
    return f"<table><tr>{head}</tr>{body}</table>"
