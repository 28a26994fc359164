"""Tiles as boxes of indices, and following a box through a reshape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from memfit.layout import Layout

Box = tuple[range, ...]
"""A range of indices for each dimension."""
ALIGNMENT = 16
"""Tiles start at multiples of so many rows. A GPU's softmax rounds by how its rows are aligned."""


def all_of(size: Sequence[int]) -> Box:
    return tuple(map(range, size))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def part_of(tensor: Tensor, box: Box, within: Box | None = None) -> Tensor:
    """A view. `within` is the box that the tensor itself stands for."""
    for dim, part in enumerate(box):
        if len(part) != tensor.size(dim):
            start = part.start - within[dim].start if within else part.start
            tensor = tensor.narrow(dim, start, len(part))
    return tensor


def tiles_of(layout: Layout, dims: Collection[int], share: float) -> list[Box]:
    """Boxes of about this share of a tensor each, cut along these dimensions in memory order."""
    order = sorted(dims, key=lambda dim: (layout.stride[dim], -dim))
    left = share * math.prod(layout.size[dim] for dim in order)
    parts = {}
    for dim in order:
        size, units = layout.size[dim], round(left)
        length = size if units >= size else max(units - units % ALIGNMENT or units, 1)
        # A kernel may take another route for a single row, so that joins the tile before it.
        starts = range(0, size - (length >= ALIGNMENT), length)
        parts[dim] = list(map(range, starts, [*starts[1:], size]))
        left /= size
    order.reverse()
    choices = itertools.product(*(parts[dim] for dim in order))
    cuts = (dict(zip(order, choice, strict=True)) for choice in choices)
    return [tuple(cut.get(d, range(size)) for d, size in enumerate(layout.size)) for cut in cuts]


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[slice, slice]]:
    """The runs of dimensions that hold the same elements in two shapes without zeros.

    For (2, 3, 5) and (6, 5), the first two go with the first, and the last with the last.
    """
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        first_i, first_j = i, j
        i, j = min(i + 1, len(old)), min(j + 1, len(new))
        while (a := math.prod(old[first_i:i])) != (b := math.prod(new[first_j:j])):
            i, j = (i + 1, j) if a < b else (i, j + 1)
        groups.append((slice(first_i, i), slice(first_j, j)))
    return groups


def reshaped(box: Box, size: Sequence[int], other: Sequence[int]) -> list[Box]:
    """The same elements in the same order, as boxes in another shape."""
    return [each for run in _runs(box, size) for each in _boxes(run.start, run.stop, other)]


def _runs(box: Box, size: Sequence[int]) -> Iterator[range]:
    """A box as ranges of flat indices."""
    inner = math.prod(size[1:])
    if not box:
        yield range(1)
    elif box[1:] == all_of(size[1:]):
        yield range(box[0].start * inner, box[0].stop * inner)
    else:
        for index, run in itertools.product(box[0], list(_runs(box[1:], size[1:]))):
            yield range(index * inner + run.start, index * inner + run.stop)


def _boxes(start: int, stop: int, size: Sequence[int]) -> Iterator[Box]:
    """A range of flat indices as boxes: the end of one row, whole rows, the start of another."""
    if not size:
        yield ()
        return
    inner = math.prod(size[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        if rows := (stop - start) // inner * (not offset):
            yield range(index, index + rows), *all_of(size[1:])
            start += rows * inner
        else:
            end = min(stop - index * inner, inner)
            yield from ((range(index, index + 1), *box) for box in _boxes(offset, end, size[1:]))
            start = index * inner + end
