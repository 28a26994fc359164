"""Telling that an op is the one which an earlier call has recorded. `guarded.py` uses this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.device.streams import is_current
from memfit.layout import Layout
from memfit.ops import OpInfo, Role, settings
from memfit.tape.records import OpRecord

_PLAIN = {type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


class Signature:
    """All of an op's arguments but the data: layouts, and plain values down to type and sign."""

    __slots__ = ("_facts", "_is_other", "_is_tensor", "_lists", "_others", "_outline")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._lists = any(_has_tensors(arg) for arg in (*args, *kwargs.values()))
        items = self._items(args, kwargs)
        self._outline = [*map(type, items), *kwargs]
        self._is_tensor = [isinstance(item, Tensor) for item in items]
        self._is_other = [not flag for flag in self._is_tensor]
        others = [*compress(items, self._is_other)]
        self._others = others if all(map(_equality_suffices, others)) else repr(others)
        self._facts = _torch.facts_of([*compress(items, self._is_tensor)])

    def tensors_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """The tensors among these arguments, or None if they don't fit the signature."""
        items = self._items(args, kwargs) if kwargs or self._lists else args
        if [*map(type, items), *kwargs] != self._outline:
            return None
        others = [*compress(items, self._is_other)]
        if self._others != (others if type(self._others) is list else repr(others)):
            return None
        tensors = [*compress(items, self._is_tensor)]
        return tensors if _torch.facts_of(tensors) == self._facts else None

    def _items(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        items = (*args, *kwargs.values())
        if not self._lists:
            return items
        return [x for arg in items for x in ((*arg, len(arg)) if type(arg) is list else (arg,))]


@dataclass(slots=True)
class OpGuard:
    """What recording an op has found out. It holds for each call that gets there the same way."""

    op: OpRecord
    info: OpInfo
    signature: Signature
    reads: tuple[tuple[int, str | None, Layout, Role], ...]
    """For each tensor argument its value, that value's `must_save`, its layout and its role."""
    writes: tuple[int, ...]
    """The places among `reads` of what is written to, one for each storage."""
    held: tuple[tuple[int, int], ...]
    """For each argument that is held for replays, its place and the value that stands for it."""
    results: object
    made: tuple[tuple[int, int], ...]
    """For each new storage, its position among the results and its bytes."""
    result_bytes: int
    first_value: int
    """How many values the tape had once the arguments were held."""
    must_save: str | None
    announces: bool
    """Whether the listener has any use for the op's node."""

    def tensors_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """The tensors among these arguments, or None if the op would not run as it did."""
        op = self.op
        if torch.is_grad_enabled() != op.grad_enabled or not settings.still_hold(op.settings):
            return None
        if op.stream is not None and not is_current(op.stream):
            return None
        return self.signature.tensors_of(args, kwargs)


def _has_tensors(arg: Any) -> bool:
    return type(arg) is list and any(isinstance(item, Tensor) for item in arg)


def _equality_suffices(arg: Any) -> bool:
    """It does not for 0.0 and -0.0, or in a list whose items may be 1, 1.0 or True."""
    if type(arg) is list:
        return all(type(item) is int for item in arg)
    return type(arg) in _PLAIN or (type(arg) is float and abs(arg) > 0)
