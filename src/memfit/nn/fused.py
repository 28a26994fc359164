"""A stream's addition in one pass over memory, where torch's CPU kernels take six."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from memfit import _torch
from memfit._numba import compiled

FEWEST_ELEMENTS, MOST_THREADS = 2**15, 4
"""It runs on one thread, and is compiled when first used."""


def applies(data: Tensor, term: Tensor, dtype: torch.dtype) -> bool:
    return (
        data.is_cpu
        and data.numel() >= FEWEST_ELEMENTS
        and torch.get_num_threads() <= MOST_THREADS
        and type(term) is type(data) is Tensor
        and term.dtype == dtype == torch.float32
        and data.is_contiguous()
        and term.is_contiguous()
        and not _torch.dispatch_mode_is_set()
    )


def plus(data: Tensor, term: Tensor, grid: float, sign: int, out: Tensor) -> Tensor:
    """Writes the sum to `out`, and returns it in float32."""
    view = torch.empty_like(term)
    total, added, narrow = out.view(-1).numpy(), term.view(-1).numpy(), view.view(-1).numpy()
    if out is data:  # the compiler vectorizes the other loop only for arrays that don't overlap
        _add(total, added, narrow, 1 / grid, sign * grid)
    else:
        _plus(data.view(-1).numpy(), added, total, narrow, 1 / grid, sign * grid)
    return view


@compiled
def _add(total: Any, term: Any, view: Any, scale: float, step: float) -> None:
    for i in range(len(total)):
        view[i] = total[i] = total[i] + np.rint(term[i] * scale) * step


@compiled
def _plus(data: Any, term: Any, total: Any, view: Any, scale: float, step: float) -> None:
    for i in range(len(data)):
        view[i] = total[i] = data[i] + np.rint(term[i] * scale) * step
