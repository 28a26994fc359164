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

from memfit.plan.schedule import RUN, trace
from memfit.plan.tables import ABSENT, WHOLE, Array, Scratch, Tables
from memfit.utils._numba import compiled, compiled_helper


@compiled_helper
def _forward(
    values: Array, ops: Array, scratch: Scratch, forms: Array, floor: float
) -> tuple[float, float, float]:
    """The peak, the squared excess and the added seconds. `trace` must have set `used`."""
    states, added, encoding = scratch.states, scratch.added, scratch.encoding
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
def _backward(events: Array, count: int, ballast: int, floor: float) -> tuple[float, float]:
    """The peak and the squared excess."""
    stored, highest, peak, excess = ballast, 0, 0, 0.0
    for index in range(count):
        event = events[index]
        stored += event.gained
        highest = max(highest, stored + event.extra)
        stored -= event.lost
        if event.kind == RUN:
            peak = max(peak, highest)
            excess += (highest - floor) * (highest - floor) if highest > floor else 0.0
            highest = 0
    return float(peak), excess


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
    values, states, refill = tables.values, scratch.states, scratch.refill
    at_hand, wanted = forms, refill[:0]
    for v in range(len(forms)):
        forms[v], drops[v] = forms[values[v].like], drops[values[v].like]
    peak, excess, seconds = 0.0, 0.0, math.inf
    for call in range(2 if first_call else 1):
        if call:  # a first one has only the forced values at hand, and refills what the plan reads
            at_hand, wanted = scratch.first_forms, refill[: len(refill) * tables.refills]
            for v in range(len(forms)):
                at_hand[v] = forms[v] if values[v].forced else ABSENT
                refill[v] = forms[v] if states[v].used and not values[v].forced else ABSENT
        count, _, replaying = trace(tables, scratch, at_hand, drops, order, lasting, wanted)
        if count < 0:
            peak, excess = math.inf, math.inf
            if not call:
                return peak, excess, seconds
            break
        forward_peak, forward_excess, storing = _forward(
            values, tables.ops, scratch, at_hand, floor
        )
        backward_peak, backward_excess = _backward(scratch.events, count, tables.ballast, floor)
        peak = max(peak, max(forward_peak, backward_peak))
        excess = max(excess, math.sqrt(forward_excess + backward_excess))
        seconds = seconds if call else replaying + storing
    for v in range(len(forms) * first_call):  # callers read `used` of the plan itself
        states[v].used = refill[v] != ABSENT
    return peak, excess, seconds
