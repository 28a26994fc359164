"""What some dicts, lists and sets held at one time, and putting that back for a while.

A module's attributes, parameters, buffers and hooks all live in such containers:

    snapshot = ContainerSnapshot([vars(module)], ...)
    module.scale = 2.0
    snapshot.restore(..., undo)    # the old `scale` is back, until `undo` is run
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.device.random_restorers import generator_restorer
from memfit.nn.tensor_snapshot import TensorSnapshot
from memfit.ops.settings import Undo
from memfit.python_state.containers import contents, refill

MOST_ITEMS = 64
"""A longer container is taken for a table or a log, which would be slow to go through each time."""
_CONTAINERS = frozenset({dict, collections.OrderedDict, collections.defaultdict, list, set})
_PLAIN = frozenset({type(None), bool, int, float, str})
Capture = Callable[[Tensor], TensorSnapshot]


class ContainerSnapshot:
    """Containers are restored in place, since other objects may share them."""

    def __init__(self, containers: Iterable[Any], capture: Capture, seen: set[int]) -> None:
        """Nested ones count too, unless their id is in `seen`. `capture` snapshots a tensor."""
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any, list[Any]]] = []
        """Each container with its items, and the keys of the items that have snapshots in them."""
        self._generators: list[tuple[torch.Generator, Callable[[], object]]] = []
        for container in containers:
            self._note(container, capture, seen)

    def _note(self, container: Any, capture: Capture, seen: set[int]) -> None:
        if not container:
            self._empty.append(container)
            return
        seen.add(id(container))
        items, captured = _items_of(container), []
        for key, item in items.items() if type(items) is dict else enumerate(items):
            if type(item) in _CONTAINERS and not item:  # as most of a module's are
                self._empty.append(item)
            elif type(item) not in _PLAIN and (new := self._noted(item, capture, seen)) is not item:
                items[key] = new
                captured.append(key)
        self._filled.append((container, items, captured))

    def _noted(self, item: Any, capture: Capture, seen: set[int]) -> Any:
        """The item, with each tensor in it replaced by its snapshot."""
        kind = type(item)
        if kind in _CONTAINERS:
            if id(item) not in seen and len(item) <= MOST_ITEMS:
                self._note(item, capture, seen)
        elif kind is tuple:
            if len(item) <= MOST_ITEMS and not _PLAIN.issuperset(map(type, item)):
                return tuple([self._noted(each, capture, seen) for each in item])
        elif kind is torch.Generator:
            self._generators.append((item, generator_restorer(item)))
        elif isinstance(item, Tensor):
            return capture(item)
        return item

    def restore(self, tensor_for: Callable[[TensorSnapshot], Tensor], undo: Undo) -> None:
        """`undo` also takes back what is written to the containers afterwards."""
        in_use = [*filter(None, self._empty), *(container for container, _, _ in self._filled)]
        undo.append(partial(self._put_back, [(each, contents(each)) for each in in_use]))
        for container in filter(None, self._empty):
            container.clear()
        for container, items, captured in self._filled:
            if captured:
                items = items.copy()
                for key in captured:
                    items[key] = _filled_in(items[key], tensor_for)
            refill(container, items)
        for generator, restore in self._generators:
            undo.append(generator_restorer(generator))
            restore()

    def _put_back(self, earlier: list[tuple[Any, Any]]) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in earlier:
            refill(container, items)


def _filled_in(item: Any, tensor_for: Callable[[TensorSnapshot], Tensor]) -> Any:
    if type(item) is tuple:
        return tuple([_filled_in(each, tensor_for) for each in item])
    return tensor_for(item) if isinstance(item, TensorSnapshot) else item


def _items_of(container: Any) -> Any:
    """In a form in which an item can be replaced."""
    return list(container) if type(container) is set else contents(container)
