"""Telling whether the rest of a backward pass still reads a weight whose gradient is complete.

Usually it does not, since each node that has saved the weight also leads to its gradient. But:

    y = last(x @ last.weight.detach())    the product's node has saved an alias of the weight
    with no_grad(): gate = last(x)        a replay may need the weight to recompute `gate`

An alias shows in the count of the tensors on the weight's storage. Replays and checkpoint regions
are asked.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.optimizers import checkpoints
from memfit.optimizers.discovery import instances_of


class Use(NamedTuple):
    is_ahead: bool
    tensors: int
    """How many the reader has on the storage, whether it will read them or not."""


class Reader(Protocol):
    @property
    def is_alive(self) -> bool: ...

    def use_of(self, storage: UntypedStorage) -> Use: ...


_readers: list[Reader] = []


def register(reader: Reader) -> None:
    _readers.append(reader)
    for dead in [each for each in _readers if not each.is_alive]:
        if dead in _readers:
            _readers.remove(dead)


class WeightReaders:
    def __init__(self) -> None:
        self._in_state_dicts: dict[int, list[weakref.ref[Tensor]]] = {}
        """By storage. A loop that has saved a checkpoint may still hold an alias of each weight."""
        self._unexplained: dict[int, int] = {}
        self._searched_in = -1

    def may_read(self, weight: Tensor) -> bool:
        storage = weight.untyped_storage()
        uses = [reader.use_of(storage) for reader in list(_readers)]
        if any(use.is_ahead for use in uses) or checkpoints.will_be_read(weight):
            return True
        aliases = _torch.tensor_count(storage) - 1 - sum(use.tensors for use in uses)
        key, backward_pass = _torch.address_of(storage), _torch.backward_pass_id()
        if aliases - self._idle_aliases(key) > self._unexplained.get(key, 0):
            if self._searched_in != backward_pass:
                self._searched_in, self._in_state_dicts = backward_pass, _aliases_in_state_dicts()
            self._unexplained[key] = aliases - self._idle_aliases(key)
        return aliases > self._idle_aliases(key)

    def state_dict_aliases(self, weight: Tensor) -> list[Tensor]:
        references = self._in_state_dicts.get(_torch.address_of(weight.untyped_storage()), ())
        return [alias for reference in references if (alias := reference()) is not None]

    def _idle_aliases(self, key: int) -> int:
        aliases = (reference() for reference in self._in_state_dicts.get(key, ()))
        return sum(a is not None and not optim_hooks.is_held_by_autograd(a) for a in aliases)


def _aliases_in_state_dicts() -> dict[int, list[weakref.ref[Tensor]]]:
    tables = [table for table in instances_of(OrderedDict) if type(table) is OrderedDict]
    tensors = {id(t): t for table in tables for t in list(table.values()) if type(t) is Tensor}
    found = defaultdict(list)
    for tensor in tensors.values():
        if _torch.is_ordinary(tensor) and not tensor.requires_grad:
            found[_torch.address_of(tensor.untyped_storage())].append(weakref.ref(tensor))
    return dict(found)
