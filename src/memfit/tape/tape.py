"""The tape's books: which storage holds which value, and for how long."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import UntypedStorage

from memfit import _torch
from memfit.errors import MemfitError
from memfit.tape.values import Buffer, Op, Value

MAX_OPS = 250_000
"""Views do not count. A language model has about fifty ops a layer."""


class Tape:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self.buffers: list[Buffer] = []
        self._living: dict[int, Buffer] = {}
        self._on_death: Any = self._bury  # bound once, and not for every buffer

    def append(self, op: Op) -> None:
        if len(self.ops) >= MAX_OPS:
            raise MemfitError(
                f"This call has run {MAX_OPS:,} ops, the most that memfit records. Optimize a "
                "smaller part, such as one stretch of the sequence, and call that repeatedly."
            )
        self.ops.append(op)

    def find(self, storage: UntypedStorage) -> Buffer | None:
        return self._living.get(_torch.address_of(storage))

    def buffer_of(self, storage: UntypedStorage) -> Buffer:
        """A storage's record. One that no op on the tape has made is a source."""
        buffer = self.find(storage)
        if buffer is None:
            buffer = self.add_buffer(storage, born=None)
            self.set_value(buffer, None, "it is older than the call").is_untouched = True
        return buffer

    def add_buffer(self, storage: UntypedStorage, born: int | None) -> Buffer:
        address = _torch.address_of(storage)
        buffer = Buffer(storage.nbytes(), storage.device, born, last_read=len(self.ops))
        buffer.storage = weakref.KeyedRef(storage, self._on_death, address)
        self._living[address] = buffer
        self.buffers.append(buffer)
        return buffer

    def add_value(
        self, nbytes: int, device: torch.device, op: int | None, pin: str | None
    ) -> Value:
        value = Value(len(self.values), nbytes, device, op, pin)
        self.values.append(value)
        return value

    def set_value(self, buffer: Buffer, op: int | None, pin: str | None) -> Value:
        buffer.value = self.add_value(buffer.nbytes, buffer.device, op, pin)
        buffer.value.is_source = buffer.born is None
        return buffer.value

    def note_death(self, buffer: Buffer, before_op: int | None = None) -> None:
        """The forward pass has let go of a buffer, though memfit may still hold it."""
        if buffer.died is None:
            buffer.died = len(self.ops) if before_op is None else before_op

    def _bury(self, reference: weakref.KeyedRef[int, UntypedStorage]) -> None:
        if buffer := self._living.pop(reference.key, None):
            self.note_death(buffer)

    def living(self) -> Iterator[tuple[Buffer, UntypedStorage]]:
        for buffer in list(self._living.values()):
            storage = buffer.storage() if buffer.storage else None
            if storage is not None:
                yield buffer, storage

    def close(self) -> None:
        """Stop following storages. This also breaks the cycles through the weak references."""
        for buffer in self.buffers:
            buffer.storage = None
        self._living.clear()
        self._on_death = None
