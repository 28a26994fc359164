"""Running a *segment* of ops part by part: on slices of the batch, or on bands of rows.

Only its results are ever whole, so all that lies between takes the memory of one part:

    for part in parts:
        y[part] = body(x[part])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.inference.routine import Routine, observer
from memfit.layout import Layout


class Slice(NamedTuple):
    start: int
    samples: int
    batch: int

    @property
    def size(self) -> int:
        return self.samples

    def take(self, whole: Tensor, dim: int, rate: int) -> Tensor:
        each = whole.shape[dim] // self.batch
        return whole.narrow(dim, self.start * each, self.samples * each)

    def whole_size(self, part: Tensor, dim: int, rate: int) -> int:
        return part.shape[dim] // self.samples * self.batch

    def put(self, part: Tensor, whole: Tensor, dim: int, rate: int) -> None:
        self.take(whole, dim, rate).copy_(part)


class Band(NamedTuple):
    """In units, of which a tensor has `rate` rows each."""

    above: int
    below: int
    """What is left out at the top and at the bottom."""
    start: int
    end: int | None
    """What it is to deliver. The last band has no end."""

    @property
    def size(self) -> int:
        return -self.above - self.below

    def take(self, whole: Tensor, dim: int, rate: int) -> Tensor:
        return whole.narrow(dim, self.above * rate, whole.shape[dim] + self.size * rate)

    def whole_size(self, part: Tensor, dim: int, rate: int) -> int:
        return part.shape[dim] - self.size * rate

    def put(self, part: Tensor, whole: Tensor, dim: int, rate: int) -> None:
        start = self.start * rate
        length = (whole.shape[dim] if self.end is None else self.end * rate) - start
        whole.narrow(dim, start, length).copy_(part.narrow(dim, start - self.above * rate, length))


class Result(NamedTuple):
    layout: Layout | None
    dim: int | None
    """None if each part makes the whole of it."""
    rate: int


def empty_as(layout: Layout, shape: Sequence[int]) -> Tensor:
    """With its dimensions in the same order in memory."""
    like: dict[str, Any] = {"dtype": layout.dtype, "device": layout.device}
    if tuple(shape) == layout.size and layout.is_dense:
        return torch.empty_strided(layout.size, layout.stride, **like)
    order = sorted(range(len(shape)), key=lambda dim: -layout.stride[dim])
    return torch.empty_permuted(shape, order, **like)


@dataclass
class Segment:
    body: Routine
    """Takes the operands, and then the part."""
    results: list[Result]
    bands: list[Band]
    """Without any, it runs on slices."""
    samples: int
    batch: int | None
    """None within another segment, whose slice is then the last operand."""

    def __call__(self, *operands: Any) -> list[Any]:
        parts: Sequence[Slice | Band] = self.bands or self._slices(operands)
        watcher = observer.get()
        skips_parts = watcher is not None and watcher.abridges
        if skips_parts:
            parts = [parts[0], *{part.size: part for part in parts[1:]}.values()]
        wholes: list[Any] = [None] * len(self.results)
        for part in parts:
            self._gather(part, self.body((*operands, part)), wholes, skips_parts)
        return wholes

    def _slices(self, operands: Sequence[Any]) -> list[Slice]:
        batch, step = self.batch or operands[-1].samples, self.samples
        return [Slice(start, min(step, batch - start), batch) for start in range(0, batch, step)]

    def _gather(self, part: Slice | Band, made: list[Any], wholes: list[Any], zero: bool) -> None:
        for place, (layout, dim, rate) in enumerate(self.results):
            if dim is None or layout is None:
                wholes[place] = made[place] if wholes[place] is None else wholes[place]
                continue
            if wholes[place] is None:
                shape = list(made[place].shape)
                shape[dim] = part.whole_size(made[place], dim, rate)
                wholes[place] = empty_as(layout._replace(dtype=made[place].dtype), shape)
                if zero:
                    wholes[place].zero_()
            part.put(made[place], wholes[place], dim, rate)
