"""Looking at each saved tensor once more, at the moment when the model lets go of it.

Plain PyTorch holds the very tensor that was saved, so backward sees all that happens to it later:

    y = gelu(x)
    x.data = x.data.sign()      # gelu's backward now reads the signs
    x.detach().numpy()[:] = 0   # or zeros

No op need follow that would show this to the recorder. So the watch holds each saved tensor, and an
alias on its storage, until nobody else does. It checks them then, before the next op allocates.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.tape.records import Buffer
from memfit.tape.tape import Tape
from memfit.training.runtime.handles import Handle, SavedTensor, VersionGuard

Key = TypeVar("Key")
Check = Callable[[Buffer, Tensor], object]
RECENT = 32
"""So many are polled at each op. Any others wait their turn, so that the cost stays linear."""


class SavedWatch:
    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._saves: dict[int, list[SavedTensor]] = {}
        """Both by the tensor's `id`."""
        self._storages: dict[Buffer, tuple[UntypedStorage, dict[VersionGuard, Tensor]]] = {}
        """Each with the aliases that the watch has made on it."""
        self._polls = 0

    def guard_version(
        self, tensor: Tensor, buffer: Buffer, storage: UntypedStorage
    ) -> VersionGuard:
        with _torch.without_torch_function():
            guard = VersionGuard(alias := _torch.detached(tensor))
        self._storages.setdefault(buffer, (storage, {}))[1][guard] = alias
        return guard

    def add(self, saved: SavedTensor, tensor: Tensor) -> None:
        self._tensors[id(tensor)] = tensor
        self._saves.setdefault(id(tensor), []).append(saved)

    def poll(self, check: Check) -> None:
        """Let go of all that the model has let go of. `check` sees each such storage first."""
        self._polls += 1
        tensors, storages = self._tensors, self._storages
        # The two references are the table's and the argument. A view holds its base, so go on.
        while unused := [key for key in self._due(tensors) if sys.getrefcount(tensors[key]) == 2]:
            for key in unused:
                for saved in self._saves.pop(key):
                    saved.follow_rebinding()
                del tensors[key]
        for buffer in list(self._due(storages)):
            if _torch.tensor_count(storages[buffer][0]) == len(storages[buffer][1]):
                self._release(buffer, check, is_shared=False)

    def finish(self, check: Check) -> None:
        """The handles take over the tensors that outlive the call."""
        self._polls = -1  # so that all are due
        self.poll(check)
        for key, tensor in self._tensors.items():
            for saved in self._saves[key]:
                if handle := saved.handle():
                    handle.take_over(tensor)
        self.clear(check)

    def clear(self, check: Check = lambda *_: None) -> None:
        for buffer in list(self._storages):
            self._release(buffer, check, is_shared=True)
        self._tensors.clear()
        self._saves.clear()

    def _release(self, buffer: Buffer, check: Check, is_shared: bool) -> None:
        """If others can still write, a guard goes on with a tensor that holds no memory."""
        for guard, alias in self._storages.pop(buffer)[1].items():
            check(buffer, alias)
            if guard.tensor is alias:
                guard.final = _torch.version_of(alias)
                guard.tensor = _torch.version_counter_of(alias) if is_shared else None

    def _due(self, table: dict[Key, Any]) -> Iterable[Key]:
        if self._polls % (len(table) // RECENT + 1):
            return itertools.islice(reversed(table), RECENT)
        return table


class OutputWatch:
    """Tells which of the values that outlived a call the caller has let go of since."""

    def __init__(self, tape: Tape, saves: list[SavedTensor], values: Collection[int]) -> None:
        self._storages = {
            b.value.index: weakref.ref(s) for b, s in tape.living() if b.value.index in values
        }
        self._handles = [s.handle for s in saves if (handle := s.handle()) and handle.if_rebound]

    def dropped(self) -> frozenset[int]:
        _release_unused([handle for reference in self._handles if (handle := reference())])
        return frozenset(
            value
            for value, reference in self._storages.items()
            if (storage := reference()) is None or not _torch.has_tensors(storage)
        )


def _release_unused(handles: list[Handle]) -> None:
    """Take from these handles the tensors that only they still hold, unless those are rebound."""
    holders: dict[int, list[Handle]] = {}
    for handle in handles:
        if handle.tensor is not None and handle.override() is None:
            holders.setdefault(id(handle.tensor), []).append(handle)
    while unused := [
        k for k, own in holders.items() if sys.getrefcount(own[0].tensor) == len(own) + 1
    ]:
        for key in unused:
            for handle in holders.pop(key):
                handle.tensor = None
