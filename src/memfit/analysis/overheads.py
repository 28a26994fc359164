"""What memfit's own work on the host adds to a step.

It is counted in units of making one view from Python, which is timed on the machine at hand. The
counts were fitted to profiles of the benchmarks' workloads. On an accelerator only the part for
which the device has to wait is counted: see `delays`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from memfit.analysis.bench import Cost
from memfit.device import HOST
from memfit.ops import kinds, op_info
from memfit.runtime.native.extension import extension
from memfit.runtime.trace import Trace
from memfit.tape.records import OpRecord

if TYPE_CHECKING:
    from memfit.analysis.costs import Costs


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
FOREIGN_STEP = 55
"""One that runs a kernel from outside ATen, and notes what its replay will need."""
PYTHON_GUARD, CHECKSUM = 6, 11
"""For a weight on an accelerator, where torch has no hook that the follower could wait on."""
MODEL_OP = 3.5
"""The model's own Python and autograd around an op, which a plain step has too."""
TRANSFER = 25
"""Starting a copy to or from the host, and letting it land."""
HASHED_BYTES = 2**14
"""So many bytes of a weight take one unit to fingerprint."""
COLD_BYTES, COLD_FACTOR = 2**20, 3
"""A kernel that touches so much on the CPU empties its caches, and slows what follows so much."""
COLD_LAUNCH = 1.4
"""The same for the driver's code that launches a kernel on an accelerator."""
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
    for index, (op, saved) in enumerate(zip(trace.steps, saves, strict=True)):
        guarded = [layout for value, layout, _ in op.call[2] if value in unguarded]
        unguarded.difference_update(op.inputs)
        count = prices.op + prices.tensor * (len(op.inputs) + len(op.outputs))
        count += prices.save * saved + prices.guard * len(guarded)
        if not trace.is_slow and (op.args is None or op.generator or op.note):
            count += PYTHON_STEP
        if op.rerun:
            is_native = index in trace.shared_reruns and not trace.is_slow
            count += PYTHON_STEP if is_native else FOREIGN_STEP
        # Once in the forward pass, and once before it is replayed from.
        hashed = 2 * sum(layout.nbytes for layout in guarded if layout.device == HOST)
        units.append(count * _coldness_after(trace, op) + hashed / HASHED_BYTES)
    units[0] += prices.call
    return units


def added_work(trace: Trace, costs: Costs) -> list[Cost]:
    """For each op of the forward pass. As in any `Cost`, the slack is the device's alone."""
    unit = costs.bench.view_seconds()
    has_hook = not trace.is_slow and extension() and extension().has_pointer_hook
    found, unguarded = [], set() if has_hook else set(trace.guarded)
    for op, units in zip(trace.steps, recording_units(trace), strict=True):
        seconds, slack = unit * units, 0.0
        for value, layout, requires_grad in op.call[2]:
            if value not in unguarded or layout.device == HOST:
                continue
            unguarded.remove(value)
            seconds += unit * PYTHON_GUARD
            # A frozen weight keeps its checksum, unless backward takes a pointer to it.
            if requires_grad or op.rerun:
                sums = costs.copies(2, layout.nbytes // 2, layout.device)
                seconds, slack = seconds + unit * CHECKSUM + sums.seconds, slack + sums.slack
        found.append(Cost(seconds, 0, slack=slack))
    return found


def delays(
    ops: Sequence[OpRecord], costs: Sequence[Cost], added: Sequence[Cost], unit: float
) -> list[float]:
    """How much longer the forward pass takes at each op, with this work added.

    The host runs ahead of an accelerator during long kernels, and lives on that lead during short
    ones. So more work delays nothing until the lead is used up:

        host      launch  launch  memfit  launch  memfit  launch
        device            long kernel...................  short   short
    """
    found, plain_lead, lead = [], 0.0, 0.0
    for op, cost, more in zip(ops, costs, added, strict=True):
        # How short a kernel is does not show beside its launch, so it is taken to need no time.
        gain = (cost.slack or -cost.seconds) - MODEL_OP * unit
        plain_lead, lead = plain_lead + gain, lead + gain
        # A plain step may leave the device waiting too, and that is not memfit's doing.
        waiting, lead = min(plain_lead, 0) - min(lead, 0), max(lead, 0)
        on_host = more.seconds - more.slack
        found.append(waiting + max(on_host - lead, 0) + more.slack)
        plain_lead, lead = max(plain_lead, 0), max(lead - on_host, 0) + more.slack
        info = op_info(op.func)
        if info.has_data_dependent_shape or (info.returns_a_number and not op.outputs):
            plain_lead = lead = 0.0  # the host waits for its result
    return found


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
    if op.stream is not None:
        return COLD_LAUNCH
    return 1 + (COLD_FACTOR - 1) * _share_of_cache(trace, op)


def _share_of_cache(trace: Trace, op: OpRecord) -> float:
    touched = [trace.values[value] for value in op.inputs + op.outputs]
    nbytes = sum(value.nbytes for value in touched if value.device == HOST)
    return min(nbytes / COLD_BYTES, 1)
