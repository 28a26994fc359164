"""Telling whether a `torch.utils.checkpoint` region has yet to run again, and reads a weight then.

A region saves none of its weights, and it need not lead to their gradients:

    def region(x):
        with torch.no_grad():
            gate = head(x)      # backward is done with `head` long before it runs this again
        return layer(x) * gate

So each region's first run is watched for the weights that it reads.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit._torch import optim_hooks

_regions: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
"""For torch's record of each region, the ids of the weights that it has read."""


class RegionReads(_torch.DispatchMode):
    """Around the first run of a region."""

    def __init__(self, region: Any) -> None:
        super().__init__()
        self._read = _regions[region] = set()

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            for each in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(each, Tensor) and _may_be_weight(each):
                    self._read.add(id(each))
        return func(*args, **kwargs)


def _may_be_weight(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor or (tensor.requires_grad and tensor.is_leaf)


def will_be_read(weight: Tensor) -> bool:
    return any(
        id(weight) in read and optim_hooks.will_run_again(region)
        for region, read in list(_regions.items())
    )
