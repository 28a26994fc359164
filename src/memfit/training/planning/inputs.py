"""Guessing from a call's inputs, before it runs, which plan it will follow.

Inputs that were seen before get the plan that they had then. New ones may reuse the plan of
slightly larger ones as it is, with nothing measured: a plan's peak does not rise as tensors shrink.
So a budget in bytes still holds. A share of the plain peak need not, so there all is measured.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from memfit import _torch
from memfit.nested import tensors_in

NEAR = 0.8
"""Inputs below this share of the planned ones do noticeably better under a plan of their own."""


class Inputs(NamedTuple):
    """What is likely to tell one kind of call from another, before it runs."""

    shapes: tuple[torch.Size, ...]
    rest: Hashable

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

    def share_of(self, other: Inputs) -> float:
        """That of the input which has shrunk the most, or 0 if these don't fit in the others."""
        if self.rest != other.rest:
            return 0.0
        pairs = list(zip(self.shapes, other.shapes, strict=True))
        if not all(all(map(operator.le, *pair)) for pair in pairs):
            return 0.0
        return min((mine.numel() / its.numel() for mine, its in pairs if its.numel()), default=1.0)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Kernels choose their algorithm, and so their workspace, by the order of the dimensions."""
    return tensor.layout is torch.strided and tensor.is_contiguous()
