"""What an op costs when it does a share of its work.

Seconds come from nominal rates and not from the clock, so a schedule and its peak repeat.
Workspaces start as guesses, and each dry run replaces some by measurements.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch

from memfit import _torch
from memfit.device import backend_of
from memfit.inference.fused import FusedCall
from memfit.inference.program import Program, ProgramOp
from memfit.ops import kinds, work

PRODUCT_CALLS = 6
"""Setting up a convolution or a product takes as long as so many other calls."""


class CostModel:
    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._backend = program, backend_of(device)
        self._measured: defaultdict[int, dict[float, int]] = defaultdict(dict)
        self._guesses: dict[tuple[int, float], float] = {}
        self.rates = work.rates_on(device)

    def seconds(self, op: ProgramOp) -> tuple[float, float]:
        """What each run takes whatever its size, and what the whole of its work takes besides."""
        rates, flops = self.rates, self._flops(op)
        if op.base is not None and not op.consumes:
            return rates.call_seconds / 2, 0.0
        weights = self._weight_bytes(op) if flops else 0
        touched = sum(map(self._program.nbytes, op.results)) + self._data_bytes(op)
        calls = (
            4 * PRODUCT_CALLS if isinstance(op.call, FusedCall) else PRODUCT_CALLS if flops else 1
        )
        fixed = calls * rates.call_seconds + weights / rates.weight_bytes
        return fixed, flops / rates.flops + touched / rates.bytes

    def workspace(self, op: ProgramOp, share: float) -> float:
        known = self._measured.get(op.origin, {})
        if share in known:
            return known[share]
        if known and not (kinds.is_convolution(op.name) and self._backend.convolves_with_onednn):
            nearest = min(known, key=lambda other: abs(math.log(other / share)))
            return known[nearest] * share / nearest
        if (op.origin, share) not in self._guesses:
            self._guesses[op.origin, share] = self._guess(op, share)
        return self._guesses[op.origin, share]

    def plain_workspace(self, op: ProgramOp) -> float:
        """Of the whole op. A share of the plain peak holds only if this is not too high.

        An accelerator picks its algorithm by size, so a part's workspace is not scaled up there.
        """
        known = self._measured.get(op.origin, {})
        if not self._backend.is_host:
            return known[max(known)] if known else 0
        if known and op.named.get("groups", 1) > 1:  # its kernel varies with the groups' width
            return min(self.workspace(op, 1.0), known[max(known)] / max(known))
        return self.workspace(op, 1.0)

    def learn(self, workspaces: dict[tuple[int, float], int]) -> None:
        for (origin, share), nbytes in workspaces.items():
            self._measured[origin][share] = nbytes

    def _data_bytes(self, op: ProgramOp) -> int:
        return sum(self._program.nbytes(v) for v in op.reads if v >= self._program.weights)

    def _weight_bytes(self, op: ProgramOp) -> int:
        if isinstance(op.call, FusedCall):
            return sum(weight.nbytes for weight in op.call.module.parameters())
        return sum(self._program.nbytes(v) for v in op.reads if v < self._program.weights)

    def _flops(self, op: ProgramOp) -> float:
        program = self._program
        if not op.reads or not all(map(program.shape, (op.reads[0], op.results[0]))):
            return 0
        first, made = program.shape(op.reads[0]), program.elements(op.results[0])
        if isinstance(op.call, FusedCall):
            weights = sum(weight.numel() for weight in op.call.module.parameters())
            return 2 * math.prod(first[:2]) * weights + 4 * made * first[1]
        shapes = [program.shape(value) for value in op.reads]
        return work.flops(op.name, shapes, program.shape(op.results[0]), "transpose" in op.name)

    def _guess(self, op: ProgramOp, share: float) -> float:
        program = self._program
        if op.origin < 0 or not op.reads or not program.layouts[op.results[0]]:
            return 0
        read, made = (share * program.nbytes(value) for value in (op.reads[0], op.results[0]))
        if isinstance(op.call, FusedCall):
            return 8 * read
        if op.name.startswith("max_pool") and not op.returns_many:
            return 2 * made  # indices
        image, kernel = (program.layouts[value] for value in (op.reads * 2)[:2])
        if not kinds.is_convolution(op.name) or not image or not kernel:
            return 0
        if not self._backend.convolves_with_onednn:
            return read + made
        samples = max(round(image.size[0] * share), 1)
        is_transposed = "transpose" in op.name
        if not _torch.convolves_with_mkldnn((samples, *image.size[1:]), kernel, op.named, op.name):
            # It unfolds a column for each pixel of the result, or of the image if it is transposed.
            taps = math.prod(kernel.size[2:])
            unfolded = op.reads[0] if is_transposed else op.results[0]
            channels = program.shape(unfolded)[1 - len(kernel.size)]
            pixels = share * program.nbytes(unfolded) / max(channels, 1)
            if is_transposed and len(kernel.size) == 5:  # one sample at a time
                pixels /= samples
            return pixels * kernel.size[1] * taps if taps > 1 else 0
        # oneDNN copies the operands into its own layout, and the result out of it.
        if image.stride[1] == 1 and image.size[1] > 1:  # channels last is its layout
            return kernel.nbytes
        if is_transposed and op.named["groups"] == 1:
            return made + max(read + kernel.nbytes, made)
        if image.size[1] <= 3:  # it has a kernel that reads a colour image as it is
            return max(kernel.nbytes, made)
        return max(read + kernel.nbytes, made)
