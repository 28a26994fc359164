"""Serving an op's result in place of its input, where backward can't tell the two apart.

ReLU6 saves its input, and the next layer saves its result. One of them is then enough.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.tape.layout import Layout
from memfit.tape.values import Buffer, Value
from memfit.training.call import Call
from memfit.training.handles import Saved


class _Offer(NamedTuple):
    saved: Saved
    buffer: Buffer
    value: Value
    offset: int


class Substitutes:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._offers: list[_Offer] = []

    def offer(self, saved: Saved, result: Tensor) -> None:
        buffer = self._call.tape.find(result.untyped_storage())
        if buffer and Layout.of(result) == saved.layout:
            self._offers.append(_Offer(saved, buffer, buffer.value, int(result.storage_offset())))

    def settle(self) -> None:
        """Take the offers that spare a tensor. Only the end of the forward pass shows which do."""
        call = self._call
        for saved, buffer, value, offset in self._offers:
            if buffer.value is not value or value.pin or saved.buffer.value.pin:
                continue
            if _is_writable(buffer) or _is_writable(saved.buffer):
                continue
            if call.is_needed_whole(buffer) and not call.is_needed_whole(saved.buffer):
                call.move(saved, buffer, offset)


def _is_writable(buffer: Buffer) -> bool:
    """By others, once the call is over."""
    storage = buffer.storage() if buffer.storage else None
    return storage is not None and (_torch.has_tensors(storage) or not storage.resizable())
