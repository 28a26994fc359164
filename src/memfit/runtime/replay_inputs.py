"""Holding on to the inputs of replayable ops that can't themselves be recomputed.

memfit must not hold what plain PyTorch would free, so it depends on the input:

    a weight or an input of the call    held, since that is free, and guarded against writes
    a running statistic                 copied, since the next forward pass will change it
    a tensor that autograd has saved    held and guarded
    what leaves a unit of FSDP          the same
    a `checkpoint` region's input       the same
    anything else                       copied if it is tiny; else the op's result must be saved
"""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from memfit.device import backend_of
from memfit.layout import Layout, flat
from memfit.ops import Role
from memfit.runtime.activations import ActivationCache
from memfit.tape import marks
from memfit.tape.listener import TensorArgument
from memfit.tape.records import Buffer, ValueRecord
from memfit.tape.sharding import LEAVES_A_UNIT
from memfit.tape.tape import COPY, Tape
from memfit.tape.writes import WriteGuard, is_parameter_or_view

TINY = 16
"""An input this many times smaller than an op's result is copied, to replay that op."""
SMALL_BYTES = 2**14
"""So is a buffer or an input of up to this size, which then is free to change before backward."""
HUGE_BYTES, HUGE = 2**24, 1024
"""Guarding a table so large, and so many times what is looked up in it, would take too long."""


class ReplayInputs:
    def __init__(self, tape: Tape, cache: ActivationCache) -> None:
        self.tape, self.cache = tape, cache
        self._held: set[int] = set()
        self.starts: set[Buffer] = set()
        """The inputs of `checkpoint` regions."""
        self._copies: dict[int, tuple[int, WriteGuard]] = {}
        self._small_sources: dict[int, dict[int, int]] = {}
        """For each op, the sizes of those that it reads from copies."""

    def __contains__(self, value: int) -> bool:
        return value in self._held

    def guards_of_copies(self) -> list[WriteGuard]:
        return [guard for _, guard in self._copies.values()]

    def hold(self, read: TensorArgument, result_bytes: int) -> ValueRecord | None:
        """The value that replays are to read, which may be a copy. None if it is not worth it."""
        value, size = read.value, read.buffer.nbytes
        if read.role is Role.STATISTIC and size <= TINY * read.layout.nbytes:
            return self._copy(read)
        if read.role is Role.LOOKUP and read.layout.nbytes > max(HUGE * result_bytes, HUGE_BYTES):
            return None
        is_weight = is_parameter_or_view(read.tensor)
        is_source = value.is_untouched or (value.is_gathered and is_weight)
        if is_source and not is_weight and self._is_small(read, result_bytes):
            return self._copy(read)
        is_start = read.buffer in self.starts and read.buffer.allocated_at is not None
        if value.must_save == LEAVES_A_UNIT or is_start:
            # It is all that a replay of the next unit can start from, as for a checkpoint.
            self.cache.keep(value.index, read.storage)
        # What NumPy has an array on is too likely to change again.
        if not (is_source or (value.index in self.cache.whole and read.storage.resizable())):
            return self._copy(read) if size * TINY <= result_bytes else None
        offset = int(read.tensor.storage_offset())
        is_scale = is_source and read.role is Role.SCALE
        if not self.guard(value.index, read.tensor, read.layout, offset, is_scale):
            return None
        if is_source:
            self.cache.keep(value.index, read.storage, is_source=True)
        self._held.add(value.index)
        return value

    def hold_copy(self, storage: UntypedStorage) -> ValueRecord:
        value = self.tape.add_copy(storage)
        self.cache.keep(value.index, storage)
        self._held.add(value.index)
        return value

    def release(self, value: int) -> None:
        self._held.remove(value)
        self.cache.guards.pop(value, None)
        self.cache.drop(value)

    def values(self) -> frozenset[int]:
        return frozenset(self._held)

    def restore(self, held: frozenset[int], count: int) -> None:
        """When a call is deoptimized, after it has made the first `count` values."""
        cache, values = self.cache, self.tape.values
        self._copies = {value: each for value, each in self._copies.items() if each[0] < count}
        copies = {v for v in held if v < count and values[v].must_save == COPY}
        guarded = cache.guards.keys() | cache.sent_guards.keys()
        self._held = {v for v in held if v < count and v in guarded} | copies

    def _is_small(self, read: TensorArgument, result_bytes: int) -> bool:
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

    def guard(
        self, value: int, tensor: Tensor, layout: Layout, offset: int, is_weight: bool
    ) -> bool:
        """False if it has changed since an earlier op read it. Parameters need no `is_weight`."""
        guards = self.cache.guards.setdefault(value, {})
        if guard := guards.get((layout, offset)):
            return not guard.is_broken(tensor)
        if self.cache.is_first_of_its_kind and not guards:
            marks.forget_notes(tensor.untyped_storage())  # an older pointer may have outdated them
        # On the host a weight's mark spares each later read of this pass a fingerprint.
        is_weight = is_weight or is_parameter_or_view(tensor)
        trusts_mark = is_weight or backend_of(layout.device).is_asynchronous
        guards[layout, offset] = WriteGuard(tensor, trusts_mark, layout, is_weight)
        return True

    def copy_of(self, value: int, tensor: Tensor) -> int | None:
        """The last copy, if it is still true."""
        copy, guard = self._copies.get(value, (None, None))
        return None if guard is None or guard.is_broken(tensor) else copy

    def note_copy(self, value: int, copy: int, storage: UntypedStorage) -> None:
        self._copies[value] = copy, WriteGuard(flat(storage, torch.uint8))

    def _copy(self, read: TensorArgument) -> ValueRecord:
        if (copy := self.copy_of(read.value.index, read.tensor)) is None:
            copy = self.hold_copy(read.storage.clone()).index
            self.note_copy(read.value.index, copy, read.storage)
        return self.tape.values[copy]
