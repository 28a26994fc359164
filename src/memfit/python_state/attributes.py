"""Naming a variable, so that it is found from the model and from a copy of it alike."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from memfit import _torch
from memfit.python_state.origins import Origin

ABSENT: Any = object()


class Item(NamedTuple):
    """A step into a list or a dict. A step to an attribute is its name."""

    key: Hashable


@dataclass(frozen=True)
class Root:
    """The first step of a path that starts outside the model: at globals, a class or a closure."""

    label: str = field(compare=False)
    thing: Any = field(compare=False, repr=False)
    origin: Origin = field(compare=False)
    address: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", id(self.thing))


Path = tuple[str | Item | Root, ...]
CELL = "cell_contents"
"""The one entry of a closure's cell."""


def root_of(path: Path) -> Root | None:
    return path[0] if path and isinstance(path[0], Root) else None


def spelled(start: str, path: Path) -> str:
    text = start
    for step in path:
        if isinstance(step, Root):
            text = step.label
        elif isinstance(step, Item):
            text += f"[{step.key!r}]"
        elif step != CELL:
            text += f".{step}"
    return text


class _Entries(MutableMapping[str, Any]):
    """The attributes of a class or a cell, which have no `__dict__` to write to."""

    def __init__(self, owner: type | types.CellType) -> None:
        self._owner = owner

    def _current(self) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)
        try:
            return {CELL: self._owner.cell_contents}
        except ValueError:  # the variable has no value yet
            return {}

    def __getitem__(self, name: str) -> Any:
        return self._current()[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._current()

    def __len__(self) -> int:
        return len(self._current())

    def values(self) -> Any:
        return self._current().values()

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


def entries_of(owner: Any) -> MutableMapping[str, Any]:
    """The variables of an object, a class or a cell. A dict of globals is its own."""
    if isinstance(owner, type | types.CellType):
        return _Entries(owner)
    return owner if type(owner) is dict else vars(owner)


class Attribute(NamedTuple):
    path: Path
    """From the model, or from a `Root`, to what has it."""
    name: str
    kind: Literal["plain", "buffer", "non-persistent buffer"] = "plain"

    def __str__(self) -> str:
        return spelled("model", (*self.path, self.name))

    def owner(self, model: nn.Module) -> Any:
        found: Any = model
        for step in self.path:
            if isinstance(step, Root):
                found = step.thing
            elif isinstance(step, Item):
                found = found[step.key]
            else:
                found = found[step] if type(found) is dict else getattr(found, step)
        return found

    def get(self, model: nn.Module) -> Any:
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # its owner may be gone
            return self._registry(self.owner(model))[self.name]
        return ABSENT

    def set(self, model: nn.Module, value: Any) -> None:
        """Past `__setattr__`, which has had its say when the model was traced."""
        owner = self.owner(model)
        if value is ABSENT:
            self._registry(owner).pop(self.name, None)
        elif self.kind == "plain" or self.name in self._registry(owner):
            self._registry(owner)[self.name] = value
        else:
            vars(owner).pop(self.name, None)
            owner.register_buffer(self.name, value, persistent=self.kind == "buffer")

    def _registry(self, owner: Any) -> MutableMapping[str, Any]:
        return entries_of(owner) if self.kind == "plain" else _torch.buffers_of(owner)


def values_of(attributes: Iterable[Attribute], model: nn.Module) -> dict[Attribute, Any]:
    """Of those that exist."""
    return {each: value for each in attributes if (value := each.get(model)) is not ABSENT}
