"""Making sure that a freed CPU tensor frees memory, where memory is short.

glibc serves blocks of up to 32 MiB from its heap. The hole that a freed tensor leaves is often
just too short for the next of the same size, so a step can take as much as if it freed nothing.
Blocks that are mapped one by one don't have that fault, but they cost page faults.
"""

from __future__ import annotations

import ctypes
import functools
import platform

import torch

from memfit.measure.available import available_bytes

SHORT = 4
"""Memory is short if less is free than so many times what a forward pass takes from the heap."""
_HEAP_MOST, _MAPPED_FROM, _M_MMAP_THRESHOLD = 2**25, 2**17, -3


class HeapWatch:
    """Follows one forward pass."""

    def __init__(self) -> None:
        self._total = 0

    def allocated(self, nbytes: int) -> None:
        self._total += nbytes if nbytes <= _HEAP_MOST else 0
        if self._total > _HEAP_MOST and _glibc() and SHORT * self._total > self._free:
            map_large_blocks()

    @functools.cached_property
    def _free(self) -> int:
        return available_bytes(torch.device("cpu"))


@functools.cache
def map_large_blocks() -> None:
    """For the rest of the process, as `MALLOC_MMAP_THRESHOLD_` does."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
