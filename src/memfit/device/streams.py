"""Keeping memfit's own kernels in order with a model that uses several streams.

The model has ordered its streams for the forward pass alone. So wherever memfit works on tensors
from another stream than the current one, all those streams meet before and after:

    current    ─── node ──┬──────────────┬── node ───►
    side       ───────────┴── replay ────┴───────────►

The device waits at those points, and the host does not. With one stream, none of this runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Stream, UntypedStorage

from memfit import _torch
from memfit.device.backends import is_accelerator

Result = TypeVar("Result")


def stream_of(device: torch.device) -> Stream | None:
    """The one on which a kernel for this device would run now."""
    return torch.accelerator.current_stream(device) if is_accelerator(device) else None


def is_current(stream: Stream) -> bool:
    return _torch.current_stream(stream.device_index) == stream


def others_among(streams: Iterable[Stream]) -> list[Stream]:
    return [stream for stream in streams if not is_current(stream)]


def fenced(others: list[Stream], work: Callable[..., Result], *args: Any) -> Result:
    """Run after all that these streams have been given, and before all that they will be."""
    _meet(others)
    try:
        return work(*args)
    finally:
        _meet(others)


def run_on(stream: Stream, work: Callable[..., Result], *args: Any) -> Result:
    # A stream object keeps what it has to restore, so two threads can't enter the same one.
    ids = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    with Stream(**ids):
        return work(*args)


def lend_to_current(storage: UntypedStorage) -> None:
    """Keep its own stream from reusing the memory while the current one may still read it."""
    if stream := stream_of(storage.device):
        with contextlib.suppress(NotImplementedError):
            _torch.empty_tensor_on(storage).record_stream(stream)


def _meet(others: list[Stream]) -> None:
    pairs = [(_torch.current_stream(other.device_index), other) for other in others]
    for current, other in pairs:
        current.wait_stream(other)
    for current, other in pairs:
        other.wait_stream(current)
