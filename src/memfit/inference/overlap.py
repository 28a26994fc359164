"""Refusing a call that writes to memory which it also has under another name.

A graph takes its inputs to be apart, and orders, slices and copies them on that understanding.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from memfit import _torch
from memfit.errors import MemfitError

EFFORT = 10**5
"""For NumPy's exact test, which is NP-hard in general."""


class OverlapError(MemfitError, ValueError):
    pass


def check_apart(
    inputs: Sequence[Any], names: Sequence[str], written: Collection[int], weights: int
) -> None:
    """The first `weights` inputs are the model's own, and are not compared with each other."""
    for target in written:
        for other in range(weights if target < weights else 0, len(inputs)):
            if other != target and overlap(inputs[target], inputs[other]):
                raise OverlapError(
                    f"The model writes in place to {names[target]}, which shares memory with "
                    f"{names[other]}, and optimize_inference can't keep the two in step. Pass a "
                    "clone, or call the model itself if it counts on that."
                )


def overlap(one: Any, other: Any) -> bool:
    """Whether two tensors have a byte in common. Two halves of one matrix have none."""
    if not all(isinstance(t, Tensor) and _torch.is_ordinary(t) and t.numel() for t in (one, other)):
        return False
    if one.device != other.device:
        return False
    try:
        return bool(np.shares_memory(_addresses(one), _addresses(other), EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: Tensor) -> np.ndarray[Any, Any]:
    """An array that lies where the tensor does. It is never read, so any device will do."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(width * step for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
