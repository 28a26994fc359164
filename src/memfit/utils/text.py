"""Text for people. Names in it come from models, and may hold anything."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

_BIDI_CONTROLS = ("LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI")


def printable(text: str) -> str:
    """Spells out the characters that would act on a terminal or break a file."""
    if text.isprintable():
        return text
    return "".join(ascii(letter)[1:-1] if _acts(letter) else letter for letter in text)


def _acts(letter: str) -> bool:
    is_control = unicodedata.category(letter) in ("Cc", "Cs", "Cn", "Zl", "Zp")
    return is_control or unicodedata.bidirectional(letter) in _BIDI_CONTROLS


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """`right` lists the columns that are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells)
