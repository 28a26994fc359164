"""How a tensor lies in its storage, and making tensors from that."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    conjugate: bool = False
    negative: bool = False

    @staticmethod
    def of(t: Tensor) -> Layout:
        return shared_layout(t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg())

    @staticmethod
    def contiguous(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Layout:
        stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        return Layout(size, stride, dtype, device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return _span(self)

    @property
    def is_dense(self) -> bool:
        """Whether it has neither gaps nor overlaps."""
        expected = 1
        for step, size in sorted(zip(self.stride, self.size, strict=True)):
            if size > 1 and step != expected:
                return False
            expected *= size
        return True

    def view(self, storage: UntypedStorage, offset: int = 0) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=self.device)
        tensor.set_(storage, offset, self.size, self.stride)
        if self.conjugate:
            tensor = tensor.conj()
        return _torch.negated_view(tensor) if self.negative else tensor


# A tape's many equal objects would make Python's cycle collector the largest cost of recording.
shared_layout = functools.lru_cache(maxsize=2**12)(Layout)


@functools.lru_cache(maxsize=2**12)
def _span(layout: Layout) -> int:
    reach = sum((size - 1) * step for size, step in zip(layout.size, layout.stride, strict=True))
    return 0 if 0 in layout.size else (reach + 1) * layout.dtype.itemsize


def dense(layout: Layout) -> Layout:
    """The layout of an elementwise result."""
    return layout if layout.is_dense else Layout.contiguous(layout.size, *layout[2:4])


def flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """A whole storage as one row."""
    return Layout((storage.nbytes() // dtype.itemsize,), (1,), dtype, storage.device).view(storage)


def zeros(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()
