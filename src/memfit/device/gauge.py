"""The memory between marks, in one run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch

from memfit import _torch
from memfit._torch import profiler_events
from memfit.device.backends import backend_of

PIECE_BYTES, SPARE_BYTES = 2**23, 2**26


class Gauge:
    """On the CPU this is a profiler, so its thread may have no other."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stack = device, contextlib.ExitStack()
        self._sizes: list[int] = []
        self._window: PeakWindow | None = None
        self.readings: list[tuple[int, int]] = []
        """After the run, for each mark: the most bytes since the one before, and the bytes left."""

    def __enter__(self) -> Self:
        backend = backend_of(self._device)
        if not backend.is_host:
            window = self._stack.enter_context(PeakWindow(self._device))
            self._start = self._last = Stats(self._device)
            has_events = backend.reports_to_the_profiler and self._start.allocated
            if window.is_fresh or not has_events or profiler_events.profiler_is_running():
                self._window = window
                return self
        self._sizes = self._stack.enter_context(profiler_events.allocations(not backend.is_host))
        return self

    def mark(self) -> None:
        if self._window is None:
            with _torch.profiler_range(profiler_events.ALLOCATION_MARK):
                return
        before, now = self._last, Stats(self._device)
        highest = now.peak
        if not self._window.is_fresh:  # all that was allocated may have been held at once
            highest = min(highest, before.current + now.allocated - before.allocated)
        self.readings.append((highest - self._start.current, now.current - self._start.current))
        self._last = now
        self._window.restart()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
        level = highest = 0
        for size in self._sizes:
            level += size
            highest = max(highest, level)
            if not size:
                self.readings.append((highest, level))
                highest = level


class PeakWindow:
    """Borrows an accelerator's peak statistic, which is the user's too.

    torch can reset it but not set it. So on exit it is raised again, by holding cached blocks for a
    moment. Where the cache has too few for that, it is left alone.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._owed = device, 0
        self.is_fresh = False
        """Whether the statistic shows nothing from before the last restart."""

    def __enter__(self) -> Self:
        self.restart()
        return self

    def restart(self) -> None:
        stats = Stats(self._device)
        within_reach = stats.reserved + SPARE_BYTES
        # cudaMallocAsync keeps no totals and tells no profiler, so there is no other way.
        self.is_fresh = stats.peak <= within_reach or not stats.allocated
        if self.is_fresh and stats.current < stats.peak:
            self._owed = max(self._owed, min(stats.peak, within_reach))
            torch.accelerator.reset_peak_memory_stats(self._device)

    def __exit__(self, *_: object) -> None:
        owed, self._owed = self._owed, 0
        if owed:
            _raise_peak(self._device, owed)


@contextlib.contextmanager
def keeping_the_peak(device: torch.device) -> Iterator[None]:
    """For a block that is allocated only to be cached, and is no part of what the user holds."""
    before = Stats(device).peak
    yield
    if Stats(device).peak > before:
        torch.accelerator.reset_peak_memory_stats(device)
        _raise_peak(device, before)


def _raise_peak(device: torch.device, nbytes: int) -> None:
    if Stats(device).peak >= nbytes:
        return
    held, exact = [], backend_of(device).unsplit_bytes
    with contextlib.suppress(torch.OutOfMemoryError), _torch.without_dispatch_modes():
        while (gap := nbytes - Stats(device).current) > 0:
            # A large request may get more than it asks for, so end with small ones.
            sizes = [PIECE_BYTES] * (gap // (PIECE_BYTES + exact)) or [min(gap, exact)]
            held += [torch.UntypedStorage(size, device=device) for size in sizes]


class Stats:
    """Of an accelerator's bytes, read without a wait. All are 0 if its allocator keeps none."""

    __slots__ = ("allocated", "current", "peak", "reserved")

    def __init__(self, device: torch.device) -> None:
        self.current = self.peak = self.allocated = self.reserved = 0
        if stats := backend_of(device).memory_stats(device):
            used = stats["allocated_bytes"]["all"]
            self.current, self.allocated = used["current"], used["allocated"]
            self.peak = max(used["peak"], self.current)  # cudaMallocAsync's starts again from 0
            self.reserved = stats["reserved_bytes"]["all"]["current"]
