"""Copying the host's tensors to an accelerator ahead of their use, and back."""

from __future__ import annotations

import torch
from torch import Stream, Tensor

from memfit.device import streams
from memfit.device.backends import backend_of


class Fetcher:
    """Copies run on a side stream, into memory of the current one.

    The side stream first waits for the current one. So the memory's last user has finished, and so
    has an earlier write to the host's tensor.
    """

    def __init__(self) -> None:
        self._sides: dict[torch.device, Stream] = {}
        self._started: dict[int, tuple[Tensor, Tensor]] = {}
        self._writing: set[torch.device] = set()

    def start(self, tensor: Tensor, device: torch.device) -> None:
        if id(tensor) in self._started or (current := streams.stream_of(device)) is None:
            return
        if device not in self._sides:
            self._sides[device] = Stream(device)
        copy = torch.empty_like(tensor, device=device)
        self._started[id(tensor)] = tensor, copy
        self._sides[device].wait_stream(current)
        streams.run_on(self._sides[device], lambda: copy.copy_(tensor, non_blocking=True))

    def take(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy, for use on the current stream."""
        if id(tensor) not in self._started:
            return tensor.to(device, non_blocking=True)
        self._join()
        return self._started.pop(id(tensor))[1]

    def discard(self) -> None:
        """Free the copies that were started in vain."""
        if self._started:
            self._join()
            self._started.clear()

    def write_back(self, tensor: Tensor, home: Tensor) -> None:
        """`home` has the values only after `finish`."""
        is_queued = backend_of(tensor.device).is_asynchronous and home.is_pinned()
        if is_queued:
            self._writing.add(tensor.device)
        home.copy_(tensor, non_blocking=is_queued)

    def finish(self) -> None:
        self.discard()
        while self._writing:
            device = self._writing.pop()
            backend_of(device).synchronize(device)

    def _join(self) -> None:
        for device, side in self._sides.items():
            torch.accelerator.current_stream(device).wait_stream(side)
