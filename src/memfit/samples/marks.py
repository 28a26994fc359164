"""What the forward pass knows of a tensor: whose it is, or how several samples went into it."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from memfit.ownership.owners import Mixing, merged
from memfit.samples.errors import MIXING_ADVICE, SampleError


class Owners(NamedTuple):
    numbers: Tensor
    scaled_at: str | None = None
    """Where a count over the batch scaled it. Only linear ops may follow."""
    is_learned: bool = False
    """Whether weights went into it, and not data alone."""


class Kind(enum.IntEnum):
    """The most harmful comes first."""

    ANY = enum.auto()
    NORM = enum.auto()
    """The root of a total."""
    PAIRS = enum.auto()
    """Each sample against each, as in `a @ b.T`. Only the diagonal may be used."""
    ORDER = enum.auto()
    """Places in the batch, as from sorting by length or by expert. They may move rows about."""
    TOTAL = enum.auto()
    """A sum of terms that have one owner each, as the loss is."""
    COUNT = enum.auto()
    """Such as the number of tokens that a loss is averaged over."""


class Mixed(NamedTuple):
    """Made from several samples."""

    where: str
    kind: Kind = Kind.ANY
    power: float | None = None
    """The one that turns a norm into a total."""
    alone: Tensor | None = None
    """Of pairs: the owners where a sample is paired with itself, and nobody elsewhere."""
    is_whole: bool = False
    """Of a count: whether it adds up whole numbers, and not the weights of tokens or classes."""
    is_learned: bool = False
    """Of a count: whether it counts what the model has computed, as an accuracy does."""
    advice: str | None = None

    def fully_mixed(self) -> Mixed:
        return Mixed(self.where, advice=self.advice)

    def error(self, advice: str = MIXING_ADVICE) -> SampleError:
        return SampleError(
            f"{self.where} mixes the samples of the batch, so they have no gradients of their own. "
            f"{self.advice or advice}"
        )


Mark = Owners | Mixed


def is_kind(mark: Mark | None, *kinds: Kind) -> bool:
    return isinstance(mark, Mixed) and mark.kind in kinds


def joined(one: Mark | None, other: Mark | None, where: str) -> Mark | None:
    """Of a tensor for which both hold."""
    if one is None or other is None:
        return one or other
    if isinstance(one, Owners) and isinstance(other, Owners):
        try:
            numbers = merged([one.numbers, other.numbers])
        except Mixing:
            return Mixed(where)
        if numbers is None:
            return None
        return Owners(numbers, one.scaled_at or other.scaled_at, one.is_learned or other.is_learned)
    worst = min((x for x in (one, other) if isinstance(x, Mixed)), key=lambda mark: mark.kind)
    goes_back = worst.kind is Kind.TOTAL and has_many_owners([one, other])
    return worst.fully_mixed() if goes_back else worst


def has_many_owners(marks: Iterable[Mark]) -> bool:
    return any(isinstance(mark, Owners) and mark.numbers.numel() > 1 for mark in marks)
