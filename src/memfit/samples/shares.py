"""A gradient as the sum of its samples' shares, which are worked out only when asked for.

All shares of a 1000x1000 weight take a million numbers a sample, and the input and the gradient
that they are made from take two thousand. So `Shares` holds the operands, gives a few samples at a
time, and turns into a `Stack` only where that is the smaller.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.ownership.owners import NOBODY
from memfit.samples import outers
from memfit.samples.batch import Batch, Pick
from memfit.samples.outers import Outer


class Shares:
    batch: Batch
    held: dict[int, int]
    """The bytes of each storage that it keeps alive."""

    def __init__(self, like: Tensor | Shares, batch: Batch) -> None:
        self.shape: torch.Size = like.shape
        self.dtype: torch.dtype = like.dtype
        self.device: torch.device = like.device
        self.batch, self.held = batch, {}
        self._read: list[tuple[Tensor, int]] = []

    @property
    def nbytes(self) -> int:
        """Of one share."""
        return math.prod(self.shape) * self.dtype.itemsize

    def of(self, pick: Pick) -> Tensor:
        """These samples' shares, stacked. It may be a view of something that is still needed."""
        weights = torch.zeros(self.batch.size, device=self.device)
        shares = torch.empty(0)
        for place, number in enumerate(numbers := self.batch.listed(pick)):
            weights.zero_()[number] = 1
            share = self.weighted(weights)
            shares = shares if place else share.new_empty(len(numbers), *share.shape)
            shares[place] = share
        return shares

    def write(self, pick: Pick, scale: float, out: Tensor) -> None:
        """A kernel that can put them straight there saves a pass over memory."""
        torch.mul(self.of(pick), scale, out=out)

    def weighted(self, weights: Tensor) -> Tensor:
        """The sum of all shares, each times its weight."""
        raise NotImplementedError

    def bytes_each(self) -> int:
        """What `of` allocates for a sample."""
        return 2 * self.nbytes + sum(self.held.values())

    def parts(self) -> list[Shares]:
        """Whose squared norms add up to its own."""
        return [self]

    def outers(self) -> list[Outer] | None:
        """If it is a sum of those."""
        return None

    def settled(self) -> Shares:
        """Worked out now, if that takes less memory than waiting."""
        if sum(self.held.values()) < self._worth_holding():
            return self
        stack = torch.empty(self.batch.count, *self.shape, dtype=self.dtype, device=self.device)
        for part, pick in self.batch.slices(self.bytes_each(), self.device):
            stack[part] = self.of(pick)
        return Stack(self, stack)

    def _worth_holding(self) -> int:
        return self.batch.count * self.nbytes

    def _hold(self, operands: Iterable[Tensor | Shares]) -> None:
        for operand in operands:
            if isinstance(operand, Shares):
                self.held |= operand.held
            elif _torch.is_ordinary(operand):
                self._read.append((operand, _torch.version_of(operand)))
                self.held[id(operand.untyped_storage())] = operand.untyped_storage().nbytes()

    def _check(self) -> None:
        if any(_torch.version_of(tensor) != version for tensor, version in self._read):
            raise OverwrittenError(
                "A tensor that per-sample gradients need has been modified by an inplace operation "
                "during the backward pass. Have hooks and custom Functions write to a copy."
            )


class Stack(Shares):
    """Worked out already."""

    def __init__(self, like: Shares, stack: Tensor) -> None:
        super().__init__(like, like.batch)
        self._stack = stack
        self._hold([stack])

    def of(self, pick: Pick) -> Tensor:
        return self._stack[pick]

    def weighted(self, weights: Tensor) -> Tensor:
        chosen = weights[self.batch.numbers(slice(None))]
        total: Tensor = torch.tensordot(chosen.to(self.dtype), self._stack, 1)
        return total

    def bytes_each(self) -> int:
        return self.nbytes

    def settled(self) -> Shares:
        return self


class Owned(Shares):
    """Not added up yet: each element is one sample's."""

    def __init__(self, tensor: Tensor, owners: Tensor, batch: Batch) -> None:
        super().__init__(tensor, batch)
        self.tensor, self.owners = tensor, owners
        self._hold([tensor])

    def weighted(self, weights: Tensor) -> Tensor:
        self._check()
        owners = self.owners.to(self.device)
        factors = weights.to(self.dtype)[owners].masked_fill_(owners == NOBODY, 0)
        return (self.tensor * factors).masked_fill_(factors == 0, 0)  # also another sample's NaN


class Uniform(Shares):
    """The same for all samples, as from a penalty that is added to the loss."""

    def __init__(self, tensor: Tensor, batch: Batch, correction: Tensor | None = None) -> None:
        """A `correction` has a factor for each sample, from the count that divides the penalty."""
        super().__init__(tensor, batch)
        self._share = tensor / batch.size
        self._correction = None if correction is None else correction.to(tensor.device)

    def of(self, pick: Pick) -> Tensor:
        if self._correction is not None:
            return super().of(pick)
        return self._share.expand(len(self.batch.listed(pick)), *self.shape)

    def weighted(self, weights: Tensor) -> Tensor:
        if self._correction is not None:
            weights = weights * self._correction
        return self._share * weights.sum().to(self.dtype)


class Sum(Shares):
    """Of a weight's several uses."""

    def __init__(self, like: Tensor, terms: list[Shares]) -> None:
        super().__init__(like, terms[0].batch)
        self.terms: list[Shares] = [
            each for term in terms for each in (term.terms if isinstance(term, Sum) else [term])
        ]
        self._hold(terms)

    def of(self, pick: Pick) -> Tensor:
        joint, rest = self._split()
        total: Any = outers.multiplied(joint, pick).reshape(-1, *self.shape) if joint else None
        for term in rest:
            total = term.of(pick) if total is None else total + term.of(pick)
        stacked: Tensor = total.to(self.dtype)
        return stacked

    def weighted(self, weights: Tensor) -> Tensor:
        total = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        for term in self.terms:
            total += term.weighted(weights)
        return total

    def bytes_each(self) -> int:
        joint, rest = self._split()
        most = max((term.bytes_each() for term in rest), default=0)
        return 2 * self.nbytes + max(most, 2 * sum(outer.nbytes for outer in joint))

    def outers(self) -> list[Outer] | None:
        found = [term.outers() for term in self.terms]
        joint = [outer for each in found for outer in each or []]
        return joint if all(found) and len({outer.shape for outer in joint}) == 1 else None

    def _split(self) -> tuple[list[Outer], list[Shares]]:
        """One product over the steps of an RNN is far quicker than one for each."""
        joint: list[Outer] = []
        rest = []
        for term in self.terms:
            found = term.outers() or []
            if found and all(each.is_plain and each.shape[1:] == self.shape for each in found):
                joint += found
            else:
                rest.append(term)
        return joint, rest

    def _worth_holding(self) -> int:
        return (1 + any(isinstance(term, Stack) for term in self.terms)) * super()._worth_holding()
