"""Shares that are sums of outer products, and their norms from Gram matrices.

For `G = Σ_t l_t ⊗ r_t`, `|G|² = Σ_ts (l_t · l_s)(r_t · r_s)`, which never forms `G`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from memfit.samples.batch import Pick

Factors = tuple[Tensor, Tensor]
"""Each is samples by groups by terms by width. An integer one has the index of a one-hot row."""


class Outer(NamedTuple):
    factors: Callable[[Pick], Factors]
    shape: tuple[int, int, int]
    """Groups, and the two widths."""
    terms: int
    nbytes: int
    """What one sample's factors take to make."""
    is_plain: bool = True
    """Whether neither is one-hot."""

    def transposed(self) -> Outer:
        groups, left, right = self.shape
        return self._replace(factors=lambda p: self.factors(p)[::-1], shape=(groups, right, left))


def multiplied(outers: list[Outer], pick: Pick) -> Tensor:
    left, right = _joined([outer.factors(pick) for outer in outers])
    return left.mT * right if left.shape[2] == 1 else left.mT @ right


def gram_is_quicker(outers: list[Outer]) -> bool:
    _, left, right = outers[0].shape
    return sum(outer.terms for outer in outers) * (left + right) < left * right


def gram_bytes(outers: list[Outer]) -> int:
    terms = sum(outer.terms for outer in outers)
    return 2 * sum(outer.nbytes for outer in outers) + 24 * outers[0].shape[0] * terms**2


def squared_norms(outers: list[Outer], pick: Pick) -> Tensor:
    kinds: dict[tuple[bool, ...], list[Factors]] = {}
    for outer in outers:
        left, right = map(widened, outer.factors(pick))
        kinds.setdefault((_is_one_hot(left), _is_one_hot(right)), []).append((left, right))
    joined = list(map(_joined, kinds.values()))
    total = sum(
        (_gram(one[0], other[0]) * _gram(one[1], other[1])).sum((1, 2, 3))
        * (1 + (one is not other))
        for one, other in itertools.combinations_with_replacement(joined, 2)
    )
    return torch.as_tensor(total).clamp_min(0)


def widened(tensor: Tensor) -> Tensor:
    """Squares overflow half precision."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _is_one_hot(factor: Tensor) -> bool:
    return not factor.is_floating_point()


def _joined(factors: list[Factors]) -> Factors:
    if len(factors) == 1:
        return factors[0]
    left, right = zip(*factors, strict=True)
    return torch.cat(left, 2), torch.cat(right, 2)


def _gram(one: Tensor, other: Tensor) -> Tensor:
    if _is_one_hot(one):
        return one == other.mT if _is_one_hot(other) else _gram(other, one).mT
    if _is_one_hot(other):
        return one.gather(3, other.mT.long().expand(*one.shape[:3], -1))
    dtype = torch.promote_types(one.dtype, other.dtype)
    return one.to(dtype) @ other.to(dtype).mT
