"""Looking at each saved tensor once more, at the moment when the model lets go of it.

Plain PyTorch holds the very tensor that was saved, so backward sees all that happens to it later:

    y = gelu(x)
    x.data = x.data.sign()      # gelu's backward now reads the signs
    x.detach().numpy()[:] = 0   # or zeros

No op need follow that would show this to the recorder. So the watch holds each saved tensor, and an
alias on its storage, until nobody else does. It checks them then, before the next op allocates.
A plan says at which op that will be. Without one, or if it is later, the watch tries at each op.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.runtime.handles import Handle, SavedTensor
from memfit.tape.records import Buffer

RECENT = 32
"""So many are tried at each op. Any others wait their turn, so that the cost stays linear."""


class Watched(NamedTuple):
    buffer: Buffer
    storage: UntypedStorage
    saves: list[SavedTensor]
    aliases: list[Tensor]
    """One for each save."""
    tensors: list[Tensor]


Release = Callable[[Watched, bool], object]
"""Is told whether others still have tensors on the storage."""


class SavedWatch:
    def __init__(self) -> None:
        self._watched: dict[Buffer, Watched] = {}
        self.due: dict[int | None, list[Watched]] = {}
        """By the op before which the plan expects them to be let go of."""
        self.polled: dict[Buffer, Watched] = {}

    def add(
        self, saved: SavedTensor, tensor: Tensor, storage: UntypedStorage, due: int | None
    ) -> None:
        """`due` is -1 if it is not known, and None for the end of the call."""
        alias: Any = saved.alias
        if watched := self._watched.get(buffer := saved.buffer):
            watched.saves.append(saved)
            watched.aliases.append(alias)
            watched.tensors.append(tensor)
            return
        watched = self._watched[buffer] = Watched(buffer, storage, [saved], [alias], [tensor])
        if due == -1:
            self.polled[buffer] = watched
        else:
            self.due.setdefault(due, []).append(watched)

    def forget_plan(self) -> None:
        self.due.clear()
        self.polled.update(self._watched)

    def poll(self, index: int, release: Release) -> None:
        """Before the op of this index, let go of all that the model has let go of."""
        if polled := self.polled:
            is_everyones_turn = not index % (len(polled) // RECENT + 1)
            for watched in list(
                islice(reversed(polled.values()), None if is_everyones_turn else RECENT)
            ):
                is_its_turn = not index % (len(watched.saves) // RECENT + 1)
                if is_its_turn and self._try(watched, index, release):
                    del polled[watched.buffer]
        for watched in self.due.pop(index, ()):
            if not self._try(watched, index, release):
                polled[watched.buffer] = watched

    def _try(self, watched: Watched, index: int, release: Release) -> bool:
        """Whether anyone else holds a tensor shows by letting go of it."""
        buffer, storage, saves, aliases, tensors = watched
        for saved in saves:
            if (tensor := saved.tensor()) is not None and saved.is_rebound(tensor):
                saved.follow_rebinding()
        tensor = None
        tensors.clear()
        if _torch.tensor_count(storage) > len(aliases):
            tensors += [tensor for saved in saves if (tensor := saved.tensor()) is not None]
            return False
        del self._watched[buffer]
        saves[0].released_at = index
        self._end(watched, release, is_shared=False)
        return True

    def try_all(self, index: int, release: Release) -> None:
        self.forget_plan()
        for watched in list(self._watched.values()):
            if self._try(watched, index, release):
                del self.polled[watched.buffer]

    def finish(self, index: int, release: Release) -> None:
        """The handles take over the tensors that outlive the call."""
        self.try_all(index, release)
        for watched in self._watched.values():
            for saved in watched.saves:
                if (handle := saved.handle()) and (tensor := saved.tensor()) is not None:
                    handle.take_over(tensor)
        self.clear(release)

    def clear(self, release: Release = lambda *_: None) -> None:
        self.due.clear()
        self.polled.clear()
        while self._watched:
            self._end(self._watched.popitem()[1], release, is_shared=True)

    def _end(self, watched: Watched, release: Release, is_shared: bool) -> None:
        """If others can still write, each goes on with an alias that holds no memory."""
        for saved, alias in zip(watched.saves, watched.aliases):  # noqa: B905
            if saved.alias is alias:
                saved.final_version = _torch.version_of(alias)
                saved.alias = _torch.version_counter_of(alias) if is_shared else None
        release(watched, is_shared)


class OutputWatch:
    """Tells which of the values that outlived a call the caller has let go of since."""

    def __init__(
        self, storages: dict[int, weakref.ref[UntypedStorage]], saves: list[SavedTensor]
    ) -> None:
        self._storages = storages
        shared = [saved.handle for saved in saves if saved.alias is not None]
        self._handles = [each for each in shared if (handle := each()) and handle.if_rebound]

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
