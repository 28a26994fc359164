"""Naming an attribute within a model, so that it is found in the model and in a copy alike."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple

from torch import nn

from memfit import _torch

ABSENT: Any = object()


class Item(NamedTuple):
    """A step into a list or a dict. A step to an attribute is its name."""

    key: Hashable


Path = tuple[str | Item, ...]


def spelled(start: str, path: Path) -> str:
    return start + "".join(f"[{s.key!r}]" if isinstance(s, Item) else f".{s}" for s in path)


class Attribute(NamedTuple):
    path: Path
    """From the model to the module or the object that has it."""
    name: str
    kind: Literal["plain", "buffer", "non-persistent buffer"] = "plain"

    def __str__(self) -> str:
        return spelled("model", (*self.path, self.name))

    def owner(self, model: nn.Module) -> Any:
        found: Any = model
        for step in self.path:
            found = found[step.key] if isinstance(step, Item) else getattr(found, step)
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

    def _registry(self, owner: Any) -> dict[str, Any]:
        return vars(owner) if self.kind == "plain" else _torch.buffers_of(owner)


def values_of(attributes: Iterable[Attribute], model: nn.Module) -> dict[Attribute, Any]:
    """Of those that the model has."""
    return {each: value for each in attributes if (value := each.get(model)) is not ABSENT}
