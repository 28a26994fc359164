"""Triton kernels that compare and pack, or unpack and select, in one pass with no temporaries.

Importing this module imports Triton.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from memfit.rules.bits import Limits

BYTES_PER_PROGRAM = 256


@triton.jit  # type: ignore[untyped-decorator]
def pack_kernel(  # type: ignore[no-untyped-def]
    data, limits, code, count, HAS_HIGH: tl.constexpr, NAN_PASSES: tl.constexpr, BYTES: tl.constexpr
):
    places = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    bits = tl.arange(0, 8)
    elements = places[:, None] * 8 + bits[None, :]
    inside = elements < count
    low = tl.load(limits)
    x = tl.load(data + elements, mask=inside, other=0)
    if x.dtype == tl.bfloat16:  # by its bits, since a conversion may flush subnormals
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    x = x.to(low.dtype)
    if HAS_HIGH:
        passes = ((x <= low) | (x >= tl.load(limits + 1))) == 0
    elif NAN_PASSES:
        passes = (x <= low) == 0
    else:
        passes = x > low
    packed = tl.sum((passes & inside).to(tl.int32) << bits[None, :], axis=1)
    tl.store(code + places, packed.to(tl.uint8), mask=places * 8 < count)


@triton.jit  # type: ignore[untyped-decorator]
def unpack_kernel(code, pair, out, count, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    elements = tl.program_id(0).to(tl.int64) * (8 * BYTES) + tl.arange(0, 8 * BYTES)
    inside = elements < count
    packed = tl.load(code + (elements >> 3), mask=inside, other=0).to(tl.int32)
    is_set = ((packed >> (elements & 7).to(tl.int32)) & 1) != 0
    tl.store(out + elements, tl.where(is_set, tl.load(pair + 1), tl.load(pair)), mask=inside)


def pack(data: Tensor, test: Limits, limits: Tensor, out: Tensor) -> None:
    """`limits` holds those of `test`, in the dtype to compare in."""
    options = test.high is not None, test.nan_passes, BYTES_PER_PROGRAM
    pack_kernel[_grid(len(data))](data, limits, out, len(data), *options)


def unpack(code: Tensor, pair: Tensor, out: Tensor) -> None:
    unpack_kernel[_grid(len(out))](code, pair, out, len(out), BYTES_PER_PROGRAM)


def _grid(count: int) -> tuple[int]:
    return (triton.cdiv(count, 8 * BYTES_PER_PROGRAM),)
