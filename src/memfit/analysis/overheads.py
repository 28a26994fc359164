"""What memfit's own Python adds to a step.

It is counted in units of making one view from Python, which is timed on the machine at hand. The
counts were fitted to profiles of the benchmark's workloads. On an accelerator the part that runs
while the op's kernel does is free: see `Cost.added_by`.
"""

from __future__ import annotations

from memfit.device import HOST
from memfit.runtime.fast_path.template import can_be_template
from memfit.runtime.frame import CallFrame
from memfit.tape.records import OpRecord
from memfit.tape.tape import Tape

PER_CALL, PER_OP, PER_TENSOR, PER_SAVE, PER_GUARD, PER_REPLAY = 600, 4, 1, 3, 10, 0.5
HASHED_BYTES = 2**14
"""So many bytes of a weight take one unit to fingerprint."""
OFF_THE_FAST_PATH = 3
COLD_BYTES, COLD_FACTOR = 2**20, 3
"""A kernel that touches so much on the CPU empties its caches, and slows what follows so much."""
COLD_REPLAY = 1.15
"""A kernel is timed on inputs that lie in the CPU's caches, and replayed on ones that don't."""


def recording_units(frame: CallFrame) -> list[float]:
    """For each op and the tensors that are saved and guarded for it, under any plan."""
    tape, unguarded = frame.tape, set(frame.cache.guards)
    units = [PER_OP + PER_TENSOR * (len(op.inputs) + len(op.outputs)) for op in tape.ops]
    for ops_before, saved, is_result in frame.packs if units else ():
        units[min(ops_before - bool(saved and is_result), len(units) - 1)] += PER_SAVE
    factor, found = 1 if can_be_template(frame) else OFF_THE_FAST_PATH, []
    for op, count in zip(tape.ops, units, strict=True):
        guarded = [read for read in op.call[2] if read[0] in unguarded]
        unguarded.difference_update(op.inputs)
        # A frozen weight's fingerprint is taken only once.
        hashed = sum(
            layout.nbytes for _, layout, trains in guarded if trains and layout.device == HOST
        )
        count += PER_GUARD * len(guarded)
        found.append(factor * count * _coldness_after(tape, op) + hashed / HASHED_BYTES)
    return [found[0] + PER_CALL, *found[1:]] if found else []


def replay_units(tape: Tape, op: OpRecord) -> float:
    """Beside the kernel and the call of it, which are measured."""
    return PER_REPLAY * _coldness_after(tape, op)


def replay_factor(tape: Tape, op: OpRecord) -> float:
    return 1 + (COLD_REPLAY - 1) * (_coldness_after(tape, op) > 1)


def _coldness_after(tape: Tape, op: OpRecord) -> float:
    touched = [tape.values[value] for value in op.inputs + op.outputs]
    nbytes = sum(value.nbytes for value in touched if value.device == HOST)
    return 1 + (COLD_FACTOR - 1) * min(nbytes / COLD_BYTES, 1)
