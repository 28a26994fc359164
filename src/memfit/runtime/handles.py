"""What autograd gets in place of each tensor that it saves.

made in the call         a `Handle`, which asks the call's recomputer when backward unpacks it
a weight or an input     a `Passthrough`, which holds the tensor as autograd would
a deferred value         a `Composite` of those two for its operands: see `tiling/saves.py`

Under saved-tensor hooks autograd no longer checks versions, so these do. A handle sees its tensor's
version through an alias that shares the counter.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.layout import Layout
from memfit.rules import Need
from memfit.tape.records import Buffer

GONE: Any = weakref.ref(set[None]())
"""A dead weak reference."""


def _check_version(version: int, expected: int, dtype: torch.dtype, size: Sequence[int]) -> None:
    """Autograd leaves out this check under hooks."""
    if version != expected:
        raise OverwrittenError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: [{dtype} {list(size)}] is at version {version}; "
            f"expected version {expected} instead. "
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
    own_offset: int
    """That in its own storage. `offset` may be that in a substitute's."""
    sequence: int
    """The number that autograd's next node was to get."""
    module: str
    tensor: weakref.ref[Tensor]
    storage: weakref.ref[UntypedStorage]
    alias: Tensor | None
    """A tensor that shares its version counter. None once nothing is left that could write."""
    version: int
    final_version: int
    need: Need = "whole"
    instead_of: Buffer | None = None
    """What plain PyTorch would hold, if `buffer` is a substitute."""
    released_at: int | None = None
    """The first op that ran after the model let go of its storage. Set on the first save there."""
    owner: int | None = None
    """The op whose node has saved it, if a rule has found that to need less."""
    handle: weakref.ref[Handle] = GONE

    def check_version(self) -> None:
        version = self.final_version if self.alias is None else _torch.version_of(self.alias)
        _check_version(version, self.version, self.layout.dtype, self.layout.size)

    def is_rebound(self, tensor: Tensor) -> bool:
        """`tensor.data = other` moves a tensor, and counts no version."""
        layout = self.layout
        return bool(
            tensor.untyped_storage() is not self.storage()
            or tensor.storage_offset() != self.own_offset
            or tensor.stride() != layout.stride
            or tensor.shape != layout.size
            or tensor.dtype is not layout.dtype
        )

    def follow_rebinding(self) -> None:
        tensor, handle = self.tensor(), self.handle()
        if tensor is not None and handle and self.is_rebound(tensor):
            handle.take_over(tensor)


class Server(Protocol):
    def serve(self, handle: Handle) -> Tensor: ...


class Handle:
    """Handles own their call's state, so that it goes when autograd drops the last of them."""

    __slots__ = (
        "__weakref__",
        "by_value",
        "if_rebound",
        "ready",
        "saved",
        "server",
        "settled",
        "tensor",
    )

    def __init__(self, saved: SavedTensor, server: Server) -> None:
        self.saved, self.server = saved, server
        self.ready: UntypedStorage | None = None
        self.settled: Tensor | None = None
        """`ready` as the very tensor to unpack, if nothing is left to check."""
        self.tensor: Tensor | None = None
        """What backward gets, whatever the plan says."""
        self.if_rebound = False
        """Whether that is so only if the tensor has been rebound by then."""
        self.by_value = False
        """Whether it stands for what the tensor held when it was saved, whatever comes later."""

    def override(self) -> Tensor | None:
        if self.tensor is None or (self.if_rebound and not self.saved.is_rebound(self.tensor)):
            return None
        return self.tensor

    def take_over(self, tensor: Tensor) -> None:
        """Hold the very tensor that was saved, where plain autograd would."""
        if self.by_value:
            return
        saved, node = self.saved, tensor.grad_fn
        # Of a node's own result autograd holds an alias, or else neither would ever be freed.
        if node is not None and (
            _torch.sequence_number(node) >= saved.sequence - 1 or self in handles_in(node)
        ):
            return
        if saved.is_rebound(tensor):
            saved.alias = tensor
            self.tensor, saved.need = tensor, "shape"  # the plan has nothing to provide
        elif saved.need != "shape":
            self.tensor, self.if_rebound = tensor, True


class RegionServer(NamedTuple):
    """Serves one handle of a `checkpoint` region that was handed back to torch."""

    unpack: Callable[[Any], Tensor]
    token: Any
    """What torch's pack hook has returned for it."""

    def serve(self, handle: Handle) -> Tensor:
        if handle.ready is not None:  # its node is being measured
            return handle.saved.layout.view(handle.ready, handle.saved.offset)
        return self.unpack(self.token)


class Composite:
    """A saved tensor that is made from others when it is unpacked."""

    parts: list[Handle | Passthrough]

    def unpack(self) -> Tensor:
        raise NotImplementedError


def parts_in(node: Any) -> list[Any]:
    """All that a node has saved, with its parts in place of each `Composite`."""
    packed = _torch.all_packed(node)
    return [p for each in packed for p in (each.parts if isinstance(each, Composite) else [each])]


def handles_in(node: Any) -> list[Handle]:
    return [packed for packed in parts_in(node) if isinstance(packed, Handle)]


def can_unpack_twice(node: Any) -> bool:
    """A real `checkpoint` region hands each tensor out once, and another's hook may do anything."""
    return all(
        not isinstance(part.server, RegionServer)
        if isinstance(part, Handle)
        else isinstance(part, Passthrough | Tensor)
        for part in parts_in(node)
    )


class Passthrough:
    """A saved tensor that memfit leaves alone: a weight, an input, or a special kind of tensor."""

    __slots__ = ("stand_in", "tensor", "version")

    def __init__(self, tensor: Tensor, is_input: bool = False) -> None:
        """`is_input` says that no op of the call has made it or written to it."""
        self.version = _torch.version_of(tensor)
        # Like autograd, hold an input itself, and of a node's own result an alias.
        node = tensor.grad_fn
        # A transposed weight is by far the most common, and is no result of an op that saves it.
        if node is not None and not (
            is_input and (type(node) is _torch.TransposeNode or _is_older(node))
        ):
            tensor = _torch.detached(tensor) if _torch.is_ordinary(tensor) else tensor.detach()
        self.tensor = tensor
        self.stand_in: Tensor | None = None
        """What its node gets while it is being measured, if not the tensor."""


def is_result(tensor: Tensor) -> bool:
    """In a pack hook: whether a built-in op is saving what it has just made."""
    node = tensor.grad_fn
    is_last = node is not None and _torch.sequence_number(node) == _torch.next_sequence_number() - 1
    return is_last and _torch.is_generated(node)


def _is_older(node: Any) -> bool:
    """Than the one that is being made. A custom `Function` may have made others meanwhile."""
    is_last = _torch.sequence_number(node) >= _torch.next_sequence_number() - 1
    return not is_last and _torch.is_generated(node)


@_torch.never_compiled
def unpack(packed: Handle | Passthrough | Composite) -> Tensor:
    if type(packed) is Handle:
        return packed.server.serve(packed) if packed.settled is None else packed.settled
    if type(packed) is not Passthrough:
        assert isinstance(packed, Composite)
        return packed.unpack()
    if (version := _torch.version_of(tensor := packed.tensor)) != packed.version:
        _check_version(version, packed.version, tensor.dtype, tensor.shape)
    return tensor if packed.stand_in is None else packed.stand_in
