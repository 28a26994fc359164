"""What a callable takes on the card, measured without memfit's help."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch

from nullcard.launch import IS_ACTIVE
from nullcard.runtime import GIB, count

COUNTERS = ("launches", "waits", "failures", "uploaded", "downloaded")


@dataclass(frozen=True)
class Reading:
    peak: int
    """The most bytes that torch held on the card."""
    rise: int
    """The peak, less what torch held before."""
    seconds: float
    """Of the wall clock, until the modelled card has finished."""
    launches: int
    waits: int
    """How often the host synchronized with the card."""
    failures: int
    """How often the card refused an allocation, also where torch then freed its cache."""
    uploaded: int
    downloaded: int

    def __str__(self) -> str:
        return (
            f"peak {self.peak / GIB:.2f} GiB (+{self.rise / GIB:.2f}), {self.seconds:.3f} s, "
            f"{self.launches} launches, {self.waits} waits"
        )


def measure(run: Callable[[], object]) -> Reading:
    """It also works on a real card, where the counters stay at 0."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    before = _counters()
    with _peaks_before_resets() as peaks:
        start = time.perf_counter()
        run()
        counts = {name: after - before[name] for name, after in _counters().items()}
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    peak = max([*peaks, torch.cuda.max_memory_allocated()])
    return Reading(peak, peak - held, seconds, **counts)


def _counters() -> dict[str, int]:
    return {name: count(name) if IS_ACTIVE else 0 for name in COUNTERS}


@contextmanager
def _peaks_before_resets() -> Iterator[list[int]]:
    """memfit resets the allocator's peak as it measures kernels, which must not hide one."""
    peaks: list[int] = []

    def note_and_reset(reset: Callable[[int], None], device: int) -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        reset(device)

    with ExitStack() as patches:
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            noting = partial(note_and_reset, getattr(torch._C, name))
            patches.enter_context(mock.patch.object(torch._C, name, noting))
        yield peaks
