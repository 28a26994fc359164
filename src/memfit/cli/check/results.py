"""How a check ends."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import memfit
from memfit.utils.text import first_line

Figures = dict[str, int | float | None]


class FailedError(Exception):
    """A check has found something wrong."""


class SkippedError(Exception):
    """A check can tell nothing on this device."""


class Finding(NamedTuple):
    """What a check that has passed returns."""

    detail: str
    figures: Figures


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    figures: Figures = field(default_factory=dict)


def outcome_of(name: str, check: Callable[[], Finding]) -> Outcome:
    try:
        return Outcome(name, "pass", *check())
    except SkippedError as reason:
        return Outcome(name, "skip", str(reason))
    except FailedError as cause:
        return Outcome(name, "fail", str(cause))
    except Exception as error:
        return Outcome(name, "fail", f"{first_line(error)} (at {_place_of(error)})")


def _place_of(error: Exception) -> str:
    """The last line of memfit that ran, without the user's own folders."""
    package = Path(memfit.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    return f"{Path(last.filename).relative_to(package.parent).as_posix()}:{last.lineno}"
