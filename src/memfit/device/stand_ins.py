"""Zeros in place of a tensor of which a kernel wants only the shape.

They have its strides too, since kernels choose their algorithm by those.
"""

from __future__ import annotations

import mmap

import torch
from torch import Tensor, UntypedStorage

from memfit.device.backends import backend_of
from memfit.layout import Layout, zeros

_zero_pages = UntypedStorage(0)


def stand_in(layout: Layout) -> Tensor:
    """Strides count too: they pick the kernel's algorithm."""
    global _zero_pages
    if not backend_of(layout.device).has_free_zeros:
        return layout.view(zeros(layout.span, layout.device))
    pages = _zero_pages
    if pages.nbytes() < layout.span:
        mapping = mmap.mmap(-1, layout.span, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        pages = _zero_pages = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    return layout.view(pages)
