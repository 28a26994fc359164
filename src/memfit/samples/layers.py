"""Quick ways to the shares, for the backward ops that add samples up.

Each class has `applies`. Where that is false, `Derived` runs the op once for each sample.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from memfit.ops.cuts import named_dims
from memfit.ownership.owners import varying
from memfit.samples import outers
from memfit.samples.batch import Pick, Rows
from memfit.samples.derived import Derived
from memfit.samples.outers import Factors, Outer
from memfit.samples.shares import Owned


class Layer(Derived):
    """An op on one gradient that still has owners."""

    def applies(self) -> bool:
        raise NotImplementedError

    @property
    def gradient(self) -> Owned:
        assert isinstance(self.operands[0], Owned)
        return self.operands[0]

    @cached_property
    def dims(self) -> list[int]:
        """Along which the owners change."""
        return varying(self.gradient.owners)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.gradient.owners, self.batch)

    def gradient_rows(self, pick: Pick) -> Tensor:
        self._check()
        self.gradient._check()
        return self.rows.take(self.gradient.tensor, pick)

    def parts(self) -> list[Any]:
        return [self]


class Total(Layer):
    """A bias, or a bare parameter that was broadcast."""

    def applies(self) -> bool:
        return set(self.dims) <= self._summed

    @cached_property
    def _summed(self) -> set[int]:
        return set(named_dims(self.call["dim"], len(self.gradient.shape)))

    def of(self, pick: Pick) -> Tensor:
        return self._total(self.gradient_rows(pick))

    def bytes_each(self) -> int:
        return self.nbytes + self.rows.bytes_each(self.gradient.tensor)

    def _total(self, rows: Tensor) -> Tensor:
        others = [dim for dim in range(len(self.gradient.shape)) if dim not in self.dims]
        summed = [place for place, dim in enumerate(others, 2) if dim in self._summed]
        return rows.sum([1, *summed]).reshape(-1, *self.shape).to(self.dtype)


class ChannelBias(Total):
    @cached_property
    def _summed(self) -> set[int]:
        return set(range(len(self.gradient.shape))) - {1}


class Norm(Total):
    """The weight or the bias of a normalization."""

    @cached_property
    def _summed(self) -> set[int]:
        rank = len(self.gradient.shape)
        if self.call.has("normalized_shape"):
            return set(range(rank - len(self.shape)))
        return set(range(rank)) - {1}

    def applies(self) -> bool:
        is_apart = self.dims == [0] if self.call.has("group") else not self.call["train"]
        return is_apart and super().applies()

    def of(self, pick: Pick) -> Tensor:
        gradient = self.gradient_rows(pick)
        return self._total(gradient * self._normalized(pick) if self.place == 1 else gradient)

    def bytes_each(self) -> int:
        return self.nbytes + 5 * self.rows.bytes_each(self.gradient.tensor)

    def _normalized(self, pick: Pick) -> Tensor:
        call = self.call
        x = outers.widened(self.rows.take(call["input"], pick))
        if call.has("running_mean"):
            shape = [-1] + [1] * sum(
                d > 1 and d not in self.dims for d in range(call["input"].dim())
            )
            variance = call["running_var"] + call["eps"]
            centred: Tensor = x - call["running_mean"].view(shape)
            return centred.mul_(variance.rsqrt().view(shape))
        grouped = x.reshape(*x.shape[:2], call["group"], -1) if call.has("group") else x
        if call.has("mean"):
            grouped = grouped - self._statistic("mean", pick)
        return (grouped * self._statistic("rstd", pick)).reshape(x.shape)

    def _statistic(self, name: str, pick: Pick) -> Tensor:
        size = self.gradient.shape
        if self.call.has("group"):
            shape = [size[0], -1, 1]
        else:
            shape = [*size[: len(size) - len(self.shape)], *[1] * len(self.shape)]
        return self.rows.take(self.call[name].reshape(shape), pick)


class Product(Layer):
    """The weight of a linear layer."""

    def applies(self) -> bool:
        rank = len(self.shape)
        inner = rank - (1 if self._is_left else 2)
        return self.dims == [inner] and not self.dtype.is_complex and len(self.call.tensors) == 1

    @property
    def _is_left(self) -> bool:
        return self.call.args[0] is self.gradient

    def of(self, pick: Pick) -> Tensor:
        return outers.multiplied(self.outers(), pick).reshape(-1, *self.shape)

    def bytes_each(self) -> int:
        return self.nbytes + self.outers()[0].nbytes

    def outers(self) -> list[Outer]:
        groups, left, right = (1, *self.shape)[-3:]
        nbytes = 2 * groups * self.rows.each * (left + right) * max(self.dtype.itemsize, 4)
        return [Outer(self._factors, (groups, left, right), self.rows.each, nbytes)]

    def _factors(self, pick: Pick) -> Factors:
        inner = len(self.shape) - (2 if self._is_left else 1)
        pair = self.gradient_rows(pick), self.rows.take(self.call.tensors[0], pick, [inner])
        one, other = (x.transpose(1, 2) if x.dim() == 4 else x[:, None] for x in pair)
        return (one, other) if self._is_left else (other, one)


class Embedding(Layer):
    """An embedding: a linear layer on one-hot rows."""

    def applies(self) -> bool:
        return len(self.gradient.shape) - 1 not in self.dims

    def of(self, pick: Pick) -> Tensor:
        indices, gradient = self._factors(pick)
        count, (size, width) = len(indices), self.shape
        places = indices.view(count, -1) + size * torch.arange(count, device=self.device)[:, None]
        shares = gradient.new_zeros(count * size, width)
        return shares.index_add_(0, places.flatten(), gradient.flatten(0, 2)).view(-1, *self.shape)

    def bytes_each(self) -> int:
        return self.nbytes + self.outers()[0].nbytes

    def outers(self) -> list[Outer]:
        nbytes = self.rows.bytes_each(self.gradient.tensor)
        terms = self.rows.each * math.prod(
            size for dim, size in enumerate(self.gradient.shape[:-1]) if dim not in self.dims
        )
        rows, width = self.shape
        return [Outer(self._factors, (1, rows, width), terms, 3 * nbytes + 32 * terms, False)]

    def _factors(self, pick: Pick) -> Factors:
        indices = self.rows.take(self.call["indices"], pick)
        indices = indices.reshape(len(indices), 1, -1, 1)
        gradient = self.gradient_rows(pick).reshape(*indices.shape[:3], -1)
        return indices, gradient.masked_fill(indices == self.call["padding_idx"], 0)
