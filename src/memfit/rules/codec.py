"""What all codecs have in common."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor, UntypedStorage

from memfit.device import backend_of
from memfit.rules.storage import Storage


class Codec(Storage):
    """Turns a whole storage into fewer bytes, and back."""

    @abstractmethod
    def code_bytes(self, nbytes: int) -> int: ...

    @abstractmethod
    def encode(self, storage: UntypedStorage) -> Tensor | None:
        """The code, or None for data that it could not stand for."""

    @abstractmethod
    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage: ...

    def stored_bytes(self, nbytes: int) -> int:
        return self.code_bytes(nbytes)

    def put(self, data: UntypedStorage) -> Tensor | None:
        return self.encode(data)

    def get(self, payload: Tensor, nbytes: int) -> UntypedStorage:
        return self.decode(payload, nbytes)

    def sample(self, nbytes: int, device: torch.device) -> Tensor:
        """Every codec decodes zeros."""
        return torch.zeros(self.code_bytes(nbytes), dtype=torch.uint8, device=device)


def chunk_length(count: int, device: torch.device) -> int:
    """How many elements to work on at once, so that temporaries stay small beside the tensor."""
    most = 2**17 if backend_of(device).is_cache_bound else 2**23
    return max(min(count // 16, most), 512) // 8 * 8
