"""The one owner of process-wide allocator settings.

glibc serves blocks of up to 32 MiB from its heap. The hole that a freed tensor leaves is often just
too short for the next of the same size, so a step can take as much as if it freed nothing. Blocks
that are mapped one by one don't have that fault, but they cost page faults. So mapping is on only
while some optimized model is short of memory:

    map_large_blocks(runner)    # blocks from 128 KiB are mapped, for the whole process
    release(runner)             # and no longer, once no other client needs it
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import weakref

from memfit.device.backends import HOST, available_bytes

SHORT = 4
"""Memory is short if less is free than so many times what a forward pass takes from the heap."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK, _SMALLEST_MAPPED_BLOCK = 2**25, 2**17

_clients: list[weakref.ref[object]] = []
"""Not a `WeakSet`, whose callbacks are Python code, and would swallow an interrupt."""
_is_mapping = False


class HeapWatch:
    """Follows one forward pass, and has large blocks mapped if it outgrows the heap's room."""

    def __init__(self, client: object) -> None:
        self._client, self._total = client, 0

    def allocated(self, nbytes: int) -> None:
        self._total += nbytes if nbytes <= _LARGEST_HEAP_BLOCK else 0
        if self._total > _LARGEST_HEAP_BLOCK and _glibc() and SHORT * self._total > self._free:
            map_large_blocks(self._client)

    @functools.cached_property
    def _free(self) -> int:
        return available_bytes(HOST)


def map_large_blocks(client: object) -> None:
    global _is_mapping
    _clients[:] = [*_others(client), weakref.ref(client)]
    if not _is_mapping and (libc := _glibc()):
        _is_mapping = True
        libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED_BLOCK)
        libc.malloc_trim(0)


def release(client: object) -> None:
    """glibc can't be made to adapt its thresholds again, so they get the values that it ends on."""
    global _is_mapping
    _clients[:] = _others(client)
    if _is_mapping and not _clients and (libc := _glibc()):
        _is_mapping = False
        chosen = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
        libc.mallopt(_M_MMAP_THRESHOLD, int(chosen) if chosen.isdigit() else _LARGEST_HEAP_BLOCK)
        if not chosen and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)


def _others(client: object) -> list[weakref.ref[object]]:
    return [other for other in _clients if other() not in (None, client)]


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
