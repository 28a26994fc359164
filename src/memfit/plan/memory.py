"""Adding up the bytes and seconds of a whole step under a plan. This is the search's inner loop.

In the forward pass, a kept value adds its bytes from the op at which the model lets go of it. In
backward, the schedule's events are summed up in order. With values of 4 bytes, one of them kept:

    event       gained   extra   lost     level
    APPROACH    4        0       0        4         the kept value
    REPLAY      4        1       0        9         its result, and a workspace
    RUN         0        3       8        11        gradients; then both values are freed

Besides the peak there is the *excess*: the 2-norm, over all ops and nodes, of the bytes above a
`floor`. Unlike the peak, it falls when one of many equally high places does, which gives a search
something to follow. Both are first taken as if copies to and from the host took no time. Those then
get the room that is left.
"""

from __future__ import annotations

import math

from memfit.plan.schedule import RUN, trace
from memfit.plan.tables import ABSENT, AWAY, CODE, LEADS, RESIDENT, WHOLE, Array, Scratch, Tables
from memfit.plan.transfers import backward_transfers, forward_transfers
from memfit.utils._numba import compiled, compiled_helper

UNSET = 2**30
"""A lead that has yet to be chosen."""


@compiled_helper
def _forward(
    values: Array, ops: Array, scratch: Scratch, forms: Array, constant: int, floor: float
) -> tuple[float, float, float]:
    """The peak, the squared excess and the added seconds. `trace` must have set `used`."""
    states, added, encoding = scratch.states, scratch.added, scratch.encoding
    for index in range(len(added)):
        added[index], encoding[index] = 0, 0
    seconds = 0.0
    for v in range(len(values)):
        value = values[v]
        if states[v].is_shared:  # the ops' own levels have counted it
            added[value.producer] -= value.bytes
            added[value.released] += value.bytes
        if forms[v] == ABSENT or not (states[v].used or value.forced):
            continue
        if forms[v] == WHOLE:
            added[value.released] += value.bytes
            seconds += value.copy_seconds
        elif forms[v] == AWAY:
            seconds += value.sending_seconds
        elif forms[v] == CODE:
            added[value.released] += value.code_bytes
            # While it is encoded, just before that op, the whole value is there as well.
            encoding[value.released] += value.bytes + value.code_workspace
            seconds += value.encode_seconds
    stored, peak, excess = constant, 0, 0.0
    for index in range(len(ops)):
        stored += added[index]
        total = stored + max(ops[index].during, ops[index].before + encoding[index])
        scratch.op_levels[index] = total
        peak = max(peak, total)
        excess += (total - floor) * (total - floor) if total > floor else 0.0
    return float(peak), excess, seconds


@compiled_helper
def _backward(scratch: Scratch, count: int, ballast: int, floor: float) -> tuple[float, float]:
    """The peak and the squared excess."""
    stored, highest, peak, excess = ballast, 0, 0, 0.0
    for index in range(count):
        event = scratch.events[index]
        stored += event.gained
        if len(scratch.event_levels):
            scratch.event_levels[index] = stored + event.extra
        highest = max(highest, stored + event.extra)
        stored -= event.lost
        if event.kind == RUN:
            peak = max(peak, highest)
            excess += (highest - floor) * (highest - floor) if highest > floor else 0.0
            highest = 0
    return float(peak), excess


@compiled_helper
def _host_and_residents(values: Array, states: Array, forms: Array) -> tuple[int, int]:
    """The bytes that are sent to the host, and those of the weights that stay on the device."""
    sent, resident = 0, 0
    for v in range(len(values)):
        if forms[v] == AWAY and (states[v].used or values[v].forced):
            sent += values[v].bytes
        elif forms[v] == RESIDENT:
            resident += values[v].bytes
    return sent, resident


@compiled_helper
def _highest(levels: Array, count: int) -> float:
    highest = 0
    for index in range(count):
        highest = max(highest, levels[index])
    return float(highest)


@compiled
def simulate(
    tables: Tables,
    scratch: Scratch,
    forms: Array,
    drops: Array,
    leads: Array,
    order: Array,
    lasting: Array,
    floor: float,
    first_call: bool,
) -> tuple[float, float, float]:
    """The peak, excess and added seconds. With `first_call` the first two cover a refill too.

    If `leads` is empty they are chosen, and left in `scratch.leads`.
    """
    values, states, refill, link = tables.values, scratch.states, scratch.refill, tables.link
    at_hand, wanted = forms, refill[:0]
    for v in range(len(forms)):
        forms[v], drops[v] = forms[values[v].like], drops[values[v].like]
    is_choosing = len(leads) == 0
    if is_choosing:
        leads = scratch.leads
        for v in range(len(forms) * link.is_used):
            for column in range(LEADS):
                leads[v, column] = UNSET
    for v in range(len(forms) * link.is_used):
        is_resident = values[v].shares_resident and forms[values[v].weight] == RESIDENT
        states[v].is_shared = is_resident and forms[v] != WHOLE
    peak, excess, seconds = 0.0, 0.0, math.inf
    sent, resident = 0, 0
    for call in range(2 if first_call else 1):
        if call:  # a first one has only the forced values at hand, and refills what the plan reads
            at_hand, wanted = scratch.first_forms, refill[: len(refill) * tables.refills]
            for v in range(len(forms)):
                at_hand[v] = forms[v] if values[v].forced else ABSENT
                if values[v].forced and values[v].can_leave:
                    at_hand[v] = AWAY
                refill[v] = forms[v] if states[v].used and not values[v].forced else ABSENT
        count, _, replaying = trace(tables, scratch, at_hand, drops, order, lasting, wanted)
        if count < 0:
            peak, excess = math.inf, math.inf
            if not call:
                return peak, excess, seconds
            break
        if link.is_used and not call:
            sent, resident = _host_and_residents(values, states, forms)
        # What the host has no room for stays on the device.
        constant = resident + max(sent - link.host_bytes, 0)
        forward_peak, forward_excess, storing = _forward(
            values, tables.ops, scratch, at_hand, constant, floor
        )
        backward_peak, backward_excess = _backward(scratch, count, tables.ballast + constant, floor)
        peak = max(peak, max(forward_peak, backward_peak))
        excess = max(excess, math.sqrt(forward_excess + backward_excess))
        seconds = seconds if call else replaying + storing
        if not link.is_used:
            continue

        ceiling = max(peak, link.ceiling)
        _, waiting = backward_transfers(
            tables, scratch, count, forms, leads, len(wanted) > 0, ceiling, is_choosing and not call
        )
        if not call:
            waiting += forward_transfers(tables, scratch, forms, leads, ceiling, is_choosing)
            pageable = max(sent - link.pinned_bytes, 0)
            seconds += waiting + 2 * pageable * link.pageable_seconds_per_byte
            for v in range(len(forms) * is_choosing):
                for column in range(LEADS):
                    leads[v, column] %= UNSET
        peak = max(peak, _highest(scratch.op_levels, len(tables.ops)))
        peak = max(peak, _highest(scratch.event_levels, count))
    for v in range(len(forms) * first_call):  # callers read `used` of the plan itself
        states[v].used = refill[v] != ABSENT
    return peak, excess, seconds
