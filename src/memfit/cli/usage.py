"""Reading what people type on the command line."""

from __future__ import annotations

import re
import textwrap

import torch

from memfit.errors import MemfitError
from memfit.utils.text import first_line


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
    """By default the accelerator, of any type, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind, count = (
        (accelerator.type, torch.accelerator.device_count()) if accelerator else ("cpu", 0)
    )
    name = text or kind
    try:
        device = torch.device(name)
        if count and device.type == kind and (device.index or 0) >= count:
            raise RuntimeError(f"the last one is {kind}:{count - 1}")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        # torch may go on to list every backend that it has.
        cause = textwrap.shorten(first_line(error), 120, placeholder=" ...")
        others = dict.fromkeys(other for other in (kind, "cpu") if other != name)
        advice = " or ".join(f"--device {other}" for other in others or ["cpu"])
        raise UsageError(f"The device {name!r} can't be used ({cause}). Try {advice}.") from error
    return device
