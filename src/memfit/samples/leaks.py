"""Samples' values that come back by a way no op shows: as a number, or through shared memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ownership.calls import OpCall
from memfit.samples.guesses import TensorState
from memfit.samples.marks import Kind, Mixed


class Leaks:
    def __init__(self) -> None:
        self._numbers: dict[float, TensorState] = {}
        self._storages: Any = WeakIdKeyDictionary()
        self._index: tuple[int, TensorState] | None = None
        """What the last op gave to Python, if that is a whole number."""

    def note_number(self, number: object, state: TensorState) -> None:
        """For `item()`. Only its value can tell it again, so a count or a round one is let go."""
        if isinstance(number, int):
            self._index = number, state
        if not isinstance(number, float) or number.is_integer() or number == float(f"{number:.4g}"):
            return
        if isinstance(mark := state.mark(), Mixed) and not mark.is_whole:
            self._numbers[number] = state.mixed_part().changed(
                lambda each: each.fully_mixed() if isinstance(each, Mixed) else each
            )

    def among_arguments(self, call: OpCall) -> TensorState | None:
        numbers = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, float))
        return next(filter(None, map(self._numbers.get, numbers)), None) if self._numbers else None

    def index_of(self, call: OpCall) -> TensorState | None:
        """In `table[label]` the label turns into a number just before the op. Ask for every op."""
        index, self._index = self._index, None
        return index[1] if index and call.name == "select" and call["index"] == index[0] else None

    def note_write(self, tensor: Tensor, state: TensorState) -> None:
        is_mixed = isinstance(mark := state.mark(), Mixed) and mark.kind is not Kind.PAIRS
        if is_mixed and _torch.is_ordinary(tensor):
            self._storages[tensor.untyped_storage()] = state.mixed_part()
        elif self._storages and _fills_its_storage(tensor):
            self._storages.pop(tensor.untyped_storage(), None)

    def in_memory_of(self, tensor: Tensor) -> TensorState | None:
        """As after a write through `tensor.data`, or through another view."""
        if not self._storages or not _torch.is_ordinary(tensor):
            return None
        state: TensorState | None = self._storages.get(tensor.untyped_storage())
        return state


def _fills_its_storage(tensor: Tensor) -> bool:
    return _torch.is_ordinary(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
