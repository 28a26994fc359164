"""Shares that are sums of outer products, and their norms from Gram matrices.

For `G = Σ_t l_t ⊗ r_t`, `|G|² = Σ_ts (l_t · l_s)(r_t · r_s)`, which never forms `G`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from memfit.device import HOST, backend_of
from memfit.samples.batch import Pick

Factors = tuple[Tensor, Tensor]
"""Each is samples by groups by terms by width. An integer one has the index of a one-hot row."""
CANCELLED = 2**-6
"""A squared norm below this share of its terms' is worked out again in float64."""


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


def squared_norms(outers: list[Outer], pick: Pick, is_bound: bool) -> Tensor:
    """A *bound* also covers the rounding of the product that then adds the samples up."""
    kinds: dict[tuple[bool, ...], list[Factors]] = {}
    precision = 0.0
    for outer in outers:
        factors = outer.factors(pick)
        precision = max(precision, *(torch.finfo(x.dtype).eps for x in factors if _is_real(x)))
        left, right = map(widened, factors)
        kinds.setdefault((_is_real(left), _is_real(right)), []).append((left, right))
    joined = list(map(_joined, kinds.values()))
    total, terms = _squares(joined)
    # Rounding goes by the size of the terms, and swamps what is left where they cancel.
    for sample in (~(total >= CANCELLED * terms)).nonzero().flatten().tolist():
        precise = [(_doubled(left[sample]), _doubled(right[sample])) for left, right in joined]
        total[sample], terms[sample] = (x[0].to(total.dtype) for x in _squares(precise))
    if is_bound:
        total += terms * (precision**2 + 16 * torch.finfo(torch.float64).eps)
    return total.clamp_min_(0)


def _squares(joined: list[Factors]) -> tuple[Tensor, Tensor]:
    """Each sample's squared norm, and the sum of its terms' squared norms."""
    totals, terms = [], []
    for one, other in itertools.combinations_with_replacement(joined, 2):
        products = _gram(one[0], other[0]) * _gram(one[1], other[1])
        totals.append(products.sum((1, 2, 3)) * (1 if one is other else 2))
        if one is other:
            terms.append(products.diagonal(dim1=2, dim2=3).sum((1, 2)))
        del products
    return torch.stack(totals).sum(0), torch.stack(terms).sum(0)


def _doubled(factor: Tensor) -> Tensor:
    """One sample's, as a batch."""
    has_float64 = backend_of(factor.device).widest_float is torch.float64
    factor = factor[None].to(factor.device if has_float64 else HOST)
    return factor.double() if _is_real(factor) else factor


def widened(tensor: Tensor) -> Tensor:
    """Squares overflow half precision."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _is_real(factor: Tensor) -> bool:
    """As against one-hot."""
    return factor.is_floating_point()


def _joined(factors: list[Factors]) -> Factors:
    if len(factors) == 1:
        return factors[0]
    left, right = zip(*factors, strict=True)
    return torch.cat(left, 2), torch.cat(right, 2)


def _gram(one: Tensor, other: Tensor) -> Tensor:
    if not _is_real(one):
        return _gram(other, one).mT if _is_real(other) else one == other.mT
    if not _is_real(other):
        return one.gather(3, other.mT.long().expand(*one.shape[:3], -1))
    dtype = torch.promote_types(one.dtype, other.dtype)
    return one.to(dtype) @ other.to(dtype).mT
