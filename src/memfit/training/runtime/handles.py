"""What autograd gets in place of each tensor that it saves.

made in the call         a `Handle`, which asks the call's recomputer when backward unpacks it
a weight or an input     a `Passthrough`, which holds the tensor as autograd would
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.layout import Layout
from memfit.rules import Need
from memfit.tape.records import Buffer


class VersionGuard:
    """Autograd's check of a saved tensor's version, which it leaves out under hooks."""

    __slots__ = ("expected", "final", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        """One that shares the version counter. None once nothing is left that could write."""
        self.expected = self.final = _torch.version_of(tensor)

    def check(self, layout: Layout | Tensor) -> None:
        version = self.final if self.tensor is None else _torch.version_of(self.tensor)
        if version != self.expected:
            size = layout.size if isinstance(layout, Layout) else layout.shape
            raise OverwrittenError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{layout.dtype} {list(size)}] is at version {version}; "
                f"expected version {self.expected} instead. "
                "Write to a copy, or write after the backward pass."
            )


@dataclass(slots=True, eq=False)
class SavedTensor:
    """A tensor that was made in the call and saved for backward.

    It stands for whatever its buffer holds last, as it would in plain PyTorch.
    """

    index: int
    buffer: Buffer
    layout: Layout
    offset: int
    version_guard: VersionGuard
    sequence: int
    """The number that autograd's next node was to get."""
    module: str
    tensor: weakref.ref[Tensor]
    storage: weakref.ref[UntypedStorage]
    need: Need = "whole"
    instead_of: Buffer | None = None
    """What plain PyTorch would hold, if `buffer` is a substitute."""
    handle: weakref.ref[Handle] = field(init=False)

    def is_rebound(self, tensor: Tensor) -> bool:
        """`tensor.data = other` moves a tensor, and counts no version."""
        return (
            tensor.untyped_storage() is not self.storage()
            or int(tensor.storage_offset()) != self.offset
            or (tensor.shape, tensor.stride(), tensor.dtype) != self.layout[:3]
        )

    def follow_rebinding(self) -> None:
        tensor, handle = self.tensor(), self.handle()
        if tensor is not None and handle and self.is_rebound(tensor):
            handle.take_over(tensor)


class Server(Protocol):
    def serve(self, handle: Handle) -> Tensor: ...


class Handle:
    """Handles own their call's frame, so that it goes when autograd drops the last of them."""

    __slots__ = ("__weakref__", "if_rebound", "ready", "saved", "server", "tensor")

    def __init__(self, saved: SavedTensor, server: Server) -> None:
        self.saved, self.server = saved, server
        self.ready: UntypedStorage | None = None
        self.tensor: Tensor | None = None
        """What backward gets, whatever the plan says."""
        self.if_rebound = False
        """Whether that is so only if the tensor has been rebound by then."""
        saved.handle = weakref.ref(self)

    def override(self) -> Tensor | None:
        if self.tensor is None or (self.if_rebound and not self.saved.is_rebound(self.tensor)):
            return None
        return self.tensor

    def take_over(self, tensor: Tensor) -> None:
        """Hold the very tensor that was saved, where plain autograd would."""
        saved, node = self.saved, tensor.grad_fn
        # Of a node's own result autograd holds an alias, or else neither would ever be freed.
        if node is not None and (
            _torch.sequence_number(node) >= saved.sequence - 1 or self in handles_in(node)
        ):
            return
        if saved.is_rebound(tensor):
            saved.version_guard.tensor = tensor
            self.tensor, saved.need = tensor, "shape"  # the plan has nothing to provide
        elif saved.need != "shape":
            self.tensor, self.if_rebound = tensor, True


def handles_in(node: Any) -> list[Handle]:
    return [packed for packed in _torch.all_packed(node) if isinstance(packed, Handle)]


class Passthrough(VersionGuard):
    """A saved tensor that memfit leaves alone: a weight, an input, or a special kind of tensor."""

    __slots__ = ("stand_in",)
    tensor: Tensor

    def __init__(self, tensor: Tensor, is_input: bool = False) -> None:
        """`is_input` says that no op of the call has made it or written to it."""
        self.expected = _torch.version_of(tensor)
        # Like autograd, hold an input itself, and of a node's own result an alias.
        if (node := tensor.grad_fn) is not None and not (is_input and _is_older(node)):
            tensor = _torch.detached(tensor) if _torch.is_ordinary(tensor) else tensor.detach()
        self.tensor = tensor
        self.stand_in: Tensor | None = None
        """What its node gets while it is being measured, if not the tensor."""


def _is_older(node: Any) -> bool:
    """Than the one that is being made. A custom `Function` may have made others meanwhile."""
    is_last = _torch.sequence_number(node) >= _torch.next_sequence_number() - 1
    return not is_last and _torch.is_generated(node)


@_torch.never_compiled
def unpack(packed: Handle | Passthrough) -> Tensor:
    if isinstance(packed, Handle):
        packed.saved.version_guard.check(packed.saved.layout)
        return packed.server.serve(packed)
    packed.check(packed.tensor)
    return packed.tensor if packed.stand_in is None else packed.stand_in
