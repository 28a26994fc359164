"""Telling whether the Python state that a graph was traced from is still the same.

A graph has built in all that the forward pass read: flags, submodules, hooks, globals. So each call
compares that state with a snapshot, in two steps:

1. By identity, in a few passes that run in C. This is all that a steady call pays.
2. If that fails, by value, with a new snapshot. After `set_adapter("b")` and `set_adapter("a")` the
   list of active adapters is another list, and the first graph serves again.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from memfit import _torch
from memfit._torch import nn_modules
from memfit.inference.hooks import global_hooks
from memfit.python_state.attributes import CELL, Attribute, Item, root_of, spelled, values_of
from memfit.python_state.containers import GENERATORS, is_same
from memfit.python_state.fingerprint import is_plain
from memfit.python_state.origins import attribute_names, computes_names, origin_of_file
from memfit.python_state.running_code import Code
from memfit.python_state.snapshot import Place, Record, Snapshot
from memfit.tape.writes import WriteGuard

UNNAMED_STEPS = 2
"""How many attributes that no code names are followed in a row, if some code computes names."""
_CONTAINERS = list, tuple, dict, OrderedDict, set, deque


class _Readable(Snapshot):
    """Goes only to attributes that the code may have read, and to any depth."""

    def __init__(self, model: nn.Module, code: Code, skipped: Iterable[Any]) -> None:
        self.named = {CELL}.union(*map(attribute_names, code))
        # A container runs its submodules without naming them.
        self.named.update(name.rpartition(".")[2] for name, _ in model.named_modules())
        own_code = (each for each in code if origin_of_file(each.co_filename).is_model_code)
        self._unnamed_steps = UNNAMED_STEPS if any(map(computes_names, own_code)) else 0
        super().__init__(model, skipped)
        for hook in global_hooks().values():
            self.add("(a global hook)", hook)
        for each, namespace in code.items():
            self.enter(each, namespace)

    def may_read(self, name: object) -> bool:
        return bool(self._unnamed_steps) or self.is_named(name)

    def is_named(self, step: object) -> bool:
        return not isinstance(step, str) or step in self.named or step.startswith("__")

    def _depth_at(self, place: Place, step: str | Item) -> int | None:
        if self.is_named(step):
            return place.depth
        return place.depth + 1 if place.depth < self._unnamed_steps else None


class _State:
    """What the forward pass may have read, as it is now."""

    def __init__(
        self, model: nn.Module, code: Code, state: Sequence[Attribute], skipped: Collection[Any]
    ) -> None:
        values = values_of(state, model)
        self.snapshot = _Readable(model, code, [*skipped, *values.values()])
        self._own = {id(module) for module in model.modules()}
        self._state = {(id(each.owner(model)), each.name) for each in values}
        self.watched: dict[Record, Any] = {
            record: self._watched_part(record, record.before)
            for record in self.snapshot.records
            if self._is_watched(record)
        }
        """Each record's contents, without what the graph doesn't depend on."""
        held = (value for part in self.watched.values() for value in _values_in(part))
        self._tensors = [value for value in held if isinstance(value, Tensor)]
        self.layouts = self._layouts()

        self._views: list[Any] = []
        self._mask: list[bool] = []
        self._slow: list[Record] = []
        for record in self.watched:
            self._add_views(record)
        self._lengths = list(map(len, self._views))
        self._items = list(self._current_items())
        self._owners = [each.owner for each in self.watched if each.role == "attributes"]
        self._types = list(map(type, self._owners))

    def is_untouched(self) -> bool:
        return (
            list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, self._current_items(), self._items))
            and list(map(type, self._owners)) == self._types
            and self._layouts() == self.layouts
            and not any(map(self.differences, self._slow))
        )

    def differences(self, record: Record) -> list[Any]:
        """The names in a record whose values have changed, or [None] if its contents have."""
        before, now = self.watched[record], self._watched_part(record, record.now())
        if not record.has_names:
            return [] if is_same(before, now) else [None]
        return [name for name in before | now if not is_same(before.get(name), now.get(name))]

    def description(self) -> list[Any]:
        """For `is_same`. A list or a dict stands in it as its number, so an equal one will do."""
        numbers = {
            id(record.container): (number,)
            for number, record in enumerate(self.watched)
            if type(record.container) in _CONTAINERS
        }
        description: list[Any] = [self._types, repr(self.layouts)]
        for part in self.watched.values():
            if isinstance(part, dict | list):
                keys = list(part) if isinstance(part, dict) else None
                description.append((keys, [numbers.get(id(v), v) for v in _values_in(part)]))
            else:
                description.append(part)
        return description

    def objects(self) -> set[int]:
        """The addresses of what this keeps alive and may be large."""
        values = (value for part in self.watched.values() for value in _values_in(part))
        return {id(v) for v in values if not is_plain(v) and type(v) not in _CONTAINERS}

    def _is_watched(self, record: Record) -> bool:
        if isinstance(
            record.container, GENERATORS
        ):  # a forward pass that draws from one is refused
            return False
        if record.role == "hooks":
            return any(record.container is each for each in nn_modules.hooks_of(record.owner))
        if record.role in ("buffers", "structure") and id(record.owner) in self._own:
            return record.container is nn_modules.submodules_of(record.owner)
        return True

    def _watched_part(self, record: Record, contents: Any) -> Any:
        if not record.has_names:
            return contents
        return {name: v for name, v in contents.items() if self._depends_on(record, name, v)}

    def _depends_on(self, record: Record, name: str, value: Any) -> bool:
        if (id(record.owner), name) in self._state:  # it is an input of the graph
            return False
        if record.role != "attributes":
            return True
        # A submodule's tensors are looked up at each call, and its registries have their records.
        is_apart = isinstance(value, Tensor) or name in nn_modules.BUILT_IN
        if is_apart and id(record.owner) in self._own:
            return False
        return self.snapshot.may_read(name)

    def _add_views(self, record: Record) -> None:
        container = record.container
        if isinstance(record.owner, type):
            container = vars(record.owner)
        if record.role == "variables" or isinstance(record.owner, threading.local):
            self._slow.append(record)
        elif isinstance(container, list | set | deque):
            self._add_view(container, [True] * len(container))
        elif isinstance(container, dict) or isinstance(record.owner, type):
            is_subclass = isinstance(container, dict) and type(container) is not OrderedDict
            kind: Any = dict if is_subclass else type(container)  # past any overridden method
            keys = kind.keys(container)
            self._add_view(keys, [True] * len(keys))
            self._add_view(kind.values(container), [key in self.watched[record] for key in keys])
        elif not isinstance(container, tuple):
            self._slow.append(record)

    def _add_view(self, view: Any, mask: list[bool]) -> None:
        self._views.append(view)
        self._mask += mask

    def _current_items(self) -> Iterator[Any]:
        return itertools.compress(itertools.chain.from_iterable(self._views), self._mask)

    def _layouts(self) -> list[Any]:
        return [(t.dtype, t.device, _torch.is_ordinary(t) and t.shape) for t in self._tensors]


def _values_in(part: Any) -> Iterable[Any]:
    if isinstance(part, dict):
        return part.values()
    return part if isinstance(part, list) else ()


class Guard:
    def __init__(
        self,
        model: nn.Module,
        code: Code,
        state: Sequence[Attribute],
        skipped: Collection[Any],
        built_in: Collection[Tensor],
    ) -> None:
        """`state` are inputs of the graph, and `skipped` are hooks that run at each call.

        `built_in` are tensors whose data the trace may have turned into numbers.
        """
        self._data = [(WriteGuard(tensor, trusts_mark=False), tensor) for tensor in built_in]
        self._given = model, code, state, skipped
        self._state = _State(*self._given)
        self.is_obsolete = False
        """Whether the model has let go of something that the graph would keep alive."""

    def holds(self) -> bool:
        if any(guard.is_broken(tensor) for guard, tensor in self._data):
            return False
        if self._state.is_untouched():
            return True
        now = _State(*self._given)
        if is_same(self._state.description(), now.description()):
            self._state = now
            return True
        self.is_obsolete = not self._state.objects() <= now.objects()
        return False

    def changes(self, named_only: bool = False) -> Iterator[str]:
        """The names of what is no longer as it was, apart from hooks."""
        state = self._state
        if state.is_untouched():
            return
        for record in state.watched:
            for name in state.differences(record) if record.role != "hooks" else ():
                path = record.path if name is None else (*record.path, name)
                is_variable = root_of(path) and record.role == "variables"
                if not named_only or is_variable or all(map(state.snapshot.is_named, path)):
                    yield spelled("model", path)
