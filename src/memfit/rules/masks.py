"""Codecs of one bit an element: for the ReLU family, and for dropout."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit.rules import bits
from memfit.rules.codec import Codec
from memfit.tape.layout import flat


def _packed_bytes(nbytes: int, dtype: torch.dtype) -> int:
    return -(-(nbytes // dtype.itemsize) // 8)


def _unpacked(code: Tensor, pair: Tensor, nbytes: int) -> UntypedStorage:
    storage = UntypedStorage(nbytes, device=code.device)
    bits.unpack(code, pair, flat(storage, pair.dtype))
    return storage


@dataclass(frozen=True)
class Gate(Codec):
    """Whether each element lies above `low` and below `high`: all that such a backward asks."""

    exact = False
    dtype: torch.dtype
    low: float
    high: float | None = None
    nan_is_open: bool = True

    @functools.cached_property
    def _pair(self) -> Tensor:
        """An element that shuts the gate and one that opens it."""
        inside = abs(self.low) * 2 + 1 if self.high is None else (self.low + self.high) / 2
        return torch.tensor([self.low, inside], dtype=torch.float64, device="cpu").to(self.dtype)

    @property
    def is_sound(self) -> bool:
        """False where rounding could put an element on another side than the kernel does."""
        limits = [self.low] if self.high is None else [self.low, self.high]
        rounded = torch.tensor(limits, dtype=torch.float64, device="cpu").to(self.dtype).tolist()
        representable = self.dtype.itemsize > 2 or rounded == limits
        return representable and self._is_open(self._pair).tolist() == [False, True]

    def _is_open(self, x: Any) -> Any:
        if self.high is not None:
            return ~((x <= self.low) | (x >= self.high))
        return ~(x <= self.low) if self.nan_is_open else x > self.low

    def code_bytes(self, nbytes: int) -> int:
        return _packed_bytes(nbytes, self.dtype)

    def encode(self, storage: UntypedStorage) -> Tensor | None:
        data = flat(storage, self.dtype)
        # The CPU's clipped backward shuts at NaN in its vector loop and opens in the remainder.
        if self.high is not None and data.is_cpu and data.amax().isnan():
            return None
        code = data.new_empty(self.code_bytes(storage.nbytes()), dtype=torch.uint8)
        bits.pack(data, self._is_open, code)
        return code

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        return _unpacked(code, self._pair.to(code.device, non_blocking=True), nbytes)


_HEADER = 16


@dataclass(frozen=True)
class DropoutMask(Codec):
    """For a tensor of zeros and one positive value. The code starts with those two."""

    exact = True
    dtype: torch.dtype

    def code_bytes(self, nbytes: int) -> int:
        return _HEADER + _packed_bytes(nbytes, self.dtype)

    def encode(self, storage: UntypedStorage) -> Tensor:
        data = flat(storage, self.dtype)
        code = data.new_zeros(self.code_bytes(storage.nbytes()), dtype=torch.uint8)
        code[:_HEADER].view(self.dtype)[1] = data.amax()
        bits.pack(data, lambda x: x != 0, code[_HEADER:])
        return code

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        return _unpacked(code[_HEADER:], code[:_HEADER].view(self.dtype)[:2], nbytes)
