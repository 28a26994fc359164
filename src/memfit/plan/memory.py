"""Adding up the bytes and seconds of a whole step under a plan. This is the search's inner loop.

In the forward pass, a kept value adds its bytes from the op at which the model lets go of it. In
backward, the schedule's events are summed up in order. With values of 4 bytes, one of them kept:

    event       gained   extra   lost     level
    APPROACH    4        0       0        4         the kept value
    REPLAY      4        1       0        9         its result, and a workspace
    RUN         0        3       8        11        gradients; then both values are freed

Besides the peak there is the *excess*: the 2-norm, over all ops and nodes, of the bytes above a
`floor`. Unlike the peak, it falls when one of many equally high places does, which gives a search
something to follow.
"""

from __future__ import annotations

import math

from memfit._numba import compiled, compiled_helper
from memfit.plan.schedule import RUN, trace
from memfit.plan.tables import ABSENT, WHOLE, Array, Scratch, Tables


@compiled_helper
def _forward(
    tables: Tables, scratch: Scratch, forms: Array, floor: float
) -> tuple[float, float, float]:
    """The peak, the squared excess and the added seconds. `trace` must have set `used`."""
    values, ops, states = tables.values, tables.ops, scratch.states
    added, encoding = scratch.added, scratch.encoding
    for index in range(len(added)):
        added[index], encoding[index] = 0, 0
    seconds = 0.0
    for v in range(len(values)):
        value = values[v]
        if forms[v] == ABSENT or not (states[v].used or value.forced):
            continue
        if forms[v] == WHOLE:
            added[value.released] += value.bytes
            seconds += value.copy_seconds
        else:
            added[value.released] += value.code_bytes
            # While it is encoded, just before that op, the whole value is there as well.
            encoding[value.released] += value.bytes + value.code_workspace
            seconds += value.encode_seconds
    stored, peak, excess = 0, 0, 0.0
    for index in range(len(ops)):
        stored += added[index]
        total = stored + max(ops[index].during, ops[index].before + encoding[index])
        peak = max(peak, total)
        excess += (total - floor) * (total - floor) if total > floor else 0.0
    return float(peak), excess, seconds


@compiled_helper
def _step(
    tables: Tables,
    scratch: Scratch,
    forms: Array,
    drops: Array,
    order: Array,
    lasting: Array,
    refill: Array,
    floor: float,
) -> tuple[float, float, float]:
    """A step's peak bytes, its excess over `floor`, and the seconds that the plan adds."""
    count, _, seconds = trace(tables, scratch, forms, drops, order, lasting, refill)
    if count < 0:
        return math.inf, math.inf, math.inf
    peak, excess, forward_seconds = _forward(tables, scratch, forms, floor)
    stored, highest = tables.ballast, 0
    for index in range(count):
        event = scratch.events[index]
        stored += event.gained
        highest = max(highest, stored + event.extra)
        stored -= event.lost
        if event.kind == RUN:
            peak = max(peak, float(highest))
            excess += (highest - floor) * (highest - floor) if highest > floor else 0.0
            highest = 0
    return peak, math.sqrt(excess), seconds + forward_seconds


@compiled
def simulate(
    tables: Tables,
    scratch: Scratch,
    forms: Array,
    drops: Array,
    order: Array,
    lasting: Array,
    floor: float,
    first_call: bool,
) -> tuple[float, float, float]:
    """The peak, excess and added seconds. With `first_call` the first two cover a refill too."""
    peak, excess, seconds = _step(tables, scratch, forms, drops, order, lasting, forms[:0], floor)
    if not first_call or peak == math.inf:
        return peak, excess, seconds
    # A first call has only the forced values at hand, and refills those that the plan reads.
    first_forms, refill = scratch.first_forms, scratch.refill
    for v in range(len(forms)):
        forced = tables.values[v].forced
        first_forms[v] = forms[v] if forced else ABSENT
        refill[v] = forms[v] if scratch.states[v].used and not forced else ABSENT
    wanted = refill[: len(refill) * tables.refills]  # empty if refills are not allowed
    first = _step(tables, scratch, first_forms, drops, order, lasting, wanted, floor)
    for v in range(len(forms)):  # callers read `used` of the plan itself, not of the first call
        scratch.states[v].used = refill[v] != ABSENT
    return max(peak, first[0]), max(excess, first[1]), seconds
