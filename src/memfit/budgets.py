"""The forms that a budget takes."""

from __future__ import annotations

import math
import numbers
import re
from typing import Literal

from memfit.utils.units import parse_bytes

Budget = int | float | Literal["min", "auto"]
"""Bytes, a share of the plain peak, or a word."""

LEAST_BYTES = 1024
DEFAULT_SLOWDOWN, BUDGETED_SLOWDOWN = 1.1, 3.0
AUTO_SHARE = 0.85
"""Of free memory. The rest is for fragmentation, the loss and whatever else the process does."""
_EXAMPLES = 'Use a size such as "6GiB", a share such as 0.25 or "25%", "min" or "auto".'


def parse_budget(given: object) -> Budget:
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"budget={given!r} is not a budget. {_EXAMPLES}")
    budget = _from_text(given) if isinstance(given, str) else given
    if budget == "min":
        return "min"
    if budget == "auto":
        return "auto"
    if isinstance(budget, numbers.Integral):
        if int(budget) >= LEAST_BYTES:
            return int(budget)
        fault = f"means {budget} bytes, and the least budget is {LEAST_BYTES}"
    elif isinstance(budget, numbers.Real):
        if 0 < float(budget) <= 1:
            return float(budget)
        fault = "is read as a share of the plain peak, which must be above 0 and at most 1 (100%)"
    else:
        fault = "is neither a size nor a share"
    raise ValueError(f"budget={given!r} {fault}. {_EXAMPLES}")


def parse_memory(given: object, name: str = "memory") -> int:
    advice = 'Use a size such as "24GiB". A share, "min" and "auto" are for budget=.'
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"{name}={given!r} is not a size. {advice}")
    size = _from_text(given) if isinstance(given, str) else given
    if not isinstance(size, numbers.Real) or not 1 < float(size) < math.inf:
        raise ValueError(f"{name}={given!r} is not a size. {advice}")
    if float(size) < LEAST_BYTES:
        raise ValueError(
            f"{name}={given!r} means {size} bytes, and the least is {LEAST_BYTES}. {advice}"
        )
    return math.floor(float(size))


def _from_text(text: str) -> object:
    text = text.strip().lower()
    if percent := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text):
        return float(percent[1]) / 100
    size = parse_bytes(text)
    return text if size is None else size


def checked_flag(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"{name}={given!r} must be True or False.")
    return given
