"""A few bytes that tell whether a tensor's data has changed, taken with no wait and no copy."""

from __future__ import annotations

import ctypes
import math

import numpy as np
import torch
import xxhash
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device.backends import backend_of
from memfit.layout import Layout, flat

Fingerprint = int | Tensor
_COLUMNS = 61
"""A prime, so that rows of a matrix which trade places land in other columns."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint_of(storage: UntypedStorage, layout: Layout, offset: int) -> Fingerprint:
    if not layout.nbytes:
        return 0
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        start, length = offset * layout.dtype.itemsize, layout.span
        if backend_of(storage.device).is_host:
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
