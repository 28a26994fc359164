"""Telling whether a value that was traced as a constant is still the same."""

from __future__ import annotations

import enum
import io
import logging
import pickle
import types
from collections.abc import Hashable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_PLAIN = (
    *(types.NoneType, types.EllipsisType, int, float, complex, str, bytes, range, np.generic),
    *(enum.Enum, PurePath, type, types.ModuleType, types.BuiltinFunctionType, logging.Logger),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def is_plain(value: object) -> bool:
    """Whether there is nothing in it that a call or a caller would change."""
    return isinstance(value, _PLAIN) or (
        isinstance(value, types.FunctionType) and not value.__closure__
    )


def fingerprint(value: object) -> Hashable:
    """Equal only while all that the value holds is, apart from its tensors' data."""
    if isinstance(value, _PLAIN):
        return repr(value) if isinstance(value, float) else None  # 0.0 == -0.0
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    return file.getvalue(), _KeptAlive(pickler.named.values())


class _KeptAlive:
    """Holds what a fingerprint names by address, so that nothing else gets that address."""

    def __init__(self, things: Any) -> None:
        self._things = list(things)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _KeptAlive)

    def __hash__(self) -> int:
        return 0


class _Pickler(pickle.Pickler):
    """Pickle reaches all of an object's state. What it would refuse or copy goes by address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named: dict[int, object] = {}

    def reducer_override(self, thing: Any) -> Any:
        if thing is slice:
            return NotImplemented
        content = _content_of_unpicklable(thing)
        if content is None:
            return NotImplemented
        self.named[id(thing)] = thing
        # The result is never loaded. As state, the content may refer back to the thing.
        return slice, (id(thing),), content


def _content_of_unpicklable(thing: Any) -> list[Any] | None:
    if isinstance(thing, torch.Tensor):
        return [str(thing.dtype), str(thing.device), tuple(thing.shape)]
    if isinstance(thing, type):  # its attributes are the defaults of its instances
        owned = (item for base in thing.__mro__ for item in vars(base).items())
        return [(k, v) for k, v in owned if not k.startswith("__") and _is_setting(v)]
    if isinstance(thing, types.FunctionType):
        return [thing.__defaults__, thing.__closure__]
    if isinstance(thing, types.CellType):
        return [] if thing == types.CellType() else [thing.cell_contents]
    if isinstance(thing, (torch.Generator, types.ModuleType, logging.Logger)):
        return []
    try:
        thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:  # a lock, a file or the like
        return [getattr(thing, "__dict__", None)]
    return None


def _is_setting(value: object) -> bool:
    return isinstance(value, int | float | str | tuple | list | dict | types.NoneType)
