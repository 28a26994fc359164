"""What the write guards of a call hold on an accelerator, at its own sizes and at others.

A checksum grows as the root of its tensor. A weight's stays the same, and that of an input or an
activation follows the batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from memfit.device import HOST
from memfit.device.fingerprint import checksum_bytes_for
from memfit.plan.tables import Array
from memfit.runtime.state import CallState

BLOCK_BYTES = 512
"""The least that a caching allocator hands out."""


class _Growing(NamedTuple):
    nbytes: int
    """Of the tensor."""
    factor: int
    """Where its growth stands, among that of the values and then of the inputs."""


class Checksums:
    def __init__(self, state: CallState, inputs: Sequence[torch.Size]) -> None:
        self._fixed: list[int] = []
        self._growing: list[_Growing] = []
        self._device = HOST
        values, counts = state.tape.values, [math.prod(shape) for shape in inputs]
        others = [*state.replay_inputs.guards_of_copies(), *state.operand_guards]
        self._fixed += [guard.nbytes for guard in others]
        self._fixed += [rerun.nbytes for rerun in state.tape.reruns]
        for value, guards in state.cache.guards.items():
            for guard in guards.values():
                layout, count = guard.layout, math.prod(guard.layout.size)
                is_own = not values[value].is_source
                if guard.nbytes and not guard.is_weight and (is_own or count in counts):
                    factor = value if is_own else len(values) + counts.index(count)
                    self._growing.append(_Growing(layout.span, factor))
                    self._device = layout.device
                else:
                    self._fixed.append(guard.nbytes)

    def nbytes(self, factors: Array | None = None) -> int:
        """With what they take for a moment to be compared. No `factors` is the measured call."""
        sizes = list(self._fixed)
        for nbytes, factor in self._growing:
            growth = 1.0 if factors is None else factors[factor]
            sizes.append(checksum_bytes_for(round(nbytes * growth), self._device))
        # Comparing takes a second checksum, a mask and the verdict.
        return sum(sizes) + 2 * max(sizes, default=2 * BLOCK_BYTES) + BLOCK_BYTES
