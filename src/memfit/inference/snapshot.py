"""Finding what a traced forward pass has changed in Python objects, and putting it back.

A snapshot has a shallow copy of each container that can be reached from its root:

    snapshot = Snapshot(model)
    model.block.cache.append(x)
    snapshot.changes()    # the contents of model.block.cache
    snapshot.restore()
"""

from __future__ import annotations

import contextlib
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.inference.attributes import ABSENT, Attribute, Item, Path
from memfit.inference.fingerprint import is_plain

DEPTH = 6
"""How far below a module to look. A model may refer to a whole trainer with its data."""
_BUILT_IN = frozenset(vars(nn.Module())) - {"training"}

Role = Literal["attributes", "buffers", "structure", "hooks", "contents"]


class Change(NamedTuple):
    path: Path
    role: Role
    attribute: Attribute | None
    """The one that was set, or whose contents changed."""
    value: Any = None


class _Record(NamedTuple):
    container: Any
    before: Any
    role: Role
    path: Path
    within: Attribute | None = None


class Snapshot:
    def __init__(self, root: object, skipped: list[Any] | None = None) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._records: list[_Record] = []
        self._seen = {id(each): each for each in skipped or ()}
        self._transient: dict[Path, Any] = {}
        """For each module, the names of its non-persistent buffers."""
        # Breadth first, so that each thing is named by its shortest path.
        self._pending: deque[tuple[Any, Path, Attribute | None, int]] = deque([(root, (), None, 0)])
        if isinstance(root, nn.Module):  # and so that a submodule is named as one
            modules = list(root.named_modules())
            self._pending = deque((m, (*filter(None, n.split(".")),), None, 0) for n, m in modules)
        while self._pending:
            self._visit(*self._pending.popleft())

    def changes(self) -> Iterator[Change]:
        for container, before, role, path, within in self._records:
            if role in ("contents", "hooks"):
                if not is_same(before, contents(container)):
                    yield Change(path, role, within)
                continue
            for name in before | container:
                if not is_same(before.get(name, ABSENT), now := container.get(name, ABSENT)):
                    yield Change((*path, name), role, self._attribute(path, name, role), now)

    def restore(self) -> None:
        for record in self._records:
            if not is_same(record.before, contents(record.container)):
                refill(record.container, record.before)

    def _visit(self, thing: Any, path: Path, within: Attribute | None, depth: int) -> None:
        if id(thing) in self._seen or is_plain(thing) or depth > DEPTH:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing
        elif isinstance(thing, nn.Module):
            if not isinstance(thing, torch.jit.ScriptModule):
                self._visit_module(thing, path)
        elif isinstance(thing, list | tuple | deque | dict | set | np.ndarray):
            if not isinstance(thing, tuple):
                self._records.append(_Record(thing, contents(thing), "contents", path, within))
            if not isinstance(thing, set | np.ndarray):
                items = dict.items(thing) if isinstance(thing, dict) else enumerate(thing)
                self._pending += [(v, (*path, Item(k)), within, depth + 1) for k, v in list(items)]
        elif hasattr(thing, "__dict__") and not isinstance(
            thing, types.FunctionType | types.MethodType
        ):
            self._visit_entries(vars(thing), "attributes", path, depth)
        elif slots := _slots_of(thing):
            self._records.append(_Record(thing, slots, "contents", path))
            self._pending += [(v, (*path, k), None, depth + 1) for k, v in slots.items()]

    def _visit_module(self, module: nn.Module, path: Path) -> None:
        attributes, *registries = _torch.registries_of(module)
        self._seen |= {id(attributes[n]): None for n in _BUILT_IN & attributes.keys()}
        self._transient[path] = registries[-1]
        self._visit_entries(attributes, "attributes", path, 0)
        for registry in map(attributes.get, sorted(_BUILT_IN)):
            if registry is _torch.buffers_of(module):
                self._visit_entries(registry, "buffers", path, 0)
            elif any(registry is each for each in registries[:-1]):
                self._visit_entries(registry, "structure", path, 0)
            elif isinstance(registry, dict):
                self._records.append(_Record(registry, contents(registry), "hooks", path))

    def _visit_entries(self, entries: Any, role: Role, path: Path, depth: int) -> None:
        self._records.append(_Record(entries, before := dict(entries), role, path))
        self._pending += [
            (value, (*path, name), self._attribute(path, name, role), depth + 1)
            for name, value in before.items()
            if id(value) not in self._seen
        ]

    def _attribute(self, path: Path, name: str, role: Role) -> Attribute | None:
        if role == "buffers":
            is_transient = name in self._transient.get(path, ())
            return Attribute(path, name, "non-persistent buffer" if is_transient else "buffer")
        return Attribute(path, name) if role == "attributes" else None


def _slots_of(thing: object) -> dict[str, Any]:
    if not hasattr(thing, "__slots__"):
        return {}
    members = (item for base in type(thing).__mro__ for item in vars(base).items())
    names = [name for name, each in members if isinstance(each, types.MemberDescriptorType)]
    return {name: getattr(thing, name, ABSENT) for name in names}


def contents(container: Any) -> Any:
    """A shallow copy."""
    if isinstance(container, np.ndarray | set):
        return container.copy()
    if isinstance(container, Mapping):
        return dict(container.items())
    return list(container) if isinstance(container, list | deque) else _slots_of(container)


def is_same(one: Any, other: Any) -> bool:
    """For two results of `contents`, or two values. Sizes that are symbols are not compared."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if isinstance(one, dict):
        return is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return (is_plain(one) or isinstance(one, set)) and bool(one == other)


def refill(container: Any, content: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = content
    elif isinstance(container, list | deque):
        container.clear()
        container.extend(content)
    elif isinstance(container, Mapping | set):
        container.clear()  # type: ignore[union-attr]
        container.update(content)  # type: ignore[union-attr]
    else:
        for name, value in content.items():
            with contextlib.suppress(AttributeError):
                delattr(container, name) if value is ABSENT else setattr(container, name, value)
