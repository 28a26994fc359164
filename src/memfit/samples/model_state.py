"""Under a clip, keeps the samples out of the model's own tensors, and undoes a refused step.

Running statistics and codebooks are saved with the model, but no clip or noise covers them. That
also holds for a tensor in a plain attribute, if the model computes with it in the next step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ops.info import WRITES
from memfit.ownership.calls import OpCall, tensors_in
from memfit.samples.errors import SampleError


class _Slot(NamedTuple):
    """Where a module holds a tensor. A buffer may be None until the first step."""

    name: str
    registry: dict[str, Any]
    key: str
    value: Tensor | None
    memory: Tensor | None
    """An alias, which stays on the storage even if the value's `data` is replaced."""
    is_attribute: bool
    """As against a parameter or a buffer."""

    @property
    def storage(self) -> UntypedStorage | None:
        return None if self.memory is None else self.memory.untyped_storage()


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = {slot.name: slot for slot in self._slots()}
        self._storages = {id(x.storage) for x in self._before.values() if x.memory is not None}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        """By the id of a storage that was written to: its bytes, and a copy from before."""
        self._computed_with: set[int] = set()
        """The ids of the storages that have met activations."""
        self._with_samples: Any = WeakIdKeyDictionary()
        """The storages that anything of a sample has gone into."""

    def note_samples(self, tensor: Tensor) -> None:
        if _torch.is_ordinary(tensor):
            self._with_samples[tensor.untyped_storage()] = True

    def note_early(self, is_marked: Callable[[Tensor], object]) -> None:
        """For what was written before the model's first call."""
        for slot in self._slots():
            if slot.value is not None and is_marked(slot.value):
                self.note_samples(slot.value)

    def save_before(self, call: OpCall) -> None:
        for storage in _storages_of(_written_by(call)):
            if id(storage) in self._storages and id(storage) not in self._copies:
                whole = _torch.empty_tensor_on(storage)
                whole = whole.as_strided((storage.nbytes(),), (1,))
                self._copies[id(storage)] = whole, whole.clone()

    def follow(
        self, call: OpCall, results: list[Tensor], is_marked: Callable[[Tensor], object]
    ) -> None:
        if call.info.reads_shape_only:
            return
        storages = _storages_of(call.tensors)
        if any(x.requires_grad and x.numel() > 1 for x in call.tensors) and torch.is_grad_enabled():
            self._computed_with.update(self._storages.intersection(map(id, storages)))
        if call.info.is_view:
            return
        # Gradients have no marks, so in the backward pass any operand may hold samples.
        may_read_gradient = _torch.in_backward() and not torch.is_grad_enabled()
        if (
            any(storage in self._with_samples for storage in storages)
            or any(map(is_marked, results))
            or (may_read_gradient and not self._storages.issuperset(map(id, storages)))
        ):
            for tensor in results + _written_by(call):
                self.note_samples(tensor)

    def check(self) -> None:
        for slot in self._slots():
            if slot.storage is None or slot.storage not in self._with_samples:
                continue
            old = self._before[slot.name].storage if slot.name in self._before else None
            if slot.is_attribute and id(old) not in self._computed_with:
                continue  # a cache or a log
            copy = self._copies.get(id(old))
            if old is slot.storage and (copy is None or torch.equal(*copy)):
                continue
            raise SampleError(
                f"{slot.name} takes in values of the samples, which no clip bounds. Keep it fixed: "
                "call eval() on its module, or turn off track_running_stats, max_norm or the like."
            )

    def restore(self) -> None:
        for slot in list(self._slots()):
            if slot.name not in self._before and not slot.is_attribute:
                del slot.registry[slot.key]
        for whole, copy in self._copies.values():
            whole.copy_(copy)
        for slot in self._before.values():
            slot.registry[slot.key] = slot.value
            if slot.value is None or slot.memory is None:
                continue
            if slot.value.untyped_storage() is not slot.storage:
                slot.value.data = slot.memory

    def _slots(self) -> Iterator[_Slot]:
        for prefix, module in self._model.named_modules():
            for registry in _torch.registries_of(module):
                is_attribute = registry is vars(module)
                for key, value in registry.items() if isinstance(registry, dict) else ():
                    if isinstance(value, Tensor) or (value is None and not is_attribute):
                        name = f"{prefix}.{key}" if prefix else key
                        yield _Slot(name, registry, key, value, _alias_of(value), is_attribute)


def _alias_of(value: Tensor | None) -> Tensor | None:
    if value is None or nn.parameter.is_lazy(value) or not _torch.is_ordinary(value):
        return None
    return _torch.detached(value)


def _storages_of(tensors: list[Tensor]) -> list[Any]:
    return [x.untyped_storage() for x in tensors if _torch.is_ordinary(x)]


def _written_by(call: OpCall) -> list[Tensor]:
    roles = call.info.roles_for(call.args, call.kwargs)
    arguments: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    return tensors_in([value for key, value in arguments if roles.get(key) in WRITES])
