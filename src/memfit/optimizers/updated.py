"""Checking in `step()` that a parameter is still as its update in backward left it.

`early_use.py` hears of calls on the tensors. This finds the changes that need none: to `.grad`, to
the entries of the state, and through a storage or a pointer that was taken earlier.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit.device import backend_of
from memfit.optimizers.freed_gradient import UPDATED, FreedGradient
from memfit.tape.writes import WriteGuard

SKIPPED = (
    f"{UPDATED}, but the gradients were cleared or replaced with no step(). The plain loop would "
    "have skipped that update, and it can't be undone. Load a checkpoint, and leave out "
    "in_backward if the loop skips batches or discards gradients."
)
_CHANGED = (
    f"{UPDATED}, and a weight was changed again before step(). Change it after step(), or leave "
    "out in_backward."
)
_STATE_CHANGED = (
    f"{UPDATED}, but the optimizer's 'state' was changed between backward and step(). Change it "
    "before backward or after step(), or leave out in_backward."
)


class Updated:
    def __init__(
        self, parameter: Tensor, gradient: FreedGradient, state: Mapping[Any, Any]
    ) -> None:
        self.parameter, self._gradient = parameter, gradient
        self._version = _torch.version_of(parameter)
        self._entries = _entries_of(parameter, state)
        # On an accelerator, comparing the bytes would make the host wait in each step.
        is_host = backend_of(parameter.device).is_host
        self._bytes = WriteGuard(parameter, trusts_mark=False) if is_host else None

    def fault(self, state: Mapping[Any, Any]) -> str | None:
        parameter = self.parameter
        if parameter.grad is not self._gradient or self._gradient.remains.is_zeroed:
            return SKIPPED
        if _torch.version_of(parameter) != self._version:
            return _CHANGED
        if self._bytes and self._bytes.is_broken(parameter):
            return _CHANGED
        now = _entries_of(parameter, state)
        is_same = now.keys() == self._entries.keys()
        if not is_same or any(now[key] is not old for key, old in self._entries.items()):
            return _STATE_CHANGED
        return None


def _entries_of(parameter: Tensor, state: Mapping[Any, Any]) -> dict[Any, Any]:
    entry = state.get(parameter, {})
    return dict(entry) if isinstance(entry, Mapping) else {None: entry}
