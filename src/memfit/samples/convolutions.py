"""The shares of a convolution's weight, by unfolding or by one grouped convolution."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from memfit.device import backend_of
from memfit.device.backends import host_is_intel
from memfit.samples import outers
from memfit.samples.batch import Pick
from memfit.samples.layers import Layer
from memfit.samples.outers import Factors, Outer

FEWEST_CHANNELS = 10
"""With fewer in a group, unfolding costs more than the product that it feeds."""
ONEDNN_BLOCK, ONEDNN_PLACES = 16, 128
"""oneDNN's grouped kernel is the quicker on whole blocks of channels, in images of this size."""
MKL_CHANNELS = 128
"""From so many on, MKL's product beats it, but only on Intel's processors."""


class Convolution(Layer):
    def applies(self) -> bool:
        return self.dims == [0] and not self.dtype.is_complex

    def of(self, pick: Pick) -> Tensor:
        if self._unfolds():
            return outers.multiplied(self.outers(), pick).reshape(-1, *self.shape)
        return self._grouped(pick)

    def write(self, pick: Pick, scale: float, out: Tensor) -> None:
        if not self._unfolds():
            return super().write(pick, scale, out)
        left, right = (factor.flatten(0, 1) for factor in self._factors(pick))
        products = out.view(len(left), left.shape[2], right.shape[2])
        products.baddbmm_(left.mT, right, beta=0, alpha=scale)

    def bytes_each(self) -> int:
        return self._unfolded_bytes() if self._unfolds() else self._grouped_bytes()

    def outers(self) -> list[Outer]:
        groups, (small, large) = self.call["groups"], self._sides()
        terms = self.rows.each * math.prod(small.shape[2:])
        shape = groups, self.shape[0] // groups, math.prod(self.shape[1:])
        padded = zip(large.shape[2:], self._all("padding"), strict=True)
        image = self.rows.each * large.shape[1] * math.prod(size + 2 * pad for size, pad in padded)
        count = groups * terms * (shape[1] + shape[2]) + 2 * image
        return [Outer(self._factors, shape, terms, count * max(self.dtype.itemsize, 4))]

    def _sides(self) -> tuple[Tensor, Tensor]:
        """That which has an element for each place of the kernel, and that which it slides over."""
        pair = self.gradient.tensor, self.call["input"]
        return pair[::-1] if self.call["transposed"] else pair

    def _all(self, name: str) -> list[int]:
        """For each dimension."""
        values: list[int] = self.call[name]
        return values * (len(self.shape) - 2) if len(values) == 1 else values

    def _unfolds(self) -> bool:
        if self.batch.method != "auto":
            return self.batch.method == "fast"
        unfolded, grouped = self._unfolded_bytes(), self._grouped_bytes()
        is_quicker = self._unfolding_is_quicker()
        if self.batch.fits(unfolded if is_quicker else grouped):
            return is_quicker
        return unfolded < grouped

    def _unfolding_is_quicker(self) -> bool:
        channels: int = self.shape[0] // self.call["groups"]
        is_large = math.prod(self._sides()[0].shape[2:]) >= ONEDNN_PLACES
        is_onednn = backend_of(self.device).convolves_with_onednn and self.dtype is torch.float32
        if is_onednn and torch.backends.mkldnn.is_available() and is_large:
            is_wide = channels >= MKL_CHANNELS and host_is_intel()
            return is_wide or (channels >= FEWEST_CHANNELS and channels % ONEDNN_BLOCK > 0)
        return channels >= FEWEST_CHANNELS

    def _unfolded_bytes(self) -> int:
        return self.nbytes + self.outers()[0].nbytes

    def _grouped_bytes(self) -> int:
        """The kernel copies its operands and its result into layouts of its own."""
        return 3 * (self.nbytes + sum(map(self.rows.bytes_each, self._sides())))

    def _factors(self, pick: Pick) -> Factors:
        gradient, x = self.gradient_rows(pick), self.rows.take(self.call["input"], pick)
        small, windows = (x, gradient) if self.call["transposed"] else (gradient, x)
        rank, groups = len(self.shape) - 2, self.call["groups"]
        if any(padding := self._all("padding")):
            windows = F.pad(windows, [pad for pad in padding[::-1] for _ in range(2)])
        steps = zip(self.shape[2:], self._all("stride"), self._all("dilation"), strict=True)
        for dim, (size, stride, dilation) in enumerate(steps, 3):
            windows = windows.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
            windows = windows.narrow(dim, 0, small.shape[dim])
        places, kernel = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        terms = small.shape[1] * math.prod(small.shape[3:])
        right = windows.permute(0, 2, *kernel, 1, *places).reshape(len(x), groups, -1, terms)
        return small.transpose(1, 2).reshape(len(x), groups, -1, terms).mT, right.mT

    def _grouped(self, pick: Pick) -> Tensor:
        """Samples become groups of channels (Rochette et al., 2019), so nothing is unfolded."""
        gradient, x = self.gradient_rows(pick), self.rows.take(self.call["input"], pick)
        count = len(x)
        weight = torch.empty((), dtype=self.dtype, device=self.device)
        call = self.call.with_arguments(
            grad_output=gradient.transpose(0, 1).flatten(1, 2),
            input=x.transpose(0, 1).flatten(1, 2),
            weight=weight.expand(count * self.shape[0], *self.shape[1:]),
            bias_sizes=None,
            groups=count * self.call["groups"],
            output_mask=[False, True, False],
        )
        shares: Tensor = call.run()[1].unflatten(0, (count, -1))
        return shares
