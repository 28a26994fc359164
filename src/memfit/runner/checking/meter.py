"""Reading a device's peak while the user's own code runs, with no wait and no profiler."""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple, Protocol

import torch

from memfit._torch import profiler_events
from memfit.device import backend_of
from memfit.device.gauge import PeakWindow, Stats
from memfit.device.threads import wait_for_autograd_at_exit
from memfit.runtime.native.extension import extension

ROUNDING = 1024
"""A peak that was borrowed may have been given back higher by this much."""
_open: weakref.WeakSet[_AllocatorMeter] = weakref.WeakSet()
_lock = threading.Lock()


class Reading(NamedTuple):
    level: int
    peak: int | None
    """The highest level since the last reading. None if an earlier peak hides it."""


class Meter(Protocol):
    is_shared: bool
    """Whether another thread's call has been in its readings."""

    def read(self, closely: bool = False) -> Reading:
        """`closely` asks that no earlier peak hide the next one. Undo that with `give_back`."""

    def give_back(self) -> None:
        """Before the user's code runs, which may look at the statistics."""

    def close(self) -> None: ...


def meter_for(device: torch.device) -> Meter | None:
    backend = backend_of(device)
    if not backend.is_host:
        return _AllocatorMeter(device) if backend.has_memory_stats(device) else None
    tally = (module := extension()) and module.Tally()
    return _HostMeter(tally) if tally and tally.is_open() else None


class _HostMeter:
    """Its level is what the threads that read it have allocated since, and not yet freed."""

    is_shared = False

    def __init__(self, tally: Any) -> None:
        self._tally = tally

    def read(self, closely: bool = False) -> Reading:
        self._tally.count_this_thread()
        return Reading(*self._tally.read())

    def give_back(self) -> None:
        pass

    def close(self) -> None:
        self._tally.close()


class _AllocatorMeter:
    def __init__(self, device: torch.device) -> None:
        self._device, self._window = device, PeakWindow(device)
        wait_for_autograd_at_exit(device)
        self._hidden_below = 0
        self._thread, self.is_shared = threading.get_ident(), False
        with _lock:
            for other in _open:
                if other._device == device and other._thread != self._thread:
                    self.is_shared = other.is_shared = True
            _open.add(self)

    def read(self, closely: bool = False) -> Reading:
        stats = Stats(self._device)
        peak = stats.peak if stats.peak >= self._hidden_below else None
        # A profiler would show the blocks with which the statistic is put back.
        closely = closely and not profiler_events.profiler_is_running()
        if closely:
            self._window.restart()
        is_fresh = stats.peak == stats.current or (closely and self._window.is_fresh)
        self._hidden_below = 0 if is_fresh else stats.peak + ROUNDING
        return Reading(stats.current, peak)

    def give_back(self) -> None:
        self._window.__exit__()
        self.read()

    def close(self) -> None:
        with _lock:
            _open.discard(self)
