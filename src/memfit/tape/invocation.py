"""An op on its way through the recorder, with its real arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memfit.ops import WRITES, OpInfo, Role
from memfit.ops.replayable import why_not_replayable
from memfit.tape.listener import TensorArgument
from memfit.tape.records import OpRecord


@dataclass(slots=True)
class Invocation:
    op: OpRecord
    info: OpInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arguments: list[TensorArgument]
    device: torch.device
    are_ordinary: bool
    written: list[TensorArgument] = field(init=False)
    """One argument for each storage that is written to."""

    def __post_init__(self) -> None:
        self.written = list({a.buffer: a for a in self.arguments if a.role in WRITES}.values())

    @property
    def roles(self) -> list[Role]:
        return [argument.role for argument in self.arguments]

    def set_roles(self, roles: Sequence[Role]) -> None:
        for argument, role in zip(self.arguments, roles, strict=True):
            argument.role = role
        self.__post_init__()

    def why_not_replayed(self) -> str | None:
        tensors = [(each.layout, each.role) for each in self.arguments]
        return why_not_replayable(self.info, self.args, self.kwargs, tensors, self.device)

    def refilled(self, results: list[Tensor]) -> TensorArgument | None:
        """A buffer from before the call that the op overwrites whole, as `slot.copy_(weight)` does.

        What it held does not matter then, so it is no obstacle to a replay.
        """
        if len(self.written) != 1 or len(results) != 1:
            return None
        target = self.written[0]
        if target.role is not Role.FILL or target.buffer.allocated_at is not None:
            return None
        is_whole = target.layout.is_dense and target.layout.nbytes == target.buffer.nbytes
        is_unread = sum(each.buffer is target.buffer for each in self.arguments) == 1
        is_result = results[0].untyped_storage() is target.storage
        # What NumPy has an array on can't be marked.
        can_be_marked = target.storage.resizable()
        return target if is_whole and is_unread and is_result and can_be_marked else None
