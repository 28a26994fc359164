"""The memory between marks, in one run."""

from __future__ import annotations

import contextlib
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
        self.readings: list[tuple[int, int]] = []
        """After the run, for each mark: the most bytes since the one before, and the bytes left."""

    def __enter__(self) -> Self:
        if backend_of(self._device).is_host:
            self._sizes = self._stack.enter_context(profiler_events.cpu_allocations())
        else:
            self._window = self._stack.enter_context(PeakWindow(self._device))
            self._start = self._last = _Stats(self._device)
        return self

    def mark(self) -> None:
        if backend_of(self._device).is_host:
            with _torch.profiler_range(profiler_events.ALLOCATION_MARK):
                return
        before, now = self._last, _Stats(self._device)
        # If the peak could not be reset, all that was allocated may have been held at once.
        highest = min(now.peak, before.current + now.allocated - before.allocated)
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
    moment. Where the cache has too few for that, it is never reset.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._owed = device, 0

    def __enter__(self) -> Self:
        self.restart()
        return self

    def restart(self) -> None:
        stats = _Stats(self._device)
        if stats.current < stats.peak <= stats.reserved + SPARE_BYTES:
            self._owed = max(self._owed, stats.peak)
            torch.accelerator.reset_peak_memory_stats(self._device)

    def __exit__(self, *_: object) -> None:
        if not self._owed or _Stats(self._device).peak >= self._owed:
            return
        held, exact = [], backend_of(self._device).unsplit_bytes
        with contextlib.suppress(torch.OutOfMemoryError), _torch.without_dispatch_modes():
            while (gap := self._owed - _Stats(self._device).current) > 0:
                # A large request may get more than it asks for, so end with small ones.
                sizes = [PIECE_BYTES] * (gap // (PIECE_BYTES + exact)) or [min(gap, exact)]
                held += [torch.UntypedStorage(size, device=self._device) for size in sizes]


class _Stats:
    """Of the allocator's bytes. All are 0 if it keeps none."""

    def __init__(self, device: torch.device) -> None:
        backend = backend_of(device)
        has_any = not backend.is_host and backend.has_memory_stats(device)
        stats = torch.accelerator.memory_stats(device) if has_any else {}
        self.current, self.peak, self.allocated = (
            stats.get(f"allocated_bytes.all.{name}", 0) for name in ("current", "peak", "allocated")
        )
        self.reserved = stats.get("reserved_bytes.all.current", 0)
