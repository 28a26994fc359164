"""What a request for memory counts towards a budget.

A budget is for one kind of device, so on an accelerator the host's tensors are outside it. There, a
request for 1.2 MiB may be given a cached block of up to 2.2 MiB. A plan has to hold in that worst
case. Plain PyTorch is counted at the best case, so that a share of its peak holds in any.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from memfit.device import HOST, allocated_bytes, backend_of
from memfit.device.backends import most_allocated_bytes
from memfit.layout import Layout
from memfit.plan.tables import Array
from memfit.runtime.state import CallState
from memfit.tape.records import Buffer, ValueRecord


class Accounting(NamedTuple):
    device: torch.device
    """Where the call's activations are."""
    is_worst_case: bool

    @staticmethod
    def for_call(state: CallState) -> Accounting:
        made = [buffer for buffer in state.tape.buffers if buffer.allocated_at is not None]
        off_host = [saved.buffer for saved in state.saves if saved.buffer.device != HOST]
        largest = max(off_host or made, key=lambda buffer: buffer.nbytes, default=None)
        device = largest.device if largest else HOST
        return Accounting(device, backend_of(device).unsplit_bytes > 0)

    def __call__(self, nbytes: int, device: torch.device) -> int:
        if device == HOST:
            # Not 0, which the planner takes for a value or a code that does not exist.
            return nbytes if self.device == HOST else min(nbytes, 1)
        return (most_allocated_bytes if self.is_worst_case else allocated_bytes)(nbytes, device)

    def of(self, thing: ValueRecord | Buffer | Layout) -> int:
        return self(thing.nbytes, thing.device)

    def each(self, raw: Array, on_host: Array) -> Array:
        """The same for an array of requests."""
        if self.device == HOST:
            return raw
        backend = backend_of(self.device)
        counted = -(-raw // backend.block_bytes) * backend.block_bytes
        counted += self.is_worst_case * backend.unsplit_bytes * (raw > backend.unsplit_bytes)
        return np.where(on_host, np.minimum(raw, 1), counted)

    def requested(self, counted: Array, at_most: bool) -> Array:
        """The largest or the smallest requests that count so much."""
        backend = backend_of(self.device)
        unsplit = self.is_worst_case * backend.unsplit_bytes
        largest = np.where(counted > 2 * unsplit, counted - unsplit, counted)
        least = np.maximum(largest - backend.block_bytes + 1, np.minimum(largest, 2))
        return largest if at_most else least
