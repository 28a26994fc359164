"""Measuring a routine's memory, on a few of the parts of each segment.

Parts of one size take the same memory, so of 100 samples in slices of 8 only three slices run: the
first, which allocates the results, one more of 8, and the last of 4.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from memfit.device.gauge import Gauge
from memfit.inference.program import ProgramOp
from memfit.inference.routine import AfterOp, Observer, Routine, observed_by


class _Marker(Observer):
    is_dry_run = True

    def __init__(self, gauge: Gauge, abridges: bool) -> None:
        self._gauge, self.abridges = gauge, abridges
        self.ended: list[ProgramOp | None] = []
        """For each mark, the op that ends there."""

    def starts(self, op: ProgramOp) -> None:
        self._gauge.mark()
        self.ended.append(None)

    def ends(self, op: ProgramOp) -> None:
        self._gauge.mark()
        self.ended.append(op)


def dry_run(
    routine: Routine, inputs: Sequence[Any], device: torch.device, after_op: AfterOp
) -> tuple[int, dict[tuple[int, float], int]]:
    """The peak, and the workspaces by each op's origin and share."""
    # An op may turn down the zeros that stand for the other parts.
    with contextlib.suppress(RuntimeError, IndexError):
        return _measure(routine, inputs, device, after_op, abridges=True)
    return _measure(routine, inputs, device, after_op, abridges=False)


def _measure(
    routine: Routine, inputs: Sequence[Any], device: torch.device, after_op: AfterOp, abridges: bool
) -> tuple[int, dict[tuple[int, float], int]]:
    with Gauge(device) as gauge, observed_by(marker := _Marker(gauge, abridges)):
        routine(inputs, after_op)
    workspaces: dict[tuple[int, float], int] = {}
    for op, (highest, left) in zip(marker.ended, gauge.readings, strict=True):
        if op and op.origin >= 0:
            key = op.origin, op.share
            workspaces[key] = max(workspaces.get(key, 0), highest - left)
    return max((highest for highest, _ in gauge.readings), default=0), workspaces
