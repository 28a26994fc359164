"""A timeline: a step's memory by kind, with one entry for each op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from memfit.runner.breakdown import STEP_KINDS as STEP_KINDS


@dataclass(frozen=True)
class TimelineEntry:
    """The most memory during one op."""

    phase: str
    """One of "forward", "loss", "backward", "recompute" and "optimizer"."""
    module: str
    op: str
    breakdown: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.breakdown.values())


def peak_of(timeline: Sequence[TimelineEntry]) -> TimelineEntry:
    nothing = TimelineEntry("forward", "", "", dict.fromkeys(STEP_KINDS, 0))
    return max(timeline, key=lambda entry: entry.bytes, default=nothing)
