"""What memfit's own Python adds to a step.

It is counted in units of making one view from Python, which is timed on the machine at hand. The
counts were fitted to profiles of the benchmark's workloads. On an accelerator the part that runs
while the op's kernel does is free: see `Cost.added_by`.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from memfit.device import backend_of
from memfit.tape.records import OpRecord
from memfit.tape.tape import Tape
from memfit.training.runtime.frame import CallFrame
from memfit.training.runtime.handles import SavedTensor

PER_OP, PER_TENSOR, PER_SAVE, PER_REPLAY = 8, 2, 12, 5
COLD_BYTES, COLD_FACTOR = 2**21, 3
"""A kernel that writes so much on the CPU empties its caches, and slows what follows so much."""


def recording_units(frame: CallFrame) -> list[float]:
    """For each op and the tensors that are saved for it, under any plan."""
    tape = frame.tape
    units = [
        (PER_OP + PER_TENSOR * (len(op.inputs) + len(op.outputs))) * _coldness_after(tape, op)
        for op in tape.ops
    ]
    for index, saved in _saving_ops(frame):
        layout = saved.layout
        units[index] += PER_SAVE * _coldness(layout.nbytes * backend_of(layout.device).is_host)
    return units


def replay_units(tape: Tape, op: OpRecord) -> float:
    return PER_REPLAY * _coldness_after(tape, op)


def _saving_ops(frame: CallFrame) -> Iterator[tuple[int, SavedTensor]]:
    """A node's op is taken to be the first, after the last node's, to meet all that it saves."""
    meetings: defaultdict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(frame.tape.ops):
        for value in op.inputs + op.outputs:
            meetings[value].append(index)

    def next_meeting(saved: SavedTensor, after: int) -> int:
        ops = meetings[saved.buffer.value.index] or [max(after, 0)]
        return ops[min(bisect.bisect(ops, after), len(ops) - 1)]

    index = -1
    for _, group in groupby(frame.saves, lambda saved: saved.sequence):
        saves = list(group)
        index = max(next_meeting(saved, index) for saved in saves)
        yield from ((index, saved) for saved in saves)


def _coldness_after(tape: Tape, op: OpRecord) -> float:
    written = [tape.values[value] for value in op.outputs]
    return _coldness(sum(value.nbytes for value in written if backend_of(value.device).is_host))


def _coldness(nbytes: int) -> float:
    return 1 + (COLD_FACTOR - 1) * min(nbytes / COLD_BYTES, 1)
