"""What the recorder tells, and asks of, whoever holds the tensors."""

from __future__ import annotations

from collections.abc import Callable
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


class Listener(Protocol):
    def planned_step(self) -> OpRecord | None:
        """The one that a plan has next."""

    def before_op(self, func: Any) -> None: ...

    def captured_arguments(self) -> Any:
        """For `OpRecord.arguments`."""

    def after_op(self, op: OpRecord) -> None: ...

    def on_node(self, result: Tensor) -> None:
        """The last op's result has got its autograd node."""

    def on_value(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """An op has made a buffer, or written to it."""

    def before_write(self, buffer: Buffer, storage: UntypedStorage, intact: bool = True) -> None:
        """It is no longer `intact` if the write has come unannounced."""

    def require_saving(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        """A buffer may have been written to, and no op says how."""

    def hold_for_replay(self, read: TensorArgument, result_bytes: int) -> ValueRecord | None:
        """Hold on to an input that can't be recomputed, or decline. May answer with a copy."""

    def making_room(self, work: Callable[..., Result], *args: Any) -> Result:
        """Do the work, and if memory runs out, perhaps free some and do it once more."""

    def hold_copy(self, storage: UntypedStorage) -> ValueRecord:
        """Hold on to a storage that only replays read."""
