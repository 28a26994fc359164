"""A way to hold a value between forward and backward, other than keeping it as it is.

The planner, the runtime and the native follower know a way only through this class. They ask for
its bytes, time its `put` and `get` on a sample, and carry its payload without looking inside:

    the model lets go of a value    payload = way.put(data)
    backward comes to need it       data = way.get(payload, nbytes)

A `Codec` is one, whose payload is a smaller tensor on the same device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import UntypedStorage


class Storage(ABC):
    """Ways that do the same compare equal, so that each is measured once."""

    exact: ClassVar[bool]
    """Whether `get` gives the same bits, and not just ones that backward treats the same."""

    @abstractmethod
    def stored_bytes(self, nbytes: int) -> int:
        """What a value of this size then takes of its device's memory. At least 1."""

    @abstractmethod
    def put(self, data: UntypedStorage) -> Any:
        """The payload, or None for data that it could not stand for."""

    @abstractmethod
    def get(self, payload: Any, nbytes: int) -> UntypedStorage: ...

    @abstractmethod
    def sample(self, nbytes: int, device: torch.device) -> Any:
        """A payload to time `get` on."""


class Stored(NamedTuple):
    """One value that has been put away."""

    way: Storage
    payload: Any
    nbytes: int
    """Of the value itself."""

    @staticmethod
    def of(data: UntypedStorage, way: Storage | None) -> Stored | None:
        if way is None or (payload := way.put(data)) is None:
            return None
        return Stored(way, payload, data.nbytes())

    def get(self) -> UntypedStorage:
        return self.way.get(self.payload, self.nbytes)
