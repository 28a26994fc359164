"""One bit an element: packing the answers to a test, and unpacking them to two values.

Bit k of byte n stands for element 8n + k. The CPU uses NumPy, which is two to three times faster
than torch's ops, and CUDA uses Triton. torch's ops serve everywhere else, and check Triton.
NumPy and torch work in chunks, to keep temporaries small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from memfit.device import HOST
from memfit.layout import flat
from memfit.rules.codec import chunk_length

Test = Callable[[Any], Any]
"""Written with operators alone, so that it takes arrays as well as tensors."""

_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Limits:
    """The test of whether an element lies above `low`, and below `high` if there is one."""

    low: float
    high: float | None = None
    nan_passes: bool = True

    def __call__(self, x: Any) -> Any:
        if self.high is not None:
            return ~((x <= self.low) | (x >= self.high))
        return ~(x <= self.low) if self.nan_passes else x > self.low


def packed_bytes(nbytes: int, dtype: torch.dtype) -> int:
    return -(-(nbytes // dtype.itemsize) // 8)


@functools.lru_cache(maxsize=256)
def constant(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Remembered, because copying to a device waits for it."""
    return torch.tensor(numbers, dtype=torch.float64, device=HOST).to(dtype).to(device)


def pack(data: Tensor, test: Limits, out: Tensor) -> None:
    data = data.view(torch.uint8) if data.dtype == torch.bool else data
    if data.is_cpu:
        pack_with_numpy(data, test, out)
    elif data.is_cuda and triton_works(data.device, data.dtype):
        pack_with_triton(data, test, out)
    else:
        pack_with_torch(data, test, out)


def unpacked(code: Tensor, pair: Tensor, nbytes: int) -> UntypedStorage:
    """`pair[0]` for each clear bit and `pair[1]` for each set one."""
    storage = UntypedStorage(nbytes, device=code.device)
    pair = pair.view(torch.uint8) if pair.dtype == torch.bool else pair
    out = flat(storage, pair.dtype)
    if code.is_cpu:
        unpack_with_numpy(code, pair, out)
    elif code.is_cuda and triton_works(code.device, pair.dtype):
        unpack_with_triton(code, pair, out)
    else:
        unpack_with_torch(code, pair, out)
    return storage


@functools.cache
def triton_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton is there, and gives the bits of torch's ops on awkward data."""
    awkward = (
        [0, 1, 6, 7] if dtype == torch.uint8 else [0.0, -0.0, 1e-40, -1e-40, 6, inf, -inf, nan]
    )
    data = torch.tensor([*awkward, 2, 5, 3] * 401, device=HOST).to(device, dtype)
    codes = data.new_zeros((2, packed_bytes(data.nbytes, dtype)), dtype=torch.uint8)
    results = data.new_zeros((2, len(data)))
    try:
        for test in (Limits(0.0), Limits(0.0, nan_passes=False), Limits(0.0, 6.0)):
            pack_with_torch(data, test, codes[0])
            pack_with_triton(data, test, codes[1])
            unpack_with_torch(codes[0], data[-2:], results[0])
            unpack_with_triton(codes[0], data[-2:], results[1])
            if not (torch.equal(*codes) and torch.equal(*results)):
                return False
    except Exception:  # Triton has no one type for a missing compiler, driver or architecture
        return False
    return True


def pack_with_triton(data: Tensor, test: Limits, out: Tensor) -> None:
    from memfit.rules import triton_bits

    wide = torch.float64 if data.dtype == torch.float64 else torch.float32
    with torch.cuda.device_of(data):
        triton_bits.pack(data, test, constant((test.low, test.high or 0.0), wide, data.device), out)


def unpack_with_triton(code: Tensor, pair: Tensor, out: Tensor) -> None:
    from memfit.rules import triton_bits

    integer = _INTEGERS[out.element_size()]
    with torch.cuda.device_of(out):
        triton_bits.unpack(code, pair.view(integer), out.view(integer))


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
