"""What a search is after."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memfit.utils._numba import compiled

TIME_PRICE = 0.03
"""When memory is the aim, one more plain step of time must still save this share of the peak."""


class Goal(NamedTuple):
    """The fastest plan within `budget`, or else the smallest. So 0 asks for the smallest."""

    budget: float
    spare_seconds: float
    """The most time that a plan may add."""
    plain_seconds: float
    first_call: bool = False
    """Whether the peak must also cover a first call, which refills the plan (see `schedule`)."""


@compiled
def rank(goal: Goal, peak: float, seconds: float) -> float:
    """Lower is better. Plans that fit rank below zero."""
    if seconds > goal.spare_seconds:
        return np.inf
    if peak <= goal.budget:
        return -1 / (1 + seconds / goal.plain_seconds)
    return peak * (1 + TIME_PRICE * seconds / goal.plain_seconds)
