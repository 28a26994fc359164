"""Serving an op's result in place of its input, where backward can't tell the two apart.

y = relu6(x)    # saves `x`, but only to see where it lies between 0 and 6, which `y` shows too
z = conv(y)     # saves `y` whole, so `x` can go
"""

from __future__ import annotations

from torch import Tensor

from memfit import _torch
from memfit.layout import Layout
from memfit.runtime.handles import SavedTensor
from memfit.runtime.state import CallState
from memfit.tape.records import Buffer


def offer_substitute(state: CallState, saved: SavedTensor, result: Tensor) -> None:
    buffer = state.tape.find(result.untyped_storage())
    if buffer and Layout.of(result) == saved.layout:
        state.substitutes.append((saved, buffer, buffer.value, int(result.storage_offset())))


def take_substitutes(state: CallState) -> None:
    """Those that spare a tensor. Only the end of the forward pass shows which do."""
    for saved, buffer, value, offset in state.substitutes:
        if (
            buffer.value is not value
            or _may_change(state, buffer)
            or _may_change(state, saved.buffer)
        ):
            continue
        if state.is_needed_whole(buffer) and not state.is_needed_whole(saved.buffer):
            state.substitute(saved, buffer, offset)


def _may_change(state: CallState, buffer: Buffer) -> bool:
    """Unseen, or by others once the call is over."""
    storage = buffer.storage() if buffer.storage else None
    storage = storage if storage is not None and state.tape.find(storage) else None
    is_shared = storage is not None and (_torch.has_tensors(storage) or not storage.resizable())
    return is_shared or bool(buffer.value.must_save)
