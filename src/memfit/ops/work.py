"""How long an op takes by its shapes and nominal rates, for when the clock can't be asked.

A fused kernel can't be timed before it is compiled. And estimates give each process the same plan,
so that its peak repeats and Inductor's cache knows its code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from memfit.device import backend_of
from memfit.ops import kinds

Shape = Sequence[int]


class Rates(NamedTuple):
    """Only the ratios matter."""

    call_seconds: float
    flops: float
    bytes: float
    weight_bytes: float = math.inf
    """A kernel reads all its weights however small the slice, and on a CPU it repacks them."""


ONE_CORE, ACCELERATOR = Rates(2e-5, 1.1e11, 8e9, 2.5e9), Rates(2e-5, 3e13, 1e12, 5e11)
COMPILED_HOST, COMPILED_ACCELERATOR = Rates(5e-6, 8e10, 2e10), Rates(8e-6, 1e14, 1.5e12)


def rates_on(device: torch.device, is_compiled: bool = False) -> Rates:
    if not backend_of(device).is_host:
        return COMPILED_ACCELERATOR if is_compiled else ACCELERATOR
    if is_compiled:
        return COMPILED_HOST
    cores = torch.get_num_threads()
    bandwidths = (math.sqrt(cores) * rate for rate in (ONE_CORE.bytes, ONE_CORE.weight_bytes))
    return Rates(ONE_CORE.call_seconds, cores * ONE_CORE.flops, *bandwidths)


def flops(name: str, operands: Sequence[Shape], result: Shape, is_transposed: bool = False) -> int:
    """Of a forward product, convolution or attention. 0 for ops that only move memory."""
    if name in kinds.EXPORTED_MATRIX_PRODUCTS:
        return 2 * math.prod(result) * math.prod(operands[-2][-1:])
    if kinds.is_convolution(name) or name == "linear":
        places = operands[0] if is_transposed else result
        return 2 * math.prod(places) * math.prod(operands[1][1:])
    if kinds.is_attention(name):
        return 4 * math.prod(operands[0]) * math.prod(operands[1][-2:-1])
    return 0
