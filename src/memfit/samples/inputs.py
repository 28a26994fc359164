"""Finds the tensors among a module's arguments, and numbers their samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from memfit import _torch
from memfit.device import HOST
from memfit.ownership import owners

Input = Tensor | PackedSequence
_DEPTH = 4
"""How far objects are searched for tensors."""


class Numbered(NamedTuple):
    tensor: Tensor
    size: int
    numbers: Tensor


def among(arguments: Any) -> tuple[list[Input], list[Input]]:
    """Those in plain containers, and those inside other objects, such as dataclasses."""
    leaves = _torch.flatten(arguments, lambda x: isinstance(x, PackedSequence))[0]
    given = [x for x in leaves if isinstance(x, Input) and not isinstance(x, nn.Parameter)]
    hidden = [x for leaf in leaves if not isinstance(leaf, Input) for x in _inside(leaf, _DEPTH)]
    return given, hidden


def as_batch(given: Input, dim: int) -> Numbered | None:
    if isinstance(given, PackedSequence):
        numbers = torch.cat([owners.along(0, [n]) for n in given.batch_sizes.tolist()])
        if given.sorted_indices is not None:
            numbers = given.sorted_indices.to(HOST).int()[numbers]
        numbers = owners.placed(numbers, 0, given.data.dim())
        return Numbered(given.data, int(given.batch_sizes[0]), numbers)
    if given.is_nested or not -given.dim() <= dim < given.dim():
        return None
    return Numbered(given, given.shape[dim], owners.along(dim % given.dim(), given.shape))


def as_flattened(given: Tensor, shape: torch.Size) -> Tensor | None:
    """The owners of a vector with an element for each token or pixel of an input of that shape."""
    if given.dim() != 1 or not shape[0]:
        return None
    runs = {
        math.prod(shape[start:stop]) for stop in range(len(shape) + 1) for start in range(1, stop)
    }
    each, rest = divmod(len(given), shape[0])
    if rest or each < 2 or not {each, each + 1} & runs:  # labels may be shifted by one
        return None
    return owners.along(0, shape[:1]).repeat_interleave(each)


def _inside(value: Any, depth: int) -> Iterator[Input]:
    if isinstance(value, Input):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        for part in _parts_of(value):
            yield from _inside(part, depth - 1)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]
