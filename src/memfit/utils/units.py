"""Sizes in bytes, read from and written as text."""

from __future__ import annotations

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)")
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def parse_bytes(text: str) -> int | None:
    """The bytes in a text such as "6GiB" or "1.5 gb", or None if it is not a size."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match[2] not in _UNITS:
        return None
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_bytes(count: int) -> str:
    """A short text for people, such as "1.5 GiB"."""
    for power, prefix in ((4, "T"), (3, "G"), (2, "M"), (1, "K")):
        if count >= 1024**power:
            return f"{count / 1024**power:.{2 if power > 2 else 1}f} {prefix}iB"
    return f"{count} B"
