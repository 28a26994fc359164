"""Keeping a nearly full accelerator's free memory in one piece.

A caching allocator asks the device for a segment of each size that it lacks, and never joins two.
So a step can fill the device with segments that are free but too small:

    as they come    | 96 | 24 | 1000 | 96 | 24 | 24 |     no room for a block of 500 beside 1000
    in one piece    |              3000             |     freed neighbors join
"""

from __future__ import annotations

import contextlib

import torch

from memfit import _torch
from memfit.device.backends import backend_of
from memfit.device.gauge import Stats, keeping_the_peak

SPARE_BLOCKS, SPARE = 40, 0.05
"""Left for small tensors, which have segments of their own, and for libraries: so many unsplit
blocks, or this share of what is free."""


def join_free_memory(device: torch.device, most: int | None = None) -> None:
    """Trade the cache's idle segments for a single one. The host waits for the device."""
    backend = backend_of(device)
    if not (backend.unsplit_bytes and backend.has_memory_stats(device)):
        return
    torch.accelerator.empty_cache()
    stats = Stats(device)
    free = (backend.available_bytes(device) or 0) - (stats.reserved - stats.current)
    size = free - max(SPARE_BLOCKS * backend.unsplit_bytes, int(SPARE * free))
    if most is not None:
        size = min(size, most - stats.current)
    if size > SPARE_BLOCKS * backend.unsplit_bytes:
        with contextlib.suppress(torch.OutOfMemoryError), _torch.without_dispatch_modes():  # noqa: SIM117
            with keeping_the_peak(device):
                torch.UntypedStorage(size - 2 * backend.unsplit_bytes, device=device)
