"""Peak memory and paired timing of whole steps."""

from __future__ import annotations

import gc
import statistics
import sys
import time
from collections.abc import Callable
from itertools import accumulate

import torch

from memfit._torch import profiler_events
from memfit.device.backends import backend_of
from memfit.device.threads import on_a_fresh_thread
from memfit.errors import MemfitError

Run = Callable[[], object]
_HAS_FINE_CLOCK = sys.platform == "linux"


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most bytes that `run` has from PyTorch's allocator at once.

    Kernel workspaces and new gradients count. `run` must not free what was there before it.
    This resets an accelerator's peak statistics, so it is for tools and not for training loops.
    """
    gc.collect()
    if backend_of(device).is_host and profiler_events.profiler_is_running():
        return on_a_fresh_thread(lambda: _cpu_peak(run))  # a thread has one profiler at a time
    if backend_of(device).is_host:
        return _cpu_peak(run)
    if not backend_of(device).has_memory_stats(device):
        raise MemfitError(f"This {device.type} device has no memory statistics to measure with.")
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    run()
    return torch.accelerator.max_memory_allocated(device) - before


def _cpu_peak(run: Run) -> int:
    with profiler_events.allocations() as sizes:
        run()
    return max(accumulate(sizes, initial=0))


def seconds(run: Run, device: torch.device) -> float:
    backend_of(device).synchronize(device)
    start = time.perf_counter()
    run()
    backend_of(device).synchronize(device)
    return time.perf_counter() - start


def busy_seconds(run: Run, device: torch.device) -> float:
    """Less the time that other processes had the core, where that can be told."""
    start = time.thread_time()
    elapsed = seconds(run, device)
    is_exact = backend_of(device).is_host and torch.get_num_threads() == 1
    return min(elapsed, time.thread_time() - start) if is_exact and _HAS_FINE_CLOCK else elapsed


def time_ratio(plain: Run, other: Run, rounds: int, device: torch.device) -> float:
    """The median of `other`'s time over `plain`'s, taken in turns so that drift cancels."""
    pairs = [(seconds(plain, device), seconds(other, device)) for _ in range(rounds)]
    return statistics.median(second / first for first, second in pairs)
