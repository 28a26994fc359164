"""All of an op's arguments that decides how it is recorded. Sizes and most numbers do not.

    add(float32 tensor, float32 tensor, alpha=int)
    native_batch_norm(tensor, tensor, tensor, tensor, tensor, True, float, float)

A model has a few dozen signatures, and `generated.py` writes a recording function for each.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.ops import OpInfo

MOST_TENSORS = 32
PLAIN_TENSORS = frozenset([Tensor, nn.Parameter])
_FIXED = {type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


class TensorSlot(NamedTuple):
    dtype: torch.dtype
    device: torch.device


class FixedSlot(NamedTuple):
    kind: type
    value: Hashable


class NumberSlot(NamedTuple):
    """Any value of this type. A list holds numbers."""

    kind: type


class ListSlot(NamedTuple):
    items: tuple[TensorSlot | FixedSlot, ...]


Slot = TensorSlot | FixedSlot | NumberSlot | ListSlot
Signature = tuple[tuple[int | str, Slot], ...]
"""By each argument's position or keyword."""


class _Unusual(Exception):
    pass


def signature_of(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature | None:
    """None if only the general recorder can take such arguments."""
    places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    # Attention draws random numbers unless this is 0.
    fixed = ("dropout_p", info.positions.get("dropout_p"))
    try:
        return tuple([(place, _slot_of(arg, place in fixed)) for place, arg in places])
    except _Unusual:
        return None


def _slot_of(arg: Any, is_fixed: bool = False) -> Any:
    kind = type(arg)
    if kind in PLAIN_TENSORS and _torch.is_ordinary(arg):
        return TensorSlot(arg.dtype, arg.device)
    if kind in _FIXED or is_fixed:
        return FixedSlot(kind, arg)
    if kind in (int, float) or (kind is list and all(type(item) is int for item in arg)):
        return NumberSlot(kind)
    if kind is list and len(arg) <= MOST_TENSORS:
        items = tuple(map(_slot_of, arg))
        if all(type(item) in (TensorSlot, FixedSlot) for item in items):
            return ListSlot(items)
    raise _Unusual
