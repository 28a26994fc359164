"""Holding on to the pinned values that replays read."""

from __future__ import annotations

from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.tape.effects import Role
from memfit.tape.listener import Argument
from memfit.tape.values import Value
from memfit.training.call import Call
from memfit.training.handles import Checksum, Witness

TINY = 16
"""A pinned input this many times smaller than an op's result is copied, to replay that op."""


class Anchors:
    def __init__(self, call: Call) -> None:
        self.call, self.tape, self.shelf = call, call.tape, call.shelf
        self._copies: dict[int, Value] = {}

    def secure(self, read: Argument, result_bytes: int) -> Value | None:
        """Holding what plain PyTorch would free could cost more than replays save, so don't."""
        value, size = read.value, read.buffer.nbytes
        if read.role is Role.STATISTIC and size <= TINY * read.layout.nbytes:
            return self._copy(read)
        # Through NumPy, a tensor can change between one read and the next.
        steady = value.is_source or read.storage.resizable()
        base = _torch.base_of(read.tensor)
        owner = read.tensor if base is None else base
        if value.is_untouched or (value.is_gathered and isinstance(owner, nn.Parameter)):
            self.shelf.sources[value.index] = read.storage
        elif not (steady and value.index in self.shelf.whole):
            return self._copy(read, reuse=steady) if size * TINY <= result_bytes else None
        self.call.anchored.add(value.index)
        witnesses = self.shelf.witnesses.setdefault(value.index, {})
        if id(owner) not in witnesses:
            witnesses[id(owner)] = _witness_from_handler(owner)
        if not read.storage.resizable() and _may_be_an_array(owner):
            place = int(read.tensor.storage_offset()) * read.layout.dtype.itemsize, read.layout.span
            if place not in witnesses:
                witnesses[place] = Checksum(read.storage, *place)
        return value

    def hold_note(self, storage: UntypedStorage) -> Value:
        value = self.tape.add_copy(storage)
        self.shelf.whole[value.index] = storage
        self.call.anchored.add(value.index)
        return value

    def _copy(self, read: Argument, reuse: bool = True) -> Value:
        copy = self._copies.get(read.value.index)
        if copy is None or not reuse:
            copy = self._copies[read.value.index] = self.hold_note(read.storage.clone())
        return copy


def _witness_from_handler(tensor: Tensor) -> Witness:
    if type(tensor) is nn.Parameter:
        return Witness(tensor)
    with _torch.sharing_versions():
        return Witness.of(tensor)


def _may_be_an_array(tensor: Tensor) -> bool:
    """Of tensors that can't be resized, all but mapped weights and a data loader's batches."""
    return tensor.is_cpu and not isinstance(tensor, nn.Parameter) and not tensor.is_shared()
