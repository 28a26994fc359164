"""Copying an optimizer's tensors from the host ahead of their use, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from memfit.device.backends import backend_of
from memfit.device.link import HostCopy, Transfer, has_link, link_of
from memfit.layout import Layout


class Fetcher:
    """A fetch waits for the current stream, and so for an earlier write to the host's tensor."""

    def __init__(self) -> None:
        self._started: dict[int, tuple[Tensor, HostCopy, Transfer]] = {}
        self._writing: set[torch.device] = set()

    def start(self, tensor: Tensor, device: torch.device) -> None:
        storage = tensor.untyped_storage()
        if id(tensor) not in self._started and has_link(device) and tensor.nbytes == len(storage):
            copy = HostCopy(link_of(device), storage, tensor.is_pinned())
            self._started[id(tensor)] = tensor, copy, copy.start_fetching()

    def take(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy, for use on the current stream."""
        if (started := self._started.pop(id(tensor), None)) is None:
            return tensor.to(device, non_blocking=True)
        return Layout.of(tensor)._replace(device=device).view(started[1].fetch())

    def discard(self) -> None:
        """Free the copies that were started in vain."""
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
