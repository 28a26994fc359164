"""The memory between marks, in one run."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Self

import torch

from memfit import _torch, _torch_events
from memfit.device.backends import backend_of


class Gauge:
    """On the CPU this is a profiler, so its thread may have no other."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stack = device, ExitStack()
        self.readings: list[tuple[int, int]] = []
        """After the run, for each mark: the most bytes since the one before, and the bytes left."""

    def __enter__(self) -> Self:
        if backend_of(self._device).is_host:
            self._sizes = self._stack.enter_context(_torch_events.cpu_allocations())
        else:
            self._sizes, self._totals = [], _device_totals(self._device)
        return self

    def mark(self) -> None:
        if backend_of(self._device).is_host:
            with _torch.profiler_range(_torch_events.ALLOCATION_MARK):
                return
        before, self._totals = self._totals, _device_totals(self._device)
        self._sizes += filter(
            None, (now - then for now, then in zip(self._totals, before, strict=True))
        )
        self._sizes.append(0)

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
        level = highest = 0
        for size in self._sizes:
            level += size
            highest = max(highest, level)
            if not size:
                self.readings.append((highest, level))
                highest = level


def _device_totals(device: torch.device) -> tuple[int, int]:
    """All bytes that were ever allocated, and as a negative number all that were freed.

    Taking them in this order bounds a peak. The true one would mean resetting the user's.
    """
    stats = torch.accelerator.memory_stats(device)
    return stats.get("allocated_bytes.all.allocated", 0), -stats.get("allocated_bytes.all.freed", 0)
