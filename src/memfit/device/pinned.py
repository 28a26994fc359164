"""The host memory that a device's activations, weights and optimizer states wait in.

torch rounds each pinned block up to a power of two, which would waste up to half. So the pool asks
only for powers of two, as large as what is still to come, and cuts its blocks from those *chunks*:

    sixteen blocks of 8.6 MiB    torch alone 256 MiB    chunks of 128 + 16 + 16 MiB

A block is a storage of its own, and is free again once that has died. Where no more can be pinned,
as under WSL, chunks are ordinary pageable memory.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import UntypedStorage

from memfit.device import host_memory
from memfit.device.backends import HOST
from memfit.errors import MemfitError
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

ALIGNMENT = 512
USUAL_CHUNK = 2**30
"""A chunk is larger only if it takes that to hold `BLOCKS_IN_A_CHUNK` blocks."""
BLOCKS_IN_A_CHUNK = 8
USABLE = 0.92
"""The share of a limit that blocks can count on. The rest is lost at the ends of chunks."""
UNLIMITED = 2**62


class HostMemoryError(MemfitError):
    pass


class _Block(NamedTuple):
    start: int
    end: int
    storage: weakref.ref[UntypedStorage]
    lasts: bool
    """Whether it holds a weight or a state, and so outlives a step."""


@dataclass
class _Chunk:
    storage: UntypedStorage
    is_pinned: bool
    blocks: list[_Block] = field(default_factory=list)
    """In the order of their addresses."""

    def living_blocks(self) -> list[_Block]:
        self.blocks = [block for block in self.blocks if block.storage() is not None]
        return self.blocks

    def take(self, nbytes: int, lasts: bool) -> UntypedStorage | None:
        """From the first gap that is large enough."""
        start = 0
        for block in self.living_blocks():
            if block.start - start >= nbytes:
                break
            start = -(-block.end // ALIGNMENT) * ALIGNMENT
        if start + nbytes > self.storage.nbytes():
            return None
        storage: UntypedStorage = self.storage[start : start + nbytes]
        block = _Block(start, start + nbytes, weakref.ref(storage), lasts)
        bisect.insort(self.blocks, block, key=lambda each: each.start)
        return storage


class PinnedPool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._chunks: list[_Chunk] = []
        self._last: _Chunk | None = None
        """The one that had room last time. Trying it first keeps a step's blocks linear in cost."""
        self._pinnable = UNLIMITED
        """How much was pinned when the driver refused more."""
        self._held_under: dict[int, int] = {}
        """For each limit that has been reached, the bytes of the blocks at that moment."""
        self._most_to_give = host_memory.available_bytes() or UNLIMITED
        self.setbacks = 0
        """How often it has learnt that it has less than it had promised."""

    @property
    def nbytes(self) -> int:
        return sum(chunk.storage.nbytes() for chunk in self._chunks)

    def bytes_in_use(self, only_lasting: bool = False) -> int:
        with self._lock:
            blocks = [block for chunk in self._chunks for block in chunk.living_blocks()]
        return sum(block.end - block.start for block in blocks if block.lasts or not only_lasting)

    def default_limit(self) -> int:
        """What lasts, and half of the rest that the host could give."""
        lasting = self.bytes_in_use(only_lasting=True)
        if (free := host_memory.available_bytes()) is None:
            return UNLIMITED
        # Not all systems count pinned pages as taken, so its own growth must not raise this.
        if not self._chunks:
            self._most_to_give = free
        return lasting + min(free + self.nbytes - lasting, self._most_to_give) // 2

    def room(self, limit: int) -> tuple[int, int]:
        """For blocks that live for a step: how many bytes they may take, and how many pinned."""
        lasting = self.bytes_in_use(only_lasting=True)
        usable = min(lasting + int(USABLE * (limit - lasting)), self._held_under.get(limit, limit))
        return max(usable - lasting, 0), max(self._pinnable - lasting, 0)

    def check_room(self, nbytes: int, what: str) -> None:
        free = host_memory.available_bytes()
        if free is not None and nbytes > (free := free + self.nbytes - self.bytes_in_use()):
            raise HostMemoryError(
                f"{what} would take {format_bytes(nbytes)} of the host's memory, and only "
                f"{format_bytes(free)} is free. Nothing has been moved. Free some, or quantize."
            )

    def take(
        self, nbytes: int, coming: int = 0, lasts: bool = False, limit: int = UNLIMITED
    ) -> tuple[UntypedStorage, bool] | None:
        """A block and whether it is pinned, or None if the limit or the host has no room for it.

        `coming` are the bytes that are about to be asked for, these included.
        """
        with self._lock:
            last = [self._last] if self._last and self._last.is_pinned else []
            for chunk in (*last, *self._chunks):
                if (storage := chunk.take(nbytes, lasts)) is not None:
                    self._last = chunk
                    return storage, chunk.is_pinned
            self._last = None
            if self._room_to_grow(limit) < nbytes:
                self.release_unused()
            if (new := self._new_chunk(nbytes, coming, self._room_to_grow(limit))) is None:
                self._held_under[limit] = self.bytes_in_use()
                self.setbacks += 1
                return None
            self._chunks.append(new)
            self._chunks.sort(key=lambda chunk: not chunk.is_pinned)
            storage = new.take(nbytes, lasts)
            assert storage is not None
            return storage, new.is_pinned

    def release_unused(self) -> None:
        """They go back to torch's cache of pinned memory."""
        with self._lock:
            self._last = None
            self._chunks = [chunk for chunk in self._chunks if chunk.living_blocks()]

    def _room_to_grow(self, limit: int) -> int:
        free = host_memory.available_bytes()
        return min(limit - self.nbytes, UNLIMITED if free is None else free)

    def _new_chunk(self, nbytes: int, coming: int, room: int) -> _Chunk | None:
        least = 2 ** (nbytes - 1).bit_length()
        pinned = sum(chunk.storage.nbytes() for chunk in self._chunks if chunk.is_pinned)
        wanted = min(max(coming, least), max(USUAL_CHUNK, BLOCKS_IN_A_CHUNK * least))
        size = 2 ** max(min(wanted, room, self._pinnable - pinned), 1).bit_length() // 2
        was_refused = False
        while size >= least:
            try:
                return _Chunk(_allocate(size, pin=True), is_pinned=True)
            except RuntimeError:
                was_refused, size = True, size // 2
        if was_refused:
            logger.info("No more than %s can be pinned, so copies slow down.", format_bytes(pinned))
            self._pinnable = pinned
            self.setbacks += 1
        return _Chunk(_allocate(nbytes, pin=False), is_pinned=False) if nbytes <= room else None


def _allocate(nbytes: int, pin: bool) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=pin).untyped_storage()
