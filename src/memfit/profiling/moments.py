"""What a timeline consists of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

STEP_KINDS = ("gradients", "activations", "activation_gradients", "workspace")


@dataclass(frozen=True)
class Moment:
    """The most memory during one op."""

    phase: str
    """One of "forward", "loss", "backward", "recompute" and "optimizer"."""
    module: str
    op: str
    breakdown: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.breakdown.values())


def peak_of(timeline: Sequence[Moment]) -> Moment:
    nothing = Moment("forward", "", "", dict.fromkeys(STEP_KINDS, 0))
    return max(timeline, key=lambda moment: moment.bytes, default=nothing)
