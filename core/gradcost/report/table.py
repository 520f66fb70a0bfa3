"""Columns of text for a terminal."""

import re
from collections.abc import Sequence


def table(
    header: Sequence[str], alignment: str, rows: Sequence[Sequence[str]], widest: int = 60
) -> str:
    if not rows:
        return ""
    cells = [[_cell(text, widest) for text in row] for row in (header, *rows)]
    for row in cells[1:]:
        row[0] = f"  {row[0]}"
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def _cell(text: str, widest: int) -> str:
    return inert(text if len(text) <= widest else f"...{text[3 - widest :]}")


def inert(text: str) -> str:
    """Names come from users' code and specs, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def shortened(text: str, longest: int = 100) -> str:
    """Keeps the start, as code needs. A cell keeps the end, as a path needs."""
    return text if len(text) <= longest else f"{text[: longest - 3]}..."
