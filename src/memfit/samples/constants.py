"""The numbers and arrays that a program holds at one moment, and so did not compute later."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memfit.device import HOST

Number = int | float | np.integer | np.floating
_DEPTH, _WIDTH = 3, 256
"""How far objects are searched, as for `self.config.scale`, and how many parts of each."""


class Constants:
    def __init__(self, caller: FrameType, model: nn.Module) -> None:
        """From the variables that the running functions name, and the model's attributes."""
        self._names: dict[float, set[object]] = {}
        self._arrays: list[np.ndarray] = []
        seen: set[int] = set()
        scopes = [_variables_of(frame) for frame in _stack(caller)]
        named = [x for scope in scopes for x in scope.values() if issubclass(type(x), nn.Module)]
        for variables in scopes + [vars(module) for module in {*named, *model.modules()}]:
            for name, variable in variables.items():
                if name.startswith("_") and isinstance(variable, dict):
                    continue  # a module's hooks and parts, or the builtins
                for key, value in _named_values(name, variable, _DEPTH, seen):
                    if isinstance(value, np.ndarray):
                        self._arrays.append(value)
                    else:
                        self._names.setdefault(value, set()).update([name, key])

    def has(self, number: float, caller: FrameType | None) -> bool:
        """Also if it is written in the code of a function that is running."""
        return number in self._names or any(_spells(x.f_code, number) for x in _stack(caller))

    def is_named_by(self, caller: FrameType | None, number: float) -> bool:
        """Whether this very function writes it out, or names a variable that held it."""
        if caller is None:
            return False
        code = caller.f_code
        names = *code.co_names, *code.co_varnames, *code.co_freevars
        return _spells(code, number) or not self._names.get(number, set()).isdisjoint(names)

    def has_array(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, each) for each in self._arrays)

    def has_memory(self, tensor: Tensor) -> bool:
        """For one that `from_numpy` has made."""
        if tensor.device != HOST or tensor.dtype == torch.bfloat16:
            return False
        return self.has_array(tensor.numpy())


def values_in(nested: Any) -> Iterator[Any]:
    """The numbers and arrays in plain containers."""
    if isinstance(nested, Number | np.ndarray):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for part in nested.values() if isinstance(nested, dict) else nested:
            yield from values_in(part)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _variables_of(frame: FrameType) -> dict[str, Any]:
    named = {x: frame.f_globals[x] for x in frame.f_code.co_names if x in frame.f_globals}
    own = frame.f_locals
    named |= dict(own)
    # Before Python 3.13 a function's frame keeps that copy, and with it the step's tensors.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(own, dict):
        own.clear()
    return named


def _spells(code: CodeType, number: float) -> bool:
    return number in values_in(code.co_consts)


def _named_values(
    name: object, value: Any, depth: int, seen: set[int]
) -> Iterator[tuple[object, Any]]:
    # `isinstance` would ask a lazy object for its `__class__`, and so run its code.
    kind = type(value)
    if issubclass(kind, Number | np.ndarray):
        yield name, value
    elif depth and not issubclass(kind, Tensor | nn.Module | ModuleType | type | str):
        if depth == _DEPTH:  # each module of a model may hold the same configuration
            if id(value) in seen:
                return
            seen.add(id(value))
        for key, part in itertools.islice(_parts_of(name, value), _WIDTH):
            yield from _named_values(key, part, depth - 1, seen)


def _parts_of(name: object, value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple):
        return ((name, part) for part in value)
    if issubclass(kind, dict):
        return iter(dict.items(value))
    try:
        parts: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return iter(())
    return iter(parts.items())
