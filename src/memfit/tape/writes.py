"""Telling whether a tensor that a replay will read again is still what the forward pass read.

Autograd's version counter misses `.data`, NumPy, DLPack and raw kernels. A `WriteGuard` has two
means in its place: the mark of `marks.py`, and a fingerprint of the bytes.

    the mark is there    nobody has asked for a pointer since, but may have kept one from before
    the mark is gone     somebody has, perhaps only to read, so the fingerprint decides

On the host a fingerprint is cheap beside the op that reads the tensor, so it has the last word. On
an accelerator it takes kernel launches, and comparing it makes the host wait. There the mark is
trusted, apart from the checks that `ActivationCache.start_pass` asks for.

So these differ on an accelerator:

- A weight gets a fingerprint only when something is about to take a pointer to it. On torch 2.11
  and without the follower, each weight that the plan replays from gets one in each call. There a
  pointer that was newly taken to another counts as a write, if backward comes to need that weight.
- A kernel from outside torch is checked in the first call of each kind, for writes that it does not
  declare and for those through an address that it has kept. Later calls go by that finding.
- A fingerprint is a checksum that depends on each word's place.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.device import backend_of
from memfit.device.fingerprint import (
    Fingerprint,
    checksum_bytes,
    fingerprint_of,
)
from memfit.device.host_weights import is_fetched
from memfit.layout import Layout
from memfit.tape import marks

UNSEEN = "NumPy, a custom Function or another kernel has taken a pointer to it"
CHANGED_IN_BACKWARD = (
    "memfit: a weight or an input that a replay needs was modified in place during the backward "
    "pass, or through a pointer from before the call. Change it afterwards, or pass "
    "recompute=False."
)
MOST_REMEMBERED = 8
"""Fingerprints for one storage. A flat buffer of many weights would otherwise collect them all."""


def is_parameter_or_view(tensor: Tensor) -> bool:
    owner = _torch.owner_of(tensor)
    # `Parameter` has a slow `isinstance`, so settle the two usual types first.
    return type(owner) is nn.Parameter or (
        type(owner) is not Tensor and isinstance(owner, nn.Parameter)
    )


class WriteGuard:
    """Tells whether the bytes that a tensor shows have changed. It holds none of its memory."""

    _is_in_doubt = False

    def __init__(
        self,
        tensor: Tensor,
        trusts_mark: bool | None = None,
        layout: Layout | None = None,
        is_weight: bool = False,
        is_stand_in: bool = False,
    ) -> None:
        """By default the mark is trusted on accelerators only.

        `is_weight` is for a plain tensor that is to count as a parameter. A stand-in is not the
        tensor that the op has read, but shows the same bytes.
        """
        storage = tensor.untyped_storage()
        self._storage = weakref.ref(storage)
        self._layout = layout or Layout.of(tensor)
        self._offset = int(tensor.storage_offset())
        self.is_weight = is_weight or is_parameter_or_view(tensor)
        is_queued = backend_of(self._layout.device).is_asynchronous
        if trusts_mark is None:
            trusts_mark = is_queued
        self._renews_mark = trusts_mark and is_queued
        if is_queued:
            # A stand-in dies at once, and only its counter of writes is of any use.
            self._counter = _torch.version_counter_of(tensor) if is_stand_in else None
            self._owner = weakref.ref(_torch.owner_of(tensor))
            self._version = _torch.version_of(tensor)
        if trusts_mark and not (self.is_weight or is_fetched(storage)):
            self._on_death = weakref.ref(self, _unmarker(self._storage))
        self._notes = notes = marks.watch(tensor, storage) if trusts_mark else None

        place = self._layout, self._offset
        fingerprint = None if notes is None else notes.get(place)
        if fingerprint is None:
            fingerprint = fingerprint_of(tensor, *place)
            if notes is not None and not marks.is_marked(tensor):  # the checksum's kernel did that
                marks.restore_mark(tensor)
        self._fingerprint: Fingerprint | None = fingerprint
        # A frozen weight keeps its mark from step to step, so it needs only one checksum.
        is_frozen = self.is_weight and not (is_stand_in or tensor.requires_grad)
        if notes is not None and is_queued and is_frozen and len(notes) < MOST_REMEMBERED:
            notes[place] = fingerprint

    @classmethod
    def with_hash(cls, tensor: Tensor, fingerprint: int | None, is_weight: bool) -> WriteGuard:
        """One that the native follower has begun. Without a fingerprint it is broken."""
        guard = object.__new__(cls)
        guard._storage = weakref.ref(tensor.untyped_storage())
        guard._layout, guard._offset = Layout.of(tensor), int(tensor.storage_offset())
        guard._fingerprint, guard._notes = fingerprint, None
        guard.is_weight, guard._renews_mark = is_weight, False
        return guard

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def nbytes(self) -> int:
        """Of the device's memory."""
        return checksum_bytes(self._fingerprint)

    def is_certain(self, tensor: Tensor) -> bool:
        """Whether the mark alone shows that nothing has changed. `tensor` is on the storage."""
        return (
            self._notes is not None
            and not self._is_in_doubt
            and marks.is_marked(tensor)
            and marks.notes_on(tensor.untyped_storage()) is self._notes
        )

    def distrust_mark(self) -> None:
        """Have the next check compare the bytes."""
        self._is_in_doubt = True

    def is_broken(self, tensor: Tensor | None = None, may_wait: bool = True) -> bool:
        """Pass the tensor if it is at hand. That is faster, and shows a `tensor.data = other`.

        Without `may_wait`, a write that has counted no version fails an assertion on the device.
        """
        storage = self._storage()
        if storage is None or (tensor is not None and tensor.untyped_storage() is not storage):
            return True
        tensor = _torch.empty_tensor_on(storage) if tensor is None else tensor
        if self.is_certain(tensor):
            return False
        if self._fingerprint is None or (self._notes and marks.OVERWRITTEN in self._notes):
            return True
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            layout, offset, before = self._layout, self._offset, self._fingerprint
            if layout.span and storage.nbytes() < offset * layout.dtype.itemsize + layout.span:
                return True
            now: Any = fingerprint_of(tensor, layout, offset)
            if not isinstance(before, Tensor):
                is_same = now == before
            elif may_wait or self._has_counted_a_write():
                is_same = torch.equal(now, before)
            else:
                is_same = True
                _torch.assert_on_device((now == before).all(), CHANGED_IN_BACKWARD)
            if not is_same:
                return True
            if self._renews_mark:
                self._notes, self._is_in_doubt = marks.watch(tensor, storage), False
        return False

    def _has_counted_a_write(self) -> bool:
        owner = self._owner() if self._counter is None else self._counter
        return owner is not None and _torch.version_of(owner) != self._version


def _unmarker(storage: weakref.ref[UntypedStorage]) -> Callable[[Any], object]:
    """A callback that clears the mark, since on torch 2.14 `resize_` breaks a marked tensor.

    It is put together from built-ins: Python would swallow an interrupt in a callback of its own.
    """
    if_alive: Any = filter(None, map(operator.call, [storage]))
    return functools.partial(next, map(UntypedStorage.data_ptr, if_alive))
