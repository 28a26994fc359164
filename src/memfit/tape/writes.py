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

import ctypes
import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.tape.layout import Layout, allocated_bytes, flat

Fingerprint = int | Tensor
Fingerprints = dict[tuple[Layout, int], Fingerprint]
"""By layout and offset. A storage gets a new table whenever it is marked after a doubt."""

UNSEEN = "NumPy, a custom Function or another kernel has taken a pointer to it"
_TABLE = "_memfit_fingerprints"
_COLUMNS = 61
"""A prime, so that rows of a matrix which trade places land in other columns."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_lock = threading.RLock()  # two threads that mark one storage at once would both take it over

is_marked = _torch.is_copy_on_write


def storage_is_marked(storage: UntypedStorage) -> bool:
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        return is_marked(flat(storage, torch.uint8))


def mark(tensor: Tensor) -> bool:
    """Start watching a tensor's storage. False for memory that torch's allocator does not own."""
    with _lock:
        if is_marked(tensor):
            return True
        vars(tensor.untyped_storage()).pop(_TABLE, None)
        return _torch.make_copy_on_write(tensor)


def restore_mark(tensor: Tensor) -> None:
    """After a kernel that has taken a writable pointer, and is known only to read."""
    with _lock:
        _torch.make_copy_on_write(tensor)


def unmark(storage: UntypedStorage) -> None:
    """Stop watching. A marked storage can't be written first in a parallel loop, for one."""
    vars(storage).pop(_TABLE, None)
    storage.data_ptr()


class WriteGuard:
    """Tells whether the bytes that a tensor shows have changed. It holds none of its memory."""

    __slots__ = (
        "__weakref__",
        "_fingerprint",
        "_layout",
        "_offset",
        "_on_death",
        "_storage",
        "_table",
        "_trusts_mark",
    )

    def __init__(self, tensor: Tensor, trusts_mark: bool | None = None) -> None:
        """A pointer that was taken earlier writes without clearing the mark.

        So by default the mark is trusted only where comparing would be dear: for weights, which
        many replays read, and on accelerators, where the host would have to wait.
        """
        base = _torch.base_of(tensor)
        is_weight = isinstance(tensor if base is None else base, nn.Parameter)
        if trusts_mark is None:
            trusts_mark = is_weight or not tensor.is_cpu
        storage = tensor.untyped_storage()
        self._layout, self._offset = place = Layout.of(tensor), int(tensor.storage_offset())
        self._storage, self._trusts_mark = weakref.ref(storage), trusts_mark
        if trusts_mark and not is_weight:
            self._on_death = weakref.ref(self, _unmarker(self._storage))
        self._table = table = self._watch(tensor, storage)
        fingerprint = None if table is None else table.get(place)
        if fingerprint is None:
            fingerprint = _fingerprint(storage, *place)
        self._fingerprint = fingerprint
        # A frozen weight keeps its mark from step to step, and is read only once.
        if table is not None and not tensor.requires_grad and len(table) < 8:
            table[place] = fingerprint

    @property
    def nbytes(self) -> int:
        """What the guard takes of the device's memory."""
        own = self._fingerprint
        return allocated_bytes(own.nbytes, own.device) if isinstance(own, Tensor) else 0

    def is_certain(self, tensor: Tensor) -> bool:
        """Whether the mark alone shows that nothing has changed. `tensor` is on the storage."""
        table = self._table
        return (
            table is not None
            and is_marked(tensor)
            and getattr(tensor.untyped_storage(), _TABLE, None) is table
        )

    def is_broken(self, tensor: Tensor | None = None) -> bool:
        """Pass the tensor if it is at hand. That is faster, and shows a `tensor.data = other`."""
        storage = self._storage()
        if storage is None or (tensor is not None and tensor.untyped_storage() is not storage):
            return True
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            tensor = flat(storage, torch.uint8) if tensor is None else tensor
            if self.is_certain(tensor):
                return False
            layout, offset, before = self._layout, self._offset, self._fingerprint
            if layout.span and storage.nbytes() < offset * layout.dtype.itemsize + layout.span:
                return True
            now: Any = _fingerprint(storage, layout, offset)
            if not (torch.equal(now, before) if isinstance(before, Tensor) else now == before):
                return True
            self._table = self._watch(tensor, storage)
        return False

    def _watch(self, tensor: Tensor, storage: UntypedStorage) -> Fingerprints | None:
        # A storage that NumPy has an array on is one that can't be resized.
        if not (self._trusts_mark and storage.resizable() and mark(tensor)):
            return None
        table: Fingerprints = vars(storage).setdefault(_TABLE, {})
        return table


def _unmarker(storage: weakref.ref[UntypedStorage]) -> Callable[[Any], object]:
    """A callback that clears the mark, since on torch 2.14 `resize_` breaks a marked tensor.

    It is put together from built-ins: Python would swallow an interrupt in a callback of its own.
    """
    if_alive: Any = filter(None, map(operator.call, [storage]))
    return functools.partial(next, map(UntypedStorage.data_ptr, if_alive))


def _fingerprint(storage: UntypedStorage, layout: Layout, offset: int) -> Fingerprint:
    if not layout.nbytes:
        return 0
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        start, length = offset * layout.dtype.itemsize, layout.span
        if storage.device.type == "cpu":
            return _hash(_torch.address_to_read(flat(storage, torch.uint8)) + start, layout)
        if length > 8 * layout.nbytes:  # what lies in the gaps is far more, and is free to change
            storage = layout.view(storage, offset).contiguous().untyped_storage()
            start, length = 0, layout.nbytes
        return _column_sums(storage, start, length)


def _hash(address: int, layout: Layout) -> int:
    memory, itemsize = (ctypes.c_char * layout.span).from_address(address), layout.dtype.itemsize
    if layout.span <= layout.nbytes:
        return xxhash.xxh3_64_intdigest(memory)
    # Skip the gaps, which are free to change, a piece at a time: a whole copy is not budgeted.
    strides = [itemsize * step for step in layout.stride]
    elements = np.ndarray(layout.size, f"V{itemsize}", memoryview(memory), strides=strides)
    digest = xxhash.xxh3_64()
    for piece in np.nditer(elements, ["external_loop", "buffered"], buffersize=2**14):
        digest.update(np.asarray(piece).tobytes())
    return digest.intdigest()


def _column_sums(storage: UntypedStorage, start: int, length: int) -> Tensor:
    """A checksum in one kernel. The rows overlap by the remainder, so that they cover it."""
    size = math.gcd(start, length, 8)
    count, dtype = length // size, _WORDS[size]
    shape = (count // _COLUMNS, _COLUMNS + count % _COLUMNS) if count >= _COLUMNS else (1, count)
    words = Layout(shape, (_COLUMNS, 1), dtype, storage.device).view(storage, start // size)
    return words.sum(0, dtype=dtype)
