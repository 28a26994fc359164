"""Replays that give an op's bits with less work than its first run took. On the host only.

train-mode batch norm    notes its statistics, and is replayed by the far quicker eval kernel
attention's softmax      skips its check for fully masked rows, unless there is one
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memfit import _torch
from memfit.device import backend_of

LEAST_PER_CHANNEL = 64
"""With fewer elements in a channel, batch norm's note is too large beside its result."""
_BATCH_NORM = torch.ops.aten.native_batch_norm.default


class Shortcut(NamedTuple):
    applies: Callable[..., bool]
    """Takes the op's arguments, and goes by their layouts and plain values alone."""
    run: Callable[..., list[Tensor]]
    """Takes the note if there is one, and the op's first arguments. Returns the op's results."""
    arity: int
    note_of: Callable[[list[Tensor]], Tensor] | None = None
    """The few numbers to keep from the first run's results."""


def has_shortcut(func: Any) -> bool:
    return id(func) in _SHORTCUTS


def shortcut_for(func: Any, args: tuple[Any, ...]) -> Shortcut | None:
    shortcut = _SHORTCUTS.get(id(func))
    return shortcut if shortcut and shortcut.applies(*args) else None


# Batch norm spends four fifths of its time on the batch's statistics.


def _statistics(results: list[Tensor]) -> Tensor:
    return torch.stack(results[1:])


def _scale_and_shift(
    statistics: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Eval mode folds its vectors into one scale and one shift, in the code that training uses."""
    mean, inverse_deviation = torch.ops.aten.unbind_copy.int(statistics)
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    y = torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]
    return [y, mean, inverse_deviation]


def _batch_norm_splits(x: Tensor, *rest: Any) -> bool:
    vectors, training = [vector for vector in rest[:4] if vector is not None], rest[4]
    if not (
        training and backend_of(x.device).is_host and x.numel() >= LEAST_PER_CHANNEL * x.size(1) > 0
    ):
        return False
    # The kernel for other strides multiplies in another order.
    channels_last = not x.is_contiguous()
    if channels_last and not (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()):
        return False
    dtype = vectors[0].dtype if vectors else x.dtype
    if dtype.itemsize < 4 or not all(vector.is_contiguous() for vector in vectors):
        return False
    return _rounds_alike(x.size(1), x.dtype, dtype, channels_last)


@functools.lru_cache(maxsize=1024)
def _rounds_alike(
    channels: int, dtype: torch.dtype, vector_dtype: torch.dtype, channels_last: bool
) -> bool:
    """Which products a build of torch fuses with their sums is up to its compiler, so try it."""
    random = np.random.default_rng(0)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format

    def noise(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(random.normal(1, 3, shape)).to(dtype)

    for _ in range(1 + 64 // channels):
        x = noise(dtype, 1, channels, 3, 3).contiguous(memory_format=memory_format)
        args = x, noise(vector_dtype, channels), noise(vector_dtype, channels)
        expected = list(_BATCH_NORM(*args, None, None, True, 0.1, 1e-5))
        if not all(map(torch.equal, _scale_and_shift(_statistics(expected), *args), expected)):
            return False
    return True


# Attention's softmax spends half of its time on rows that are masked whole, which are rare.


def _softmax_is_plain(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    return (
        backend_of(x.device).is_host
        and x.is_contiguous()
        and x.dim() > 0
        and dtype is None
        and min(x.shape) > 0
    )


def _softmax(x: Tensor, dim: int) -> list[Tensor]:
    y = torch.softmax(x, dim)
    if not y.select(dim, 0).isnan().any():  # such a row comes out as NaN throughout
        return [y]
    del y
    return [_torch.safe_softmax(x, dim)]


_SHORTCUTS = {
    id(_BATCH_NORM): Shortcut(_batch_norm_splits, _scale_and_shift, 3, _statistics),
    id(_torch.safe_softmax): Shortcut(_softmax_is_plain, _softmax, 2),
}
