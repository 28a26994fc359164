"""A few bytes that tell whether a tensor's data has changed, taken with no wait and no copy."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device.backends import backend_of
from memfit.layout import Layout

Fingerprint = int | Tensor
_COLUMNS = 61
"""A prime, so that rows of a matrix which trade places land in other columns."""
CHECKSUM_BYTES = 1024
"""The most that an accelerator's allocator takes for one."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint_of(tensor: Tensor, layout: Layout, offset: int) -> Fingerprint:
    """Of what this layout and offset show of the tensor's storage."""
    start, length = offset * layout.dtype.itemsize, layout.span
    if not length:
        return 0
    if backend_of(layout.device).is_host:
        return _hash(
            _char_array(length).from_address(_torch.address_to_read(tensor) + start), layout
        )
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        storage = tensor.untyped_storage()
        if length > 8 * layout.nbytes:  # what lies in the gaps is far more, and is free to change
            storage = layout.view(storage, offset).contiguous().untyped_storage()
            start, length = 0, layout.nbytes
        return _column_sums(storage, start, length)


def dense_fingerprint_of(tensor: Tensor, offset: int) -> int:
    """The same for a tensor on the host that has no gaps."""
    if not (length := tensor.nbytes):
        return 0
    address = _torch.address_to_read(tensor) + (offset and offset * tensor.itemsize)
    return xxhash.xxh3_64_intdigest(_char_array(length).from_address(address))


@functools.lru_cache(maxsize=1024)
def _char_array(length: int) -> Any:
    """ctypes would make the type anew each time."""
    return ctypes.c_char * length


def _hash(memory: Any, layout: Layout) -> int:
    if len(memory) <= layout.nbytes:
        return xxhash.xxh3_64_intdigest(memory)
    # Skip the gaps, which are free to change, a piece at a time: a whole copy is not budgeted.
    itemsize = layout.dtype.itemsize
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
