"""What autograd gets in place of each tensor that it saves."""

from __future__ import annotations

import functools
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.rules import Need
from memfit.tape.layout import Layout, flat
from memfit.tape.values import Buffer


class Witness:
    """Tells whether a tensor has been written to. Under hooks, autograd no longer checks."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, _torch.version_of(tensor)

    @staticmethod
    def of(tensor: Tensor) -> Witness:
        """One that holds no memory of its own."""
        return Witness(tensor if type(tensor) is nn.Parameter else _torch.version_witness(tensor))

    @property
    def moved(self) -> bool:
        return _torch.version_of(self.tensor) != self.version

    def check_saved(self, layout: Layout | Tensor) -> None:
        if _torch.version_of(self.tensor) != self.version:
            size = layout.size if isinstance(layout, Layout) else layout.shape
            raise OverwrittenError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{layout.dtype} {list(size)}] is at version "
                f"{_torch.version_of(self.tensor)}; expected version {self.version} instead. "
                "Write to a copy, or write after the backward pass."
            )


class Checksum:
    """A witness for memory that NumPy shares, since writes through NumPy count no version."""

    def __init__(self, storage: UntypedStorage, start: int, length: int) -> None:
        self._bytes = flat(storage, torch.uint8)[start : start + length].numpy()
        self._checksum = zlib.crc32(self._bytes.data)

    @functools.cached_property
    def moved(self) -> bool:
        return zlib.crc32(self._bytes.data) != self._checksum


@dataclass(slots=True, eq=False)
class Saved:
    """A tensor that was made in the call and saved for backward.

    It stands for whatever its buffer holds last, as it would in plain PyTorch.
    """

    index: int
    buffer: Buffer
    layout: Layout
    offset: int
    witness: Witness
    sequence: int
    """The number that autograd's next node was to get."""
    module: str
    need: Need = "whole"
    instead_of: Buffer | None = None
    """What plain PyTorch would hold, if `buffer` is a substitute."""
    handle: weakref.ref[Handle] = field(init=False)


class Server(Protocol):
    def serve(self, handle: Handle) -> Tensor: ...


class Handle:
    """Handles own their call's store, so that it goes when autograd drops the last of them."""

    __slots__ = ("__weakref__", "ready", "saved", "server")

    def __init__(self, saved: Saved, server: Server) -> None:
        self.saved, self.server = saved, server
        self.ready: UntypedStorage | None = None
        saved.handle = weakref.ref(self)


class Untouched(Witness):
    """A saved tensor that memfit leaves alone: a weight, an input, or a special kind of tensor."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        self.version = _torch.version_of(tensor)
        if not tensor.is_leaf:  # a tensor that held its own node would never be freed
            tensor = _torch.detached(tensor) if _torch.is_ordinary(tensor) else tensor.detach()
        self.tensor = tensor


@_torch.never_compiled
def unpack(packed: Handle | Untouched) -> Tensor:
    if isinstance(packed, Handle):
        packed.saved.witness.check_saved(packed.saved.layout)
        return packed.server.serve(packed)
    packed.check_saved(packed.tensor)
    return packed.tensor
