"""Copies of a deferred value's operands, so that it keeps its value when they are written to."""

from __future__ import annotations

from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import below_autograd
from memfit.layout import Layout
from memfit.tape import marks


def copied(tensor: Tensor) -> Tensor:
    """With the same strides, since those of the steps after it follow from them."""
    layout = Layout.of(tensor)
    with below_autograd():
        span = tensor.as_strided((layout.span // layout.dtype.itemsize,), (1,))
        return span.clone().as_strided(layout.size, layout.stride)


def can_be_shared(tensor: Tensor) -> bool:
    """NumPy may have a pointer already, and a mapped file can't be copied on write by torch."""
    return tensor.untyped_storage().resizable()


def snapshot(tensor: Tensor) -> Tensor:
    """It shares the tensor's memory until either is written to, by whatever means."""
    with below_autograd(), _torch.without_dispatch_modes(), _torch.without_torch_function():
        if can_be_shared(tensor) and marks.mark(tensor):
            return marks.lazy_copy(tensor)
    return copied(tensor)
