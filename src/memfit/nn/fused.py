"""A fixed-point addition in one pass over memory, where torch's CPU kernels take six."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from memfit import _torch
from memfit.device import backend_of
from memfit.utils._numba import compiled

FEWEST_ELEMENTS, MOST_THREADS = 2**15, 4
"""It runs on one thread and is compiled when first used, so beyond these torch's ops are used."""


def applies(data: Tensor, term: Tensor, dtype: torch.dtype) -> bool:
    return (
        backend_of(data.device).is_host
        and data.numel() >= FEWEST_ELEMENTS
        and torch.get_num_threads() <= MOST_THREADS
        and type(term) is type(data) is Tensor
        and term.dtype == dtype == torch.float32
        and data.is_contiguous()
        and term.is_contiguous()
        and not _torch.dispatch_mode_is_set()
    )


def add_in_place(data: Tensor, term: Tensor, grid: float, sign: int) -> Tensor:
    """Returns the sum in float32."""
    view = torch.empty_like(term)
    _add(_flat(data), _flat(term), _flat(view), 1 / grid, sign * grid)
    return view


def plus(data: Tensor, term: Tensor, grid: float) -> tuple[Tensor, Tensor, float]:
    """The sum, its copy in float32, and the largest magnitude in that, which may not be finite."""
    total, view = torch.empty_like(data), torch.empty_like(term)
    top = _plus(_flat(data), _flat(term), _flat(total), _flat(view), 1 / grid, grid)
    return total, view, float(np.int32(top).view(np.float32))


def _flat(tensor: Tensor) -> Any:
    return tensor.numpy().reshape(-1)


@compiled
def _add(total: Any, term: Any, view: Any, scale: float, step: float) -> None:
    for i in range(len(total)):
        view[i] = total[i] = total[i] + np.rint(term[i] * scale) * step


@compiled
def _plus(data: Any, term: Any, total: Any, view: Any, scale: float, step: float) -> Any:
    top: Any = np.int32(0)
    for i in range(len(data)):
        total[i] = exact = data[i] + np.rint(term[i] * scale) * step
        view[i] = narrow = np.float32(exact)
        # Magnitudes are ordered as their bits are, with NaN on top, and integers vectorize.
        top = max(top, np.int32(narrow.view(np.int32) & 0x7FFFFFFF))
    return top
