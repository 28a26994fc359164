"""Seeing every write to a storage, also those that no op shows and no version counter counts.

A replay reads its inputs again, so it must know that they are unchanged. But `.data`, NumPy,
DLPack, `apply_`, raw kernels and fused optimizers all write behind autograd's back. What they share
is that they first ask torch for a writable pointer, which clears a storage's copy-on-write *mark*:

    mark(x)
    x + 1                # still marked
    x.numpy()            # the mark is gone, though nothing was copied and the address is the same

A missing mark means "may have changed", since a pointer may be taken only to read. Where keeping
the tensor settles the doubt, the recorder does that. Where only an error is left, as for a weight,
a `WriteGuard` compares fingerprints of the bytes, so that a program which only reads still works.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.device import backend_of
from memfit.device.fingerprint import Fingerprint, dense_fingerprint_of, fingerprint_of
from memfit.layout import Layout

Fingerprints = dict[tuple[Layout, int], Fingerprint]
"""By layout and offset. A storage gets a new table whenever it is marked after a doubt."""

UNSEEN = "NumPy, a custom Function or another kernel has taken a pointer to it"
CHANGED_IN_BACKWARD = (
    "memfit: a weight or an input that a replay needs was modified in place during the backward "
    "pass. Change it afterwards, or pass recompute=False."
)
_TABLE = "_memfit_fingerprints"
_lock = threading.RLock()  # two threads that mark one storage at once would both take it over

is_marked = _torch.is_copy_on_write


def storage_is_marked(storage: UntypedStorage) -> bool:
    return is_marked(_torch.empty_tensor_on(storage))


def is_parameter_or_view(tensor: Tensor) -> bool:
    owner = _torch.owner_of(tensor)
    # `Parameter` has a slow `isinstance`, so settle the two usual types first.
    return type(owner) is nn.Parameter or (
        type(owner) is not Tensor and isinstance(owner, nn.Parameter)
    )


def mark(tensor: Tensor) -> bool:
    """Start watching a tensor's storage. False for memory that torch's allocator does not own."""
    with _lock:
        if is_marked(tensor):
            return True
        vars(tensor.untyped_storage()).pop(_TABLE, None)
        return _torch.make_copy_on_write(tensor)


def watch(tensor: Tensor, storage: UntypedStorage) -> Fingerprints | None:
    """Mark it. It is unchanged for as long as it has both the mark and this very table."""
    # A storage that NumPy has an array on is one that can't be resized.
    if not (storage.resizable() and (is_marked(tensor) or mark(tensor))):
        return None
    table: Fingerprints = vars(storage).setdefault(_TABLE, {})
    return table


def restore_mark(tensor: Tensor) -> None:
    """After a kernel that has taken a writable pointer, and is known only to read."""
    with _lock:
        _torch.make_copy_on_write(tensor)


def restore_marks(were_marked: Iterable[tuple[Tensor, bool]]) -> None:
    for tensor, was_marked in were_marked:
        if was_marked and not is_marked(tensor):
            restore_mark(tensor)


def unmark(storage: UntypedStorage) -> None:
    """Stop watching. A marked storage can't be written first in a parallel loop, for one."""
    vars(storage).pop(_TABLE, None)
    storage.data_ptr()


class WriteGuard:
    """Tells whether the bytes that a tensor shows have changed. It holds none of its memory."""

    def __init__(
        self, tensor: Tensor, trusts_mark: bool | None = None, layout: Layout | None = None
    ) -> None:
        """A pointer that was taken earlier writes without clearing the mark.

        So by default the mark is trusted only where comparing would be dear: for weights, which
        many replays read, and on accelerators, where the host would have to wait.
        """
        is_weight = is_parameter_or_view(tensor)
        if trusts_mark is None:
            trusts_mark = is_weight or backend_of(tensor.device).is_asynchronous
        storage = tensor.untyped_storage()
        self._layout, self._offset = place = (
            layout or Layout.of(tensor),
            int(tensor.storage_offset()),
        )
        self._storage, self._trusts_mark = weakref.ref(storage), trusts_mark
        if backend_of(self._layout.device).is_asynchronous:
            self._owner, self._version = (
                weakref.ref(_torch.owner_of(tensor)),
                _torch.version_of(tensor),
            )
        if trusts_mark and not is_weight:
            self._on_death = weakref.ref(self, _unmarker(self._storage))
        self._table = table = self._watch(tensor, storage)
        fingerprint = None if table is None else table.get(place)
        if fingerprint is None:
            fingerprint = fingerprint_of(tensor, *place)
            if table is not None and not is_marked(tensor):  # the checksum's own kernel did that
                restore_mark(tensor)
        self._fingerprint: Fingerprint | None = fingerprint
        # A frozen weight keeps its mark from step to step, and is read only once.
        if table is not None and not tensor.requires_grad and len(table) < 8:
            table[place] = fingerprint

    @classmethod
    def of_weight(
        cls, tensor: Tensor, place: tuple[Layout, int], table: Fingerprints
    ) -> WriteGuard:
        """For a dense one that `watch` gave this table for. If that has lapsed, it is broken."""
        guard, storage = object.__new__(cls), tensor.untyped_storage()
        guard._layout, guard._offset = place
        guard._storage, guard._trusts_mark, guard._table = weakref.ref(storage), True, table
        if not is_marked(tensor) or vars(storage).get(_TABLE) is not table:
            guard._fingerprint = None
        elif tensor.requires_grad and backend_of(place[0].device).is_host:
            guard._fingerprint = dense_fingerprint_of(tensor, place[1])
        else:
            return cls(tensor, True, place[0])
        return guard

    def is_certain(self, tensor: Tensor) -> bool:
        """Whether the mark alone shows that nothing has changed. `tensor` is on the storage."""
        table = self._table
        return (
            table is not None
            and is_marked(tensor)
            and getattr(tensor.untyped_storage(), _TABLE, None) is table
        )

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
        if self._fingerprint is None:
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
            self._table = self._watch(tensor, storage)
        return False

    def _has_counted_a_write(self) -> bool:
        owner = self._owner()
        return owner is not None and _torch.version_of(owner) != self._version

    def _watch(self, tensor: Tensor, storage: UntypedStorage) -> Fingerprints | None:
        return watch(tensor, storage) if self._trusts_mark else None


def _unmarker(storage: weakref.ref[UntypedStorage]) -> Callable[[Any], object]:
    """A callback that clears the mark, since on torch 2.14 `resize_` breaks a marked tensor.

    It is put together from built-ins: Python would swallow an interrupt in a callback of its own.
    """
    if_alive: Any = filter(None, map(operator.call, [storage]))
    return functools.partial(next, map(UntypedStorage.data_ptr, if_alive))
