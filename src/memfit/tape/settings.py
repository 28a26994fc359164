"""The process-wide settings that an op's bits depend on. A replay runs under the recorded ones."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memfit import _torch

Settings = tuple[Any, ...]
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    *_torch.backend_switches(),
]
_GETTERS = [get for get, _ in _SWITCHES]


def current(with_backends: bool) -> Settings:
    """Only convolutions and matrix products choose among backends."""
    return _shared(*map(operator.call, _GETTERS if with_backends else _GETTERS[:1]))


def still_hold(settings: Settings) -> bool:
    if len(settings) == 1:
        return torch.get_default_dtype() is settings[0]
    return tuple(map(operator.call, _GETTERS)) == settings


@functools.cache
def _shared(*settings: Any) -> Settings:
    return settings


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    before = current(with_backends=len(settings) > 1)
    changes = [
        (put, old, new)
        for (_, put), old, new in zip(_SWITCHES, before, settings, strict=False)
        if old != new
    ]
    try:
        for put, _, new in changes:
            put(new)
        yield
    finally:
        for put, old, _ in changes:
            put(old)
