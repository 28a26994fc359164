"""Which sample each element of a tensor belongs to.

A tensor's *owners* are sample numbers on the CPU. They have its rank, and size 1 in each dimension
along which they don't change. So they stay small, and still follow a batch that is merged with
other dimensions, shuffled or packed. For two samples:

    x of shape (2, 3, 16)    owners of shape (2, 1, 1): 0, 1
    x.view(6, 16)            owners of shape (6, 1): 0, 0, 0, 1, 1, 1
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from memfit.device import HOST

NOBODY = -1
Shape = Sequence[int]


class Mixing(Exception):
    """An element depends on several samples."""

    def __init__(self, is_total: bool = False) -> None:
        self.is_total = is_total
        """Whether each term that goes into the element has one owner, as those of a loss do."""


def along(dim: int, shape: Shape) -> Tensor:
    return placed(torch.arange(shape[dim], dtype=torch.int32, device=HOST), dim, len(shape))


def nobody(shape: Shape) -> Tensor:
    return torch.full(shape, NOBODY, dtype=torch.int32, device=HOST)


def placed(owners: Tensor, first: int, rank: int) -> Tensor:
    """With its dimensions from `first` on, among `rank` of them."""
    return owners.reshape([*[1] * first, *owners.shape, *[1] * (rank - first - owners.dim())])


def varying(owners: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(owners.shape) if size > 1]


def are_several(owners: Tensor) -> bool:
    return bool(((owners != NOBODY) & (owners != owners.max())).any())


def count_of(owners: Tensor) -> int:
    """How many samples have a part in it."""
    return int((owners.unique() != NOBODY).sum())


def row_counts(owners: Tensor, size: int) -> Tensor:
    """How often each sample's number occurs."""
    return (owners.flatten().long() + 1).bincount(minlength=size + 1)[1:]


def sums(values: Tensor, owners: Tensor, size: int) -> Tensor:
    """The sum of each sample's elements, in a dtype that is wide enough to count."""
    wide = torch.promote_types(values.dtype, torch.float32)
    rows = values.to(wide if values.is_floating_point() or values.is_complex() else torch.int64)
    rows = rows.sum_to_size(owners.shape).flatten()
    places = owners.flatten().to(values.device, torch.int64) + 1
    return rows.new_zeros(size + 1).index_put_((places,), rows, accumulate=True)[1:]


def compact(owners: Tensor) -> Tensor:
    for dim in varying(owners):
        if not owners.stride(dim):
            owners = owners.narrow(dim, 0, 1)
    before = owners.numel()
    for dim in varying(owners)[::-1]:
        first = owners.narrow(dim, 0, 1)
        if torch.equal(owners, first.expand_as(owners)):
            owners = first
    return owners.clone() if owners.numel() < before else owners


def merged(operands: Iterable[Tensor | None]) -> Tensor | None:
    """For an op that broadcasts them."""
    known = [owners for owners in operands if owners is not None]
    return functools.reduce(_merge, known) if known else None


def _merge(one: Tensor, other: Tensor) -> Tensor:
    if one is other or (one.shape == other.shape and torch.equal(one, other)):
        return one
    if ((one != other) & (one.minimum(other) != NOBODY)).any():
        raise Mixing
    return compact(one.maximum(other))


def across(owners: Tensor, dims: Iterable[int], is_total: bool = False) -> Tensor:
    """For an op in which each element depends on all the others along these dimensions."""
    if not (dims := [dim for dim in dims if owners.dim() and owners.shape[dim] > 1]):
        return owners
    top = owners.amax(dims, keepdim=True)
    if ((owners != top) & (owners != NOBODY)).any():
        raise Mixing(is_total)
    return top


def filled(owners: Tensor, size: int) -> Tensor | None:
    """Padding goes to the sample at whose place it lies, if just one dimension can be the batch."""
    if owners.min() != NOBODY:
        return owners
    places = [along(dim, owners.shape) for dim in varying(owners) if owners.shape[dim] == size]
    agreeing = [each for each in places if ((owners == each) | (owners == NOBODY)).all()]
    if owners.max() == NOBODY:
        return None
    return agreeing[0] if len(agreeing) == 1 else owners


def reshaped(owners: Tensor, old: Shape, new: Shape) -> Tensor:
    if not (dims := varying(owners)):
        return owners.reshape([1] * len(new))
    before, after = math.prod(old[: dims[0]]), math.prod(old[dims[-1] + 1 :])
    first, last = 0, len(new)
    while not before % new[first]:
        before, first = before // new[first], first + 1
    while not after % new[last - 1]:
        after, last = after // new[last - 1], last - 1
    span = slice(dims[0], dims[-1] + 1)
    middle = owners.reshape(owners.shape[span]).expand(old[span]).reshape(1, -1, 1)
    return compact(
        placed(middle.expand(before, -1, after).reshape(new[first:last]), first, len(new))
    )
