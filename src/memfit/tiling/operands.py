"""Noticing a write that no op shows, to a tensor from which a deferred value is still to be made.

    logits = head(hidden)                 deferred: nothing has been computed
    hidden.detach().numpy()[:] = 0        plain PyTorch has its logits already, and we would not

An op that writes to an operand is seen in time, and `tiler.py` makes a copy. Here it is too late.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from torch import Tensor

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.tape import marks
from memfit.tape.writes import WriteGuard, is_parameter_or_view
from memfit.tiling.expressions import Leaf


class _Watch:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        # The recorder has marked what the call has made, and must be the only one to do so.
        is_weight = is_parameter_or_view(tensor)
        self._was_marked = not is_weight and marks.is_marked(tensor)
        self._guard = WriteGuard(tensor, trusts_mark=is_weight)

    def is_broken(self, tensor: Tensor) -> bool:
        if self._was_marked and marks.is_marked(tensor):
            return False
        return self._guard.is_broken(tensor, may_wait=self._was_marked or self._guard.is_weight)


_watches: weakref.WeakKeyDictionary[Leaf, _Watch] = weakref.WeakKeyDictionary()


def watch(tensors: Mapping[Leaf, Tensor]) -> None:
    with _torch.without_dispatch_modes():
        for leaf, tensor in tensors.items():
            if leaf not in _watches:
                _watches[leaf] = _Watch(tensor)


def check(tensors: Mapping[Leaf, Tensor], name: str) -> None:
    """Raises if one has changed. One that has been replaced by a copy can't have."""
    for leaf, tensor in tensors.items():
        known = _watches.get(leaf)
        if known and known.tensor() is tensor and known.is_broken(tensor):
            raise OverwrittenError(
                f"The {name} are computed only when they are read, but their operand "
                f"[{tensor.dtype} {list(tensor.shape)}] was modified in place before that, by "
                "NumPy or through a pointer. Write to a copy, or leave out exact=False."
            )
