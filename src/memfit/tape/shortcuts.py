"""Replays that skip work, given a note of a few numbers from the op's first run.

Batch norm spends four fifths of its time on the batch's statistics. With those noted, a replay
only scales and shifts, in the same kernel and so to the same bits.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

LEAST_PER_CHANNEL = 64
"""With fewer elements in a channel, the note is too large beside the result."""
_BATCH_NORM = torch.ops.aten.native_batch_norm.default


def has_shortcut(func: Any, args: tuple[Any, ...]) -> bool:
    """Depends on layouts and plain arguments alone."""
    if func is not _BATCH_NORM:
        return False
    x, weight, bias, mean, variance, training = args[:6]
    if not (training and x.is_cpu and x.numel() >= LEAST_PER_CHANNEL * x.size(1) > 0):
        return False
    vectors = [vector for vector in (weight, bias, mean, variance) if vector is not None]
    dtype = vectors[0].dtype if vectors else x.dtype
    # The kernel for other strides multiplies in another order.
    channels_last = not x.is_contiguous()
    if channels_last and not (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()):
        return False
    if dtype.itemsize < 4 or not all(vector.is_contiguous() for vector in vectors):
        return False
    return _gives_the_same_bits(x.size(1), x.dtype, dtype, channels_last)


def note_of(results: list[Tensor]) -> Tensor:
    return torch.cat(results[1:])


def take_shortcut(args: list[Any], note: Tensor) -> list[Tensor]:
    """The op's results. Eval mode folds its vectors into one scale and one shift, as training."""
    x, weight, bias = args[:3]
    mean, inverse_deviation = torch.split_with_sizes_copy(note, [x.size(1)] * 2)
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    y = torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]
    return [y, mean, inverse_deviation]


@functools.lru_cache(maxsize=1024)
def _gives_the_same_bits(
    channels: int, dtype: torch.dtype, vector_dtype: torch.dtype, channels_last: bool
) -> bool:
    """How a build of torch rounds is up to its compiler, so try it."""
    random = np.random.default_rng(0)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format

    def noise(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(random.normal(1, 3, shape)).to(dtype)

    for _ in range(1 + 64 // channels):
        x = noise(dtype, 1, channels, 3, 3).contiguous(memory_format=memory_format)
        args = [x, noise(vector_dtype, channels), noise(vector_dtype, channels)]
        expected = list(_BATCH_NORM(*args, None, None, True, 0.1, 1e-5))
        if not all(map(torch.equal, take_shortcut(args, note_of(expected)), expected)):
            return False
    return True
