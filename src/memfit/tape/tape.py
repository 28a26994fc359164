"""The list of a call's ops, and which storage holds which value for how long.

The tape refers to storages weakly, so recording keeps nothing alive. A dead storage's address is
soon used again, so deaths are noted before each lookup.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Stream, UntypedStorage

from memfit import _torch
from memfit.errors import MemfitError
from memfit.tape import marks
from memfit.tape.records import Buffer, OpRecord, ValueRecord
from memfit.tape.rerun import Rerun

COPY = "it is a copy"
MAX_OPS = 250_000
"""Views do not count. A language model has about fifty ops a layer."""


class StorageRef(weakref.ref[UntypedStorage]):
    __slots__ = ("address",)
    address: int


class Tape:
    def __init__(self) -> None:
        self.ops: list[OpRecord] = []
        self.values: list[ValueRecord] = []
        self.buffers: list[Buffer] = []
        self.is_sharded = False
        """Whether FSDP has gathered weights in this call."""
        self.streams: set[Stream] = set()
        """Those that the model's ops have run on."""
        self.first_node = 0
        """The sequence number of the call's first autograd node."""
        self.nodes_by_thread: dict[int, range] = {}
        """The sequence numbers of the nodes that were made on other threads than the call's."""
        self.ops_of_nodes: dict[int, range] = {}
        """By `OpRecord.sequence`, the nodes that were made only after their ops had run."""
        self.reruns: list[Rerun] = []
        self.examples: dict[int, UntypedStorage] = {}
        """Copies of the small values of whole numbers that kernels from outside ATen have read.
        Made-up ones might be offsets that lead out of bounds, so these are for measuring."""
        self.by_address: dict[int, Buffer] = {}
        self.dead: list[StorageRef] = []
        # No Python code may run in a weak reference's callback: it would swallow a Ctrl-C.
        self.on_death: Any = self.dead.append

    def append(self, op: OpRecord) -> None:
        if len(self.ops) >= MAX_OPS:
            raise MemfitError(
                f"This call has run {MAX_OPS:,} ops, the most that memfit records. Optimize a "
                "smaller part, such as one part of the sequence, and call that repeatedly."
            )
        if self.dead:
            self.note_deaths()
        self.ops.append(op)

    def find(self, storage: UntypedStorage) -> Buffer | None:
        if self.dead:
            self.note_deaths()
        return self.by_address.get(_torch.address_of(storage))

    def buffer_of(self, storage: UntypedStorage) -> Buffer:
        """A storage's record. One that no op on the tape has made is a source."""
        buffer = self.find(storage)
        if buffer is None:
            marks.prepare(storage.device)
            buffer = self.add_buffer(storage, None, None, "it is older than the call")
            buffer.value.is_untouched = True
        return buffer

    def add_buffer(
        self,
        storage: UntypedStorage,
        allocated_at: int | None,
        op: int | None,
        must_save: str | None,
    ) -> Buffer:
        buffer = Buffer(storage.nbytes(), storage.device, allocated_at, None, len(self.ops))
        self.set_value(buffer, op, must_save)
        self.buffers.append(buffer)
        self.follow(buffer, storage)  # last, so that an interrupt leaves no half-made one to find
        return buffer

    def follow(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """Take a storage for a new buffer's, or for a dead one's that has been rebuilt."""
        if self.dead:
            self.note_deaths()
        watch = buffer.storage = StorageRef(storage, self.on_death)
        watch.address = _torch.address_of(storage)
        self.by_address[watch.address] = buffer

    def forget(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """No op can get at this storage again, although it lives on."""
        del self.by_address[_torch.address_of(storage)]
        if buffer.freed_at is None:
            buffer.freed_at = len(self.ops)

    def add_copy(self, storage: UntypedStorage) -> ValueRecord:
        """A value in a storage of memfit's own."""
        index, now = len(self.values), len(self.ops)
        value = ValueRecord(index, storage.nbytes(), storage.device, None, COPY, index, now)
        value.overwritten_at = now
        self.values.append(value)
        return value

    def set_value(self, buffer: Buffer, op: int | None, must_save: str | None) -> ValueRecord:
        value = ValueRecord(
            len(self.values),
            buffer.nbytes,
            buffer.device,
            op,
            must_save,
            buffer.value.first if hasattr(buffer, "value") else len(self.values),
            len(self.ops),
            buffer.allocated_at is None,
        )
        self.values.append(value)
        buffer.value = value
        return value

    def note_freed(self, buffer: Buffer, before_op: int | None = None) -> None:
        """The forward pass has let go of a buffer, though memfit may still hold it."""
        if buffer.freed_at is None:
            buffer.freed_at = len(self.ops) if before_op is None else before_op

    def note_deaths(self) -> None:
        while self.dead:
            # An interrupt may have struck before it got its address.
            if buffer := self.by_address.pop(getattr(self.dead.pop(), "address", 0), None):
                self.note_freed(buffer)

    def living(self) -> Iterator[tuple[Buffer, UntypedStorage]]:
        self.note_deaths()
        for buffer in list(self.by_address.values()):
            storage = buffer.storage() if buffer.storage else None
            if storage is not None:
                yield buffer, storage

    def close(self) -> None:
        """Stop following storages."""
        for buffer in self.buffers:
            buffer.storage = None
        self.by_address.clear()
        self.examples.clear()
        self.dead.clear()
