"""What all codecs have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

from memfit.device import backend_of


class Codec(ABC):
    """Turns a whole storage into fewer bytes, and back. Codecs that do the same compare equal."""

    exact: ClassVar[bool]
    """Whether decoding gives the same bits, and not just ones that backward treats the same."""

    @abstractmethod
    def code_bytes(self, nbytes: int) -> int: ...

    @abstractmethod
    def encode(self, storage: UntypedStorage) -> Tensor | None:
        """The code, or None for data that it could not stand for."""

    @abstractmethod
    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage: ...


def chunk_length(count: int, device: torch.device) -> int:
    """How many elements to work on at once, so that temporaries stay small beside the tensor."""
    most = 2**17 if backend_of(device).is_cache_bound else 2**23
    return max(min(count // 16, most), 512) // 8 * 8
