"""A few bytes that tell whether a tensor's data has changed, taken with no wait and no copy."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device.backends import allocated_bytes, backend_of
from memfit.layout import Layout

Fingerprint = int | Tensor
MOST_COLUMNS = 2000
"""About. Up to the square of this many words, a checksum sees any two that trade places."""
WORD_BYTES = 4
"""Wider words would make a checksum larger, and no better at seeing a change."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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


def checksum_bytes(fingerprint: Fingerprint | None) -> int:
    """What it takes on its device."""
    if not isinstance(fingerprint, Tensor):
        return 0
    return allocated_bytes(fingerprint.nbytes, fingerprint.device)


def checksum_bytes_for(nbytes: int, device: torch.device) -> int:
    """The same for a dense tensor of this size on an accelerator."""
    words = nbytes // WORD_BYTES
    widths = [width for _, _, width in _rows_for(words, _fewest_columns(words))]
    return allocated_bytes(WORD_BYTES * sum(widths), device)


def _column_sums(storage: UntypedStorage, start: int, length: int) -> Tensor:
    """A checksum in two kernels, which need no temporaries.

    The words are laid out in rows, and each column is added up. That alone would miss words that
    move within their column, as shuffled samples do if each is as long as a row. So it is done for
    two lengths of row that have no common factor.
    """
    size = math.gcd(start, length, WORD_BYTES)
    count, dtype = length // size, _WORDS[size]
    shapes = _rows_for(count, _fewest_columns(length // WORD_BYTES))
    widths = [width for _, _, width in shapes]
    words = torch.empty(0, dtype=dtype, device=storage.device)
    sums = words.new_empty(sum(widths))
    for (rows, step, width), part in zip(shapes, sums.split_with_sizes(widths), strict=True):
        words.set_(storage, start // size, (rows, width), (step, 1))
        torch.sum(words, 0, dtype=dtype, out=part)
    return sums


def _fewest_columns(words: int) -> int:
    return min(max(math.isqrt(words), 32), MOST_COLUMNS)


@functools.lru_cache(maxsize=1024)
def _rows_for(count: int, fewest: int) -> tuple[tuple[int, int, int], ...]:
    """For each layout, the number of rows, the step from one to the next, and their width.

    The rows overlap by the remainder, so that they cover all words.
    """
    if count <= 4 * fewest:
        return ((1, count, count),)
    found: list[tuple[int, int, int]] = []
    for step in itertools.count(fewest):
        rows, rest = divmod(count, step)
        # An even number of flipped sign bits would cancel out.
        if rows % 2 == 0:
            continue
        # A factor of the count may be the length of a sample.
        if all(math.gcd(step, other) == 1 for other in (count, *(each[1] for each in found))):
            found.append((rows, step, step + rest))
        if len(found) == 2 or rows == 1:
            break
    return tuple(found)
