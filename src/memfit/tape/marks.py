"""The *mark*: torch's copy-on-write flag, used to see every write to a storage.

`.data`, NumPy, DLPack, `apply_` and raw kernels all write behind autograd's back. What they share
is that they first ask torch for a writable pointer, which clears the flag:

    mark(x)
    x + 1                # still marked
    x.numpy()            # the mark is gone, though nothing was copied and the address is the same

A missing mark means "may have changed", since a pointer may be taken only to read. A pointer from
before the mark shows nothing, which `writes.py` allows for.

Some of an accelerator's kernels get the mark wrong, so `prepare` puts a handler in front of them:

    foreach ops, fused optimizers    write through read-only pointers, and would leave the mark on
    record_stream                    does nothing, since the allocator does not know a marked block
    topk, scatter_add                may choose another kernel, and give other bits
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit._torch import dispatcher, probes
from memfit.device import backend_of
from memfit.device.host_weights import is_fetched
from memfit.ops import WRITES, OpInfo, kinds, op_info
from memfit.tape.replay import returned_tensors

Notes = dict[Any, Any]
"""What holds of a storage's bytes for as long as it stays marked. Each new mark gets a new one."""
OVERWRITTEN = "overwritten"
"""The last note of a mark that has ended by a known write to all of its storage."""

NOTES, _LAZY_COPY = "_memfit_notes", "_memfit_lazy_copy"
_lock = threading.RLock()  # two threads that mark one storage at once would both take it over
_watched: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

is_marked = _torch.is_copy_on_write


def storage_is_marked(storage: UntypedStorage) -> bool:
    return is_marked(_torch.empty_tensor_on(storage))


def mark(tensor: Tensor) -> bool:
    """False for memory that torch's allocator does not own."""
    with _lock:
        if is_marked(tensor):
            return True
        prepare(tensor.device)
        vars(tensor.untyped_storage()).pop(NOTES, None)
        return _torch.make_copy_on_write(tensor)


def watch(tensor: Tensor, storage: UntypedStorage) -> Notes | None:
    """Mark it. It is unchanged for as long as it has both the mark and these very notes."""
    # A storage that NumPy has an array on is one that can't be resized.
    if not (storage.resizable() and (is_marked(tensor) or mark(tensor))):
        return None
    if (notes := notes_on(storage)) is None:
        notes = vars(storage)[NOTES] = {}
        _watched.add(storage)
    return notes


def notes_on(storage: UntypedStorage) -> Notes | None:
    return vars(storage).get(NOTES)


def forget_notes(storage: UntypedStorage) -> None:
    """Guards that have the notes stay certain."""
    if notes := notes_on(storage):
        notes.clear()


def restore_mark(tensor: Tensor) -> None:
    """After a kernel that has taken a writable pointer, and is known only to read."""
    with _lock:
        _torch.make_copy_on_write(tensor)


def restore_marks(were_marked: Iterable[tuple[Tensor, bool]]) -> None:
    for tensor, was_marked in were_marked:
        if was_marked and not is_marked(tensor):
            restore_mark(tensor)


def copy_of_storage(tensor: Tensor) -> UntypedStorage:
    """Some backends' copies take a writable pointer to what they read, so the mark is put back."""
    was_marked = is_marked(tensor)
    copy: UntypedStorage = tensor.untyped_storage().clone()
    restore_marks([(tensor, was_marked)])
    return copy


def unmark(storage: UntypedStorage) -> None:
    """Before a write. A marked storage can't be written first in a parallel loop, for one."""
    vars(storage).pop(NOTES, None)
    if not is_fetched(storage):  # or else a resident weight would be copied
        storage.data_ptr()


def lazy_copy(tensor: Tensor) -> Tensor:
    """Of a marked tensor. It shares the memory until either of the two is written to."""
    copy: Tensor = _torch.lazy_clone(tensor)
    vars(tensor.untyped_storage())[_LAZY_COPY] = weakref.ref(copy.untyped_storage())
    return copy


def lazy_copies_of(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Those that are still alive. Each takes memory of its own once its original is written to."""
    ordinary = (tensor.untyped_storage() for tensor in tensors if _torch.is_ordinary(tensor))
    references = filter(None, (vars(storage).get(_LAZY_COPY) for storage in ordinary))
    return [copy for reference in references if (copy := reference()) is not None]


def stop_watching(storage: UntypedStorage) -> None:
    """torch 2.14 can't write to a tensor that has grown while marked, so marks must not linger."""
    vars(storage).pop(NOTES, None)
    copy = vars(storage).get(_LAZY_COPY)
    if copy is None or copy() is None:  # or else clearing the mark would copy the storage
        storage.data_ptr()


def stop_watching_all() -> None:
    """On an accelerator weights stay marked from step to step, which spares their checksums."""
    for storage in list(_watched):
        stop_watching(storage)


@functools.cache
def prepare(device: torch.device) -> None:
    """Before the first mark on a device: see to it that marks there mean what they should."""
    probes.check_marks(device)
    if not backend_of(device).is_host:
        _correct_kernels()


@functools.cache
def _correct_kernels() -> None:
    for op in dispatcher.overloads(lambda name: name.startswith(kinds.MULTI_TENSOR_PREFIXES)):
        if op_info(op).base_name != op_info(op).name:  # it works in place
            dispatcher.intercept(op, functools.partial(_unmark_written, op_info(op)))
    for op in dispatcher.overloads(lambda name: name.rstrip("_") in kinds.NOTICE_THE_MARK):
        dispatcher.intercept(op, functools.partial(_hide_marks, op_info(op)))


def _marked_among(arg: Any) -> list[Tensor]:
    return [t for t in returned_tensors(arg) if t.layout is torch.strided and is_marked(t)]


@_torch.never_compiled
def _unmark_written(info: OpInfo, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    for place, arg in (*enumerate(args), *kwargs.items()):
        if info.roles.get(place) in WRITES:
            for tensor in _marked_among(arg):
                storage = tensor.untyped_storage()
                if tensor.nbytes == storage.nbytes():
                    vars(storage).setdefault(NOTES, {})[OVERWRITTEN] = True
                storage.data_ptr()  # first, so that the native follower's guards see that note
                unmark(storage)
    return kernel(*args, **kwargs)


@_torch.never_compiled
def _hide_marks(info: OpInfo, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    marked = _marked_among([*args, *kwargs.values()])
    for tensor in marked:
        tensor.data_ptr()
    try:
        return kernel(*args, **kwargs)
    finally:
        places = (*enumerate(args), *kwargs.items())
        written = [arg for place, arg in places if info.roles.get(place) in WRITES]
        if info.name == "record_stream":  # its schema declares a write that it does not make
            written = []
        for tensor in marked:
            if not any(tensor.untyped_storage() is each.untyped_storage() for each in written):
                restore_mark(tensor)
