"""Reading what people type on the command line."""

from __future__ import annotations

import re

import torch

from memfit.errors import MemfitError
from memfit.text import first_line


class UsageError(MemfitError):
    """Shown as one message, without a traceback."""


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*", text.strip())
    if not all(size.isascii() and size.isdigit() and 0 < int(size[:12]) < 2**31 for size in sizes):
        raise UsageError(
            f"--input {text!r} is not a shape. Give positive sizes with x between them, "
            "batch first, such as --input 16x3x224x224."
        )
    return tuple(map(int, sizes))


def parse_budget(text: str) -> int | float | str:
    """A bare number means what it would in Python: 0.25 is a share, and 5000000 is bytes."""
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def parse_device(text: str | None) -> torch.device:
    try:
        device = torch.device(text or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(
            f"--device {text!r} can't be used ({first_line(error)}). Try --device cpu."
        ) from error
    return device
