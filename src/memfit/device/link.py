"""Copies between an accelerator and the host, which run beside its kernels.

Each direction has a side stream. The device's memory always belongs to the current stream, whose
allocator knows nothing of those. So two waits frame each copy:

    current    ── kernel ──┬── kernels ──────┬── kernel ──►
    side                   └──── copy ───────┘
                         start              land

    start    the side waits: the data is complete, and the memory's last user has finished
    land     the current one waits: the data has arrived, or its memory may be used again

Only the device waits, and never the host. Between two copies of one block of the host's there is
always a landing and a start, which puts those in order too.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Stream, UntypedStorage

from memfit import _torch
from memfit.device import streams
from memfit.device.backends import backend_of, is_accelerator
from memfit.device.pinned import UNLIMITED, PinnedPool
from memfit.layout import flat

Result = TypeVar("Result")
LEAST_SENT_BYTES = 2**17
"""A smaller copy takes longer to start than to carry out."""
SAMPLE_BYTES, SAMPLES = 2**23, 4
_links: dict[torch.device, HostLink] = {}


def has_link(device: torch.device) -> bool:
    return backend_of(device).is_asynchronous and is_accelerator(device)


def link_of(device: torch.device) -> HostLink:
    """`device` has to have its index, as a tensor's does."""
    return _links.get(device) or _links.setdefault(device, HostLink(device))


def release_unused_host_memory() -> None:
    for link in list(_links.values()):
        if link.pool.nbytes > link.pool.bytes_in_use():
            backend_of(link.device).synchronize(link.device)
            link.pool.release_unused()


def _unseen(method: Callable[..., Result]) -> Callable[..., Result]:
    """Its ops are not the model's."""

    @functools.wraps(method)
    def run(*args: object, **kwargs: object) -> Result:
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            return method(*args, **kwargs)

    return run


class Transfer:
    """One copy that is under way. It holds both ends, and may be dropped at any time."""

    def __init__(self, side: Stream, source: UntypedStorage, target: UntypedStorage) -> None:
        self.stream = torch.accelerator.current_stream(side.device_index)
        self._ends: tuple[UntypedStorage, UntypedStorage] | None = source, target
        self._done = torch.Event(side.device)
        self._on_death = self._landing_at_death()
        self._wait_to_start(side)
        try:
            streams.run_on(side, _copy, source, target)
        finally:
            self._done.record(side)

    def _wait_to_start(self, side: Stream) -> None:
        side.wait_stream(self.stream)

    def _wait_to_land(self) -> None:
        self.stream.wait_event(self._done)

    def _landing_at_death(self) -> object:
        """That comes before its storages are freed.

        The callback is put together from built-ins, since Python would swallow an interrupt in one
        of its own.
        """
        return weakref.ref(self, functools.partial(next, map(self.stream.wait_event, [self._done])))

    def land(self) -> UntypedStorage | None:
        """The target, if this is the first time."""
        if (ends := self._ends) is None:
            return None
        self._wait_to_land()
        self._ends = self._on_death = None
        return ends[1]


class HostCopy:
    """Bytes that wait in the pool."""

    def __init__(self, link: HostLink, storage: UntypedStorage, is_pinned: bool) -> None:
        self.link, self.storage, self.is_pinned = link, storage, is_pinned
        self._sending: Callable[[], Transfer | None] = _nothing
        self._fetching: Callable[[], Transfer | None] = _nothing

    @_unseen
    def start_sending(self, data: UntypedStorage) -> Transfer:
        self.link.follow_current_stream()
        transfer = Transfer(self.link.to_host, data, self.storage)
        self._sending = weakref.ref(transfer)
        return transfer

    @_unseen
    def start_fetching(self) -> Transfer:
        """For the next `fetch`, if the caller holds the result until then."""
        transfer = Transfer(self.link.to_device, self.storage, self._room())
        self._fetching = weakref.ref(transfer)
        return transfer

    @_unseen
    def fetch(self) -> UntypedStorage:
        """A new copy on the device, for use on the current stream."""
        transfer, self._fetching = self._fetching(), _nothing
        is_ours = transfer is not None and streams.is_current(transfer.stream)
        if transfer and is_ours and (arrived := transfer.land()) is not None:
            return arrived
        _copy(self.storage, target := self._room())
        return target

    def forget_fetch(self) -> None:
        self._fetching = _nothing

    def _room(self) -> UntypedStorage:
        if sending := self._sending():
            sending.land()
        self.link.follow_current_stream()
        nbytes, device = self.storage.nbytes(), self.link.device
        return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


class HostLink:
    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, PinnedPool()
        self.to_host, self.to_device = Stream(device), Stream(device)
        self._last_user: Stream | None = None
        self._seconds_per_byte: dict[tuple[int, bool], float] = {}

    @_unseen
    def take(
        self, nbytes: int, coming: int = 0, lasts: bool = False, limit: int = UNLIMITED
    ) -> HostCopy | None:
        """Room in the pool: see `PinnedPool.take`."""
        self.follow_current_stream()
        with torch.accelerator.device_index(self.device.index):
            block = self.pool.take(nbytes, coming, lasts, limit)
        return block and HostCopy(self, *block)

    def follow_current_stream(self) -> None:
        """A block's copies are in order by way of one stream, so another has to catch up first."""
        current = torch.accelerator.current_stream(self.device)
        last, self._last_user = self._last_user, current
        if last is not None and last != current:
            for other in (last, self.to_host, self.to_device):
                current.wait_stream(other)

    @_unseen
    def seconds_per_byte(self, largest: int, pinned: bool) -> float:
        """In the slower direction. The sample is no larger than `largest`, to fit any budget."""
        nbytes = min(2 ** largest.bit_length() // 2, SAMPLE_BYTES)
        if (nbytes, pinned) not in self._seconds_per_byte:
            here = torch.empty(nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
            block = self.take(nbytes) if pinned else None
            there = block.storage if block else torch.UntypedStorage(nbytes)
            seconds = max(self._timed(here, there), self._timed(there, here))
            self._seconds_per_byte[nbytes, pinned] = seconds / nbytes
        return self._seconds_per_byte[nbytes, pinned]

    def _timed(self, source: UntypedStorage, target: UntypedStorage) -> float:
        """The first round warms up."""
        synchronize, rounds = backend_of(self.device).synchronize, []
        synchronize(self.device)
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(SAMPLES):
                _copy(source, target)
            synchronize(self.device)
            rounds.append((time.perf_counter() - start) / SAMPLES)
        return min(rounds)


def _copy(source: UntypedStorage, target: UntypedStorage) -> None:
    flat(target, torch.uint8).copy_(flat(source, torch.uint8), non_blocking=True)


def _nothing() -> None:
    return None
