"""Tells data that is no argument of the model, such as labels, from the program's own tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit.ownership import indexing
from memfit.ownership.calls import OpCall, tensors_in


class ExternalTensors:
    """A tensor is external if no module holds it and no op in the block has made it."""

    def __init__(self, model: nn.Module) -> None:
        self._held = {id(x): x for module in model.modules() for x in _held_by(module)}
        self._known: Any = WeakIdKeyDictionary()
        self._literals: Any = WeakIdKeyDictionary()
        """Made from Python's lists or NumPy's arrays."""
        self._orders: Any = WeakIdKeyDictionary()
        """Indices that have picked rows before the model was called."""

    def is_held(self, tensor: object) -> bool:
        """By a module, so that all samples share it."""
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._held

    def is_literal(self, tensor: Tensor) -> bool:
        return tensor in self._literals

    def among(self, tensors: list[Tensor]) -> list[Tensor]:
        return [x for x in tensors if self._is_external(x)]

    def note_early(self, call: OpCall, results: list[Tensor]) -> None:
        """Before the model's first call, whatever comes from data or from chance is data."""
        for index in indexing.indices_in(call):
            self._orders[index] = True
        if not any(map(self._is_external, call.tensors)) and not call.info.is_random:
            self._admit(results)

    def note(self, call: OpCall, results: list[Tensor], is_in_loss: bool) -> None:
        if is_in_loss and call.name == "lift_fresh":
            self._literals[results[0]] = True
        elif not (is_in_loss and self._puts_in_order(call)):
            self._admit(results)

    def newly_read(self, call: OpCall, is_in_loss: bool) -> list[Tensor]:
        """Each is given once."""
        found = [x for x in call.tensors if self._is_external(x)]
        if not found or call.name == "lift_fresh" or (is_in_loss and self._puts_in_order(call)):
            return []
        self._admit(found)
        spelled_out = {id(x) for x in indexing.indices_in(call) if x in self._literals}  # x[:, [0]]
        return [x for x in found if id(x) not in spelled_out]

    def _is_external(self, tensor: Tensor) -> bool:
        return tensor not in self._known and not self.is_held(tensor)

    def _admit(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._known[tensor] = True

    def _puts_in_order(self, call: OpCall) -> bool:
        """As `y[order]` does after `model(x[order])`. The result is data in its own right."""
        is_read = call.name in ("index", "index_select") and self._is_external(call.tensors[0])
        return is_read and any(index in self._orders for index in indexing.indices_in(call))


def _held_by(module: nn.Module) -> Iterator[Tensor]:
    """Its buffers lie in a dictionary, as caches often do."""
    for value in vars(module).values():
        yield from tensors_in([*value.values()] if isinstance(value, dict) else value)
