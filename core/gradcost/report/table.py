"""Columns of text for a terminal."""

import re
from collections import defaultdict
from collections.abc import Sequence


def table(
    header: Sequence[str], alignment: str, rows: Sequence[Sequence[str]], widest: int = 60
) -> str:
    if not rows:
        return ""
    columns = [_cells(column, widest) for column in zip(header, *rows, strict=True)]
    cells = [list(row) for row in zip(*columns, strict=True)]
    for row in cells[1:]:
        row[0] = f"  {row[0]}"
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def _cells(column: Sequence[str], widest: int) -> list[str]:
    """Paths that end alike, such as an encoder's and a decoder's, also show where they part."""
    endings: dict[str, set[str]] = defaultdict(set)
    for text in column:
        endings[text[3 - widest :]].add(text)

    def cell(text: str) -> str:
        if len(text) <= widest:
            return text
        alike = zip(*(own.split(".") for own in endings[text[3 - widest :]]), strict=False)
        place = next((index for index, parts in enumerate(alike) if len(set(parts)) > 1), None)
        start = "" if place is None else text.split(".")[place][: widest // 3]
        return f"{start}...{text[3 + len(start) - widest :]}"

    return [inert(cell(text)) for text in column]


def inert(text: str) -> str:
    """Names come from users' code and specs, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def shortened(text: str, longest: int = 100) -> str:
    """Keeps the start, as code needs. A cell keeps the end, as a path needs."""
    return text if len(text) <= longest else f"{text[: longest - 3]}..."
