"""What the recorder tells, and asks of, whoever holds the tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, UntypedStorage

from memfit.tape.effects import Role
from memfit.tape.layout import Layout
from memfit.tape.precedent import Precedent
from memfit.tape.values import Buffer, Op, Value


class Listener(Protocol):
    precedents: dict[int, Precedent] | None
    """By the op's index, for as long as the call runs the ops of an earlier one."""

    def node_made(self, result: Tensor) -> bool:
        """The last op's result has got its node. Returns whether that was of any use."""

    def op_starts(self, op: Op) -> None: ...

    def op_ends(self, op: Op) -> None: ...

    def value_made(self, buffer: Buffer, storage: UntypedStorage) -> None: ...

    def value_ends(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """A buffer is about to be written to."""

    def pin(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        """A buffer may have been written to, and no op says how."""

    def secure(self, read: Argument, result_bytes: int) -> Value | None:
        """Hold on to a pinned input for replays, or decline. May answer with a copy's value."""

    def hold_note(self, storage: UntypedStorage) -> Value:
        """Hold on to a storage that only replays read."""


@dataclass(slots=True)
class Argument:
    tensor: Tensor
    storage: UntypedStorage
    buffer: Buffer
    value: Value
    layout: Layout
    role: Role
    loses_mark: bool = False
    """Whether the op's kernel takes writable pointers to what it only reads."""
