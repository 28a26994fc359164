"""What memfit's own Python adds to a step.

It is counted in units of making one view from Python, which is timed on the machine at hand. The
counts were fitted to profiles of the benchmark's workloads.
"""

from __future__ import annotations

from memfit.device import backend_of
from memfit.tape.records import OpRecord
from memfit.tape.tape import Tape
from memfit.training.runtime.frame import CallFrame

PER_OP, PER_TENSOR, PER_SAVE, PER_REPLAY = 8, 2, 12, 5
COLD_BYTES, COLD_FACTOR = 2**21, 3
"""A kernel that writes so much on the CPU empties its caches, and slows what follows so much."""


def recording_units(frame: CallFrame) -> float:
    """Under any plan."""
    tape = frame.tape
    ops = sum(
        (PER_OP + PER_TENSOR * (len(op.inputs) + len(op.outputs))) * _coldness_after(tape, op)
        for op in tape.ops
    )
    saves = (_coldness(s.layout.nbytes * backend_of(s.layout.device).is_host) for s in frame.saves)
    return ops + PER_SAVE * sum(saves)


def replay_units(tape: Tape, op: OpRecord) -> float:
    return PER_REPLAY * _coldness_after(tape, op)


def _coldness_after(tape: Tape, op: OpRecord) -> float:
    written = [tape.values[value] for value in op.outputs]
    return _coldness(sum(value.nbytes for value in written if backend_of(value.device).is_host))


def _coldness(nbytes: int) -> float:
    return 1 + (COLD_FACTOR - 1) * min(nbytes / COLD_BYTES, 1)
