"""Holding on to the pinned values that replays read."""

from __future__ import annotations

import torch
from torch import UntypedStorage, nn

from memfit import _torch
from memfit.tape.effects import Role
from memfit.tape.layout import flat
from memfit.tape.listener import Argument
from memfit.tape.values import Value
from memfit.tape.writes import WriteGuard
from memfit.training.call import Call

TINY = 16
"""A pinned input this many times smaller than an op's result is copied, to replay that op."""
SMALL_BYTES = 2**14
"""So is a buffer or an input of up to this size, which then is free to change before backward."""
HUGE_BYTES, HUGE = 2**24, 1024
"""Guarding a table so large, and so many times what is looked up in it, would take too long."""


class Anchors:
    def __init__(self, call: Call) -> None:
        self.call, self.tape, self.shelf = call, call.tape, call.shelf
        self._copies: dict[int, tuple[Value, WriteGuard]] = {}
        self._small_sources: dict[int, dict[int, int]] = {}
        """For each op, the sizes of those that it reads from copies."""

    def secure(self, read: Argument, result_bytes: int) -> Value | None:
        """Holding what plain PyTorch would free could cost more than replays save, so don't."""
        value, size = read.value, read.buffer.nbytes
        if read.role is Role.STATISTIC and size <= TINY * read.layout.nbytes:
            return self._copy(read)
        if read.role is Role.LOOKUP and read.layout.nbytes > max(HUGE * result_bytes, HUGE_BYTES):
            return None
        base = _torch.base_of(read.tensor)
        is_weight = isinstance(read.tensor if base is None else base, nn.Parameter)
        is_source = value.is_untouched or (value.is_gathered and is_weight)
        if is_source and not is_weight and self._is_small(read, result_bytes):
            return self._copy(read)
        # What NumPy has an array on is too likely to change again.
        if not (is_source or (value.index in self.shelf.whole and read.storage.resizable())):
            return self._copy(read) if size * TINY <= result_bytes else None
        if not self._guard(read, is_weight):
            return None
        if is_source:
            self.shelf.sources[value.index] = read.storage
        self.call.anchored.add(value.index)
        return value

    def hold_note(self, storage: UntypedStorage) -> Value:
        value = self.tape.add_copy(storage)
        self.shelf.whole[value.index] = storage
        self.call.anchored.add(value.index)
        return value

    def _is_small(self, read: Argument, result_bytes: int) -> bool:
        """Counted together, or stacking many samples would copy them all."""
        if read.buffer.nbytes > SMALL_BYTES:
            return False
        sizes = self._small_sources.setdefault(len(self.tape.ops), {})
        sizes[read.value.index] = read.buffer.nbytes
        # A vector may be a running statistic, which the next forward pass will change.
        is_vector = (
            read.layout.nbytes == max(read.layout.size, default=1) * read.layout.dtype.itemsize
        )
        return len(sizes) <= TINY and (is_vector or sum(sizes.values()) * TINY <= result_bytes)

    def _guard(self, read: Argument, is_weight: bool) -> bool:
        """False if it has changed since an earlier op read it."""
        guards = self.shelf.guards.setdefault(read.value.index, {})
        place = read.layout, int(read.tensor.storage_offset())
        if guard := guards.get(place):
            return not guard.is_broken(read.tensor)
        # Threads that share a weight must not both find it marked, and take it over at once.
        trusts_mark = not read.tensor.is_cpu or (is_weight and not read.loses_mark)
        guards[place] = WriteGuard(read.tensor, trusts_mark)
        return True

    def _copy(self, read: Argument) -> Value:
        copy, guard = self._copies.get(read.value.index, (None, None))
        if copy is None or guard is None or guard.is_broken(read.tensor):
            copy = self.hold_note(read.storage.clone())
            self._copies[read.value.index] = copy, WriteGuard(flat(read.storage, torch.uint8))
        return copy
