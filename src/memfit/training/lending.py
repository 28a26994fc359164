"""When a call at a new size may use the plan of another size as it is, with nothing measured.

A plan's peak does not rise as tensors shrink, so a budget in bytes that held for the lender holds
for the borrower. A share of the plain peak need not, and there each size is measured.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from memfit.tape.layout import Layout
from memfit.training.graph import tensors_in

NEAR = 0.8
"""Inputs below this share of the lender's would do noticeably better under a plan of their own."""


class Inputs(NamedTuple):
    """What is likely to tell one kind of call from another, before it runs."""

    shapes: tuple[torch.Size, ...]
    rest: Hashable

    @staticmethod
    def of(module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
        flags = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, bool)]
        rest = (
            tuple((t.dim(), t.dtype, t.device, t.requires_grad) for t in tensors),
            (*flags, *kwargs),
            module is not None and module.training,
            torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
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


def calls_agree(call: Any, planned: Any, growth: float) -> bool:
    """Whether two `Op.call`s differ in sizes alone, and by no more than `growth`."""
    if call[:2] != planned[:2] or len(call[2]) != len(planned[2]):
        return False
    return all(
        mine[::2] == its[::2] and _is_like(mine[1], its[1], growth)
        for mine, its in zip(call[2], planned[2], strict=True)
    )


def results_agree(result: Any, planned: Any, growth: float) -> bool:
    """The same for two `Op.result`s."""
    if result[0] != planned[0] or len(result[1]) != len(planned[1]):
        return False
    return all(_is_like(*pair, growth) for pair in zip(result[1], planned[1], strict=True))


@functools.lru_cache(maxsize=1024)
def _is_like(layout: Layout, planned: Layout, growth: float) -> bool:
    if layout[2:] != planned[2:]:
        return False
    if growth == math.inf:
        return True
    # Kernels choose their algorithm, and so their workspace, by the order of the dimensions.
    same_order = list(_memory_order(layout)) == list(_memory_order(planned))
    return same_order and layout.nbytes <= growth * planned.nbytes


def _memory_order(layout: Layout) -> Iterable[tuple[int, bool]]:
    for dim in sorted(range(len(layout.size)), key=layout.stride.__getitem__):
        if layout.size[dim] > 1:
            yield dim, layout.stride[dim] == 0
