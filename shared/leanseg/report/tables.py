"""Format rows of named values as CSV, aligned text and Markdown."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..io import write_atomically

Rows = Sequence[Mapping[str, Any]]


def write_csv(path: Path, rows: Rows) -> None:
    """Write UTF-8 CSV with a byte-order mark for Excel. Text that would be a formula gets a leading apostrophe."""

    def format_cell(value: Any) -> Any:
        if isinstance(value, str):
            return (
                f"'{value}"
                if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
                else value
            )
        return ("" if math.isnan(value) else round(value, 6)) if isinstance(value, float) else value

    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", newline="", encoding="utf-8-sig", errors="replace") as stream,
    ):
        writer = csv.DictWriter(stream, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: format_cell(value) for name, value in row.items()} for row in rows)


def _format_cells(rows: Rows) -> list[list[str]]:
    def format_value(value: Any) -> str:
        return ("-" if math.isnan(value) else f"{value:.3f}") if isinstance(value, float) else str(value)

    return [list(rows[0]), *([format_value(value) for value in row.values()] for row in rows)]


def format_text_table(rows: Rows) -> str:
    """Return the rows in aligned columns, with three decimals."""
    cells = _format_cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if isinstance(value, str) else str.rjust for value in rows[0].values()]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip()
        for line in cells
    )


def escape_markdown(text: str) -> str:
    """Return ``text`` on one line, with Markdown and HTML syntax escaped."""
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))


def format_markdown_table(rows: Rows) -> str:
    """Return the rows as a Markdown table, with three decimals."""
    header, *body = ([escape_markdown(cell) for cell in line] for line in _format_cells(rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body))
