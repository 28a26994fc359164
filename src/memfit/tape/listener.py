"""What the recorder tells, and asks of, whoever holds the tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor, UntypedStorage

from memfit.layout import Layout
from memfit.ops import Role
from memfit.tape.records import Buffer, OpRecord, ValueRecord

Result = TypeVar("Result")


@dataclass(slots=True)
class TensorArgument:
    tensor: Tensor
    storage: UntypedStorage
    buffer: Buffer
    value: ValueRecord
    layout: Layout
    role: Role
    loses_mark: bool = False
    """Whether the op's kernel takes writable pointers to what it only reads."""


class Listener(Protocol):
    expected_ops: Sequence[OpRecord]
    """Those of the plan, for as long as the call follows one."""
    dropped: Container[int]
    """New values that it has no use for, unless they must be saved."""

    def before_op(self, func: Any) -> None: ...

    def after_op(self, op: OpRecord, is_alike: bool) -> None:
        """Not for the expected record itself. `is_alike` says that only sizes or numbers differ."""

    def on_node(self, result: Tensor) -> bool:
        """The last op's result has got its autograd node. Returns whether that was of any use."""

    def on_value(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """An op has made a buffer, or written to it."""

    def before_write(self, buffer: Buffer, storage: UntypedStorage) -> None: ...

    def require_saving(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        """A buffer may have been written to, and no op says how."""

    def hold_for_replay(self, read: TensorArgument, result_bytes: int) -> ValueRecord | None:
        """Hold on to an input that can't be recomputed, or decline. May answer with a copy."""

    def make_room(self, error: Exception) -> bool:
        """Whether it has freed memory, so that the work which raised this may be tried again."""

    def making_room(self, work: Callable[..., Result], *args: Any) -> Result:
        """Do the work, and if memory runs out, perhaps free some and do it once more."""

    def hold_copy(self, storage: UntypedStorage) -> ValueRecord:
        """Hold on to a storage that only replays read."""
