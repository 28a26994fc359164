"""Snapshots of the tensors that a call reads, so that a replay gets the same values.

Copying them all would cost the memory that reversible layers are there to save. So a copy is kept
only where it is small or the call itself writes to the tensor. Any other tensor is guarded:

    a batch norm's running mean        copied, and the replay updates a copy of that copy
    a weight that the call clips       copied, since the replay has to clip it again
    any other weight, a large mask     guarded, and a write before backward raises
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch.thread_contexts import is_managed_by_fsdp
from memfit.errors import OverwrittenError
from memfit.ops.settings import Undo
from memfit.tape.writes import WriteGuard

ALWAYS_COPIED_BYTES = 2**14
"""A batch norm's statistics fit, and a mask that all branches share does not."""


class MutationGuard:
    """Tells whether a tensor has been written to, even if that did not bump its version."""

    __slots__ = ("_alias", "_guard", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, _torch.version_of(tensor)
        self._alias = tensor.detach()
        """It stays on the same bytes if the tensor's `data` is set."""
        self._guard = WriteGuard(tensor) if _torch.is_ordinary(tensor) else None

    def is_broken(self) -> bool:
        tensor, alias, guard = self._tensor, self._alias, self._guard
        if _torch.version_of(tensor) != self._version:
            return True
        if guard is None:
            return False
        if guard.is_broken(alias):
            return True
        if _metadata_of(tensor) != _metadata_of(alias):
            return True
        return _start_of(tensor) != _start_of(alias) and not torch.equal(tensor, alias)


def _metadata_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _start_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage(), tensor.storage_offset()


class MutationGuards:
    """One for each weight and argument of a sequence, however many of its steps read that."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._by_id: dict[int, MutationGuard] = {}
        # All at once, which takes a fraction of the time that it takes between large kernels.
        for module in itertools.filterfalse(is_managed_by_fsdp, modules):
            for weight in _torch.weights_of(module):
                self.of(weight)

    def of(self, tensor: Tensor) -> MutationGuard:
        return self._by_id.get(id(tensor)) or self.renewed(tensor)

    def renewed(self, tensor: Tensor) -> MutationGuard:
        guard = self._by_id[id(tensor)] = MutationGuard(tensor)
        return guard


class TensorSnapshot:
    """Make it just before the call, and call `after_call` just after."""

    __slots__ = ("_guard", "_requires_grad", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._requires_grad = tensor, tensor.requires_grad
        self._guard: MutationGuard | None = None

    def after_call(self) -> None:
        raise NotImplementedError

    def for_replay(self, undo: Undo) -> Tensor:
        raise NotImplementedError

    def is_overwritten(self) -> bool:
        return self._guard is not None and self._guard.is_broken()


class WeightSnapshot(TensorSnapshot):
    """A parameter or an argument, which must stay as the call has left it."""

    __slots__ = ("_copy", "_guards", "is_isolated")

    def __init__(self, tensor: Tensor, guards: MutationGuards) -> None:
        super().__init__(tensor)
        self._guards, self._guard = guards, guards.of(tensor)
        self.is_isolated = False
        """Whether the replay gets another leaf, since it may add to that one's `grad`."""
        # The gradient will need as much room, so the copy does not raise the peak.
        is_trained = self._requires_grad and tensor.is_leaf
        self._copy = tensor.detach().clone() if is_trained or _is_small(tensor) else None
        """It is kept only if the call itself writes to the tensor, as to initialize or clip it."""

    def after_call(self) -> None:
        if self._copy is not None and self.is_overwritten():
            self._guard = self._guards.renewed(self.tensor)
        else:
            self._copy = None

    def for_replay(self, undo: Undo) -> Tensor:
        tensor = self.tensor
        if self._copy is not None or self.is_isolated:
            data = tensor.detach() if self._copy is None else self._copy.clone()
            duplicate = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
            vars(duplicate).update(vars(tensor))
            return duplicate.requires_grad_(self._requires_grad)
        # What an op saves depends on which of its inputs require gradients.
        if tensor.requires_grad != self._requires_grad:
            if not tensor.is_leaf:
                return tensor.detach()
            undo.append(partial(tensor.requires_grad_, tensor.requires_grad))
            tensor.requires_grad_(self._requires_grad)
        return tensor


class BufferSnapshot(TensorSnapshot):
    """A buffer or a plain attribute, which the call may update without bumping its version."""

    __slots__ = ("_copy",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._copy: Tensor | None = (tensor.detach() if self._requires_grad else tensor).clone()
        if not _is_small(tensor):
            self._guard = MutationGuard(tensor.detach() if tensor.grad_fn else tensor)

    def after_call(self) -> None:
        if self.is_overwritten():  # by the call itself, so the copy is needed
            self._guard = None
        elif self._guard:
            self._copy = None
        if self.tensor.grad_fn:  # its graph may refer to this snapshot, or to every earlier call
            self.tensor = self.tensor.detach().requires_grad_()

    def for_replay(self, undo: Undo) -> Tensor:
        if self._copy is not None:
            return self._copy.requires_grad_(self._requires_grad).clone()
        if self.is_overwritten():
            return torch.empty(0).as_subclass(_Overwritten)
        if self.tensor.requires_grad != self._requires_grad:
            return self.tensor.detach().requires_grad_(self._requires_grad)
        return self.tensor

    def storage_address(self) -> int | None:
        if self._copy is None or not _torch.is_ordinary(self.tensor):
            return None
        return _torch.address_of(self.tensor.untyped_storage())


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= ALWAYS_COPIED_BYTES


class _Overwritten(Tensor):
    """Stands for a tensor that has changed, which does no harm unless the call reads it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise OverwrittenError(
            "A buffer or a tensor attribute that a block of a ReversibleSequential reads has been "
            "modified by an inplace operation since the forward pass. Change it after the "
            "backward pass, or assign a new tensor."
        )
