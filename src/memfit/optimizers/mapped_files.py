"""Tensors that lie in files, and take the process's memory only while they are in use."""

from __future__ import annotations

import mmap
import sys
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from memfit.layout import Layout

ALIGNMENT = 64
"""That of torch's own allocator. Some kernels choose their path by it."""
BLOCK_BYTES = 2**20


class _File:
    """It is deleted when this object dies. Its mapping lasts for as long as a tensor lies in it."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self.free_from = 0
        self._file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            buffering=0, prefix="memfit-", suffix=".state", dir=folder
        )
        try:
            # A full disk must raise now. Through the mapping it would kill the process.
            while (missing := nbytes - self._file.tell()) > 0:
                self._file.write(bytes(min(missing, BLOCK_BYTES)))
            self.mapping = mmap.mmap(self._file.fileno(), nbytes)
        except BaseException:
            self._file.close()
            raise


@dataclass
class _Slot:
    file: _File
    offset: int
    nbytes: int
    storage: weakref.ref[UntypedStorage] | None = None

    @property
    def is_free(self) -> bool:
        return self.storage is None or self.storage() is None


class MappedFiles:
    """An allocator. A place is used again only once no tensor lies there, whoever held it."""

    def __init__(self, folder: Path, file_bytes: int) -> None:
        """Each file takes two descriptors, so there should be tens of them and not thousands."""
        self.folder, self._file_bytes = folder, file_bytes
        self._files: list[_File] = []
        self._by_size: defaultdict[int, list[_Slot]] = defaultdict(list)
        self._by_address: dict[int, _Slot] = {}

    def empty(self, layout: Layout) -> Tensor:
        """For a dense layout. It raises `OSError` if the disk is full."""
        slots = self._by_size[layout.nbytes]
        if (slot := next((slot for slot in slots if slot.is_free), None)) is None:
            slots.append(slot := self._new_slot(layout.nbytes))
        count = layout.nbytes // layout.dtype.itemsize
        tensor = torch.frombuffer(
            slot.file.mapping, dtype=layout.dtype, count=count, offset=slot.offset
        )
        slot.storage = weakref.ref(tensor.untyped_storage())
        self._by_address[tensor.data_ptr()] = slot
        return tensor.as_strided_(layout.size, layout.stride)

    def _new_slot(self, nbytes: int) -> _Slot:
        roomy = (file for file in self._files if file.free_from + nbytes <= len(file.mapping))
        if (file := next(roomy, None)) is None:
            self._files.append(file := _File(self.folder, max(nbytes, self._file_bytes)))
        slot = _Slot(file, file.free_from, nbytes)
        file.free_from += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return slot

    def read_ahead(self, tensor: Tensor) -> None:
        if sys.platform != "win32":
            self._advise(tensor, mmap.MADV_WILLNEED)

    def evict(self, tensor: Tensor) -> None:
        """Its pages leave the process. The system writes them out when it needs the room."""
        if sys.platform != "win32":
            self._advise(tensor, mmap.MADV_DONTNEED)

    def _advise(self, tensor: Tensor, advice: int) -> None:
        if slot := self._by_address.get(tensor.data_ptr()):
            before = slot.offset % mmap.PAGESIZE
            slot.file.mapping.madvise(advice, slot.offset - before, slot.nbytes + before)
