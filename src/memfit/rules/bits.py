"""One bit an element: packing the answers to a test, and unpacking them to two values.

On the CPU NumPy does this two to three times faster than torch's ops, which other devices use.
Bit k of byte n stands for element 8n + k. Both work in chunks, to keep temporaries small.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memfit.rules.codec import chunk_length

Test = Callable[[Any], Any]
"""Written with operators alone, so that it takes arrays as well as tensors."""

_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pack(data: Tensor, test: Test, out: Tensor) -> None:
    (pack_with_numpy if data.is_cpu else pack_with_torch)(data, test, out)


def unpack(code: Tensor, pair: Tensor, out: Tensor) -> None:
    """Fill `out` with `pair[0]` for each clear bit and `pair[1]` for each set one."""
    (unpack_with_numpy if code.is_cpu else unpack_with_torch)(code, pair, out)


def pack_with_numpy(data: Tensor, test: Test, out: Tensor) -> None:
    length, packed = chunk_length(len(data), data.device), out.numpy()
    # NumPy lacks bfloat16 and is slow at float16.
    array = None if data.element_size() == 2 else data.numpy()
    for start in range(0, len(data), length):
        span = slice(start, start + length)
        chunk = data[span].float().numpy() if array is None else array[span]
        packed[start // 8 : span.stop // 8] = np.packbits(test(chunk), bitorder="little")
        del chunk


def unpack_with_numpy(code: Tensor, pair: Tensor, out: Tensor) -> None:
    integer = _INTEGERS[out.element_size()]
    table, packed = pair.view(integer).numpy()[_BITS], code.numpy()
    array, full = out.view(integer).numpy(), len(out) // 8
    rows, length = array[: full * 8].reshape(full, 8), 2**13
    for start in range(0, full, length):
        span = slice(start, min(start + length, full))
        np.take(table, packed[span], axis=0, out=rows[span], mode="clip")
    if len(out) % 8:
        array[full * 8 :] = table[packed[full], : len(out) % 8]


def pack_with_torch(data: Tensor, test: Test, out: Tensor) -> None:
    length = chunk_length(len(data), data.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=data.device)
    for start in range(0, len(data), length):
        bits = test(data[start : start + length]).view(torch.uint8)
        bits = torch.nn.functional.pad(bits, (0, -len(bits) % 8)).view(-1, 8)
        packed = out[start // 8 : (start + length) // 8]
        torch.sum(bits << shifts, dim=1, dtype=torch.uint8, out=packed)


def unpack_with_torch(code: Tensor, pair: Tensor, out: Tensor) -> None:
    length = chunk_length(len(out), out.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=out.device)
    for start in range(0, len(out), length):
        chunk = out[start : start + length]
        bits = (code[start // 8 : (start + length) // 8, None] >> shifts).bitwise_and_(1)
        torch.where(bits.view(-1)[: len(chunk)].view(torch.bool), pair[1], pair[0], out=chunk)
