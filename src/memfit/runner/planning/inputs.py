"""Guessing from a call's inputs, before it runs, which measured call it is like."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from memfit import _torch
from memfit.analysis.occupancy import ALONE, Occupancy
from memfit.utils.nested import tensors_in


class Inputs(NamedTuple):
    """What is likely to tell one kind of call from another, before it runs."""

    shapes: tuple[torch.Size, ...]
    rest: Hashable
    occupancy: Occupancy = ALONE

    @staticmethod
    def of(module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
        flags = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, bool)]
        rest = (
            tuple((t.dim(), t.dtype, t.device, t.requires_grad, _is_plain(t)) for t in tensors),
            (*flags, *kwargs),
            module is not None and module.training,
            _torch.autocast_is_enabled(),
        )
        return Inputs(tuple(tensor.shape for tensor in tensors), rest)

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple([dim for shape in self.shapes for dim in shape])

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def factors_over(self, other: Inputs) -> tuple[float, float]:
        """The least and the most by which a tensor or a dimension is larger than in the others.

        A dimension of 1 or 0 is like no other, since kernels and autograd treat it apart.
        """
        if self.rest != other.rest or self.occupancy != other.occupancy:
            return 0.0, math.inf
        changed = [(a, b) for a, b in zip(self.dims, other.dims, strict=True) if a != b]
        if any(min(pair) <= 1 for pair in changed):
            return 0.0, math.inf
        changed += [(a.numel(), b.numel()) for a, b in zip(self.shapes, other.shapes, strict=True)]
        factors = [1.0, *(mine / its for mine, its in changed if its)]
        return min(factors), max(factors)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Kernels choose their algorithm, and so their workspace, by the order of the dimensions."""
    return tensor.layout is torch.strided and tensor.is_contiguous()
