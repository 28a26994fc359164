"""What memfit's own work on the host adds to a step.

It is counted in units of making one view from Python, which is timed on the machine at hand. The
counts were fitted to profiles of the benchmarks' workloads. On an accelerator the part that runs
while the op's kernel does is free: see `Cost.added_by`.
"""

from __future__ import annotations

from typing import NamedTuple

from memfit.device import HOST
from memfit.ops import kinds, op_info
from memfit.runtime.trace import Trace
from memfit.tape.records import OpRecord


class Prices(NamedTuple):
    call: float
    op: float
    tensor: float
    """For each that an op reads or makes."""
    save: float
    guard: float
    replay: float
    """Beside the kernel and the call of it, which are measured."""


FOLLOWER = Prices(call=150, op=0.7, tensor=0.15, save=1.0, guard=0.5, replay=0.2)
RECORDER = Prices(call=600, op=20, tensor=4, save=10, guard=20, replay=4)
PYTHON_STEP = 12
"""A step that the follower hands to Python."""
FOREIGN_STEP = 40
"""One that runs a kernel from outside ATen, and notes what its replay will need."""
TRANSFER = 25
"""Starting a copy to or from the host, and letting it land."""
HASHED_BYTES = 2**14
"""So many bytes of a weight take one unit to fingerprint."""
COLD_BYTES, COLD_FACTOR = 2**20, 3
"""A kernel that touches so much on the CPU empties its caches, and slows what follows so much."""
COLD_STEPS = 2000
"""On an accelerator a trace so long does the same, since its records no longer fit those caches."""
COLD_REPLAY, COLD_PRODUCT = 1.4, 1.05
"""A kernel is timed on inputs that lie in the CPU's caches, and replayed on ones that don't. That
matters little to matrix products and attention, whose time goes into arithmetic."""
QUEUED_REPLAY = 1.2
"""On an accelerator a plain step takes less than its kernels do alone, since one's launch overlaps
with another's work. A replay has to be dearer by as much, or a plan would miss `max_slowdown`."""


def recording_units(trace: Trace) -> list[float]:
    """For each op and the tensors that are saved and guarded for it, under any plan."""
    if not trace.steps:
        return []
    prices = RECORDER if trace.is_slow else FOLLOWER
    saves = [0] * len(trace.steps)
    for pack in trace.packs:
        saves[min(pack.steps_before, len(saves) - 1)] += 1

    units, unguarded = [], set(trace.guarded)
    for op, saved in zip(trace.steps, saves, strict=True):
        guarded = [layout for value, layout, _ in op.call[2] if value in unguarded]
        unguarded.difference_update(op.inputs)
        count = prices.op + prices.tensor * (len(op.inputs) + len(op.outputs))
        count += prices.save * saved + prices.guard * len(guarded)
        if not trace.is_slow and (op.args is None or op.generator or op.note):
            count += PYTHON_STEP
        if op.rerun:
            count += FOREIGN_STEP
        # Once in the forward pass, and once before it is replayed from.
        hashed = 2 * sum(layout.nbytes for layout in guarded if layout.device == HOST)
        units.append(count * _coldness_after(trace, op) + hashed / HASHED_BYTES)
    units[0] += prices.call
    return units


def replay_units(trace: Trace, op: OpRecord) -> float:
    if trace.is_slow or op.generator or op.shortcut or op.rerun:
        return RECORDER.replay * _coldness_after(trace, op)
    return FOLLOWER.replay


def replay_factor(trace: Trace, op: OpRecord) -> float:
    if op.stream is not None:
        return QUEUED_REPLAY
    name = op_info(op.func).name
    computes = name in kinds.PRODUCTS or kinds.is_attention(name)
    return 1 + ((COLD_PRODUCT if computes else COLD_REPLAY) - 1) * _share_of_cache(trace, op)


def _coldness_after(trace: Trace, op: OpRecord) -> float:
    is_on_host = op.stream is None
    share = _share_of_cache(trace, op) if is_on_host else min(len(trace.steps) / COLD_STEPS, 1)
    return 1 + (COLD_FACTOR - 1) * share


def _share_of_cache(trace: Trace, op: OpRecord) -> float:
    touched = [trace.values[value] for value in op.inputs + op.outputs]
    nbytes = sum(value.nbytes for value in touched if value.device == HOST)
    return min(nbytes / COLD_BYTES, 1)
