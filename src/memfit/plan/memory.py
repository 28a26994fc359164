"""Adding up the bytes and seconds of a whole step."""

from __future__ import annotations

import math

from memfit._numba import compiled, compiled_helper
from memfit.plan.schedule import RUN, trace
from memfit.plan.tables import ABSENT, WHOLE, Array, Scratch, Tables


@compiled_helper
def _forward(
    tables: Tables, scratch: Scratch, forms: Array, floor: float
) -> tuple[float, float, float]:
    values, ops, states = tables.values, tables.ops, scratch.states
    added, passing = scratch.added, scratch.passing
    for index in range(len(added)):
        added[index], passing[index] = 0, 0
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
            passing[value.released] += value.bytes + value.code_workspace
            seconds += value.encode_seconds
    stored, peak, excess = 0, 0, 0.0
    for index in range(len(ops)):
        stored += added[index]
        total = stored + max(ops[index].during, ops[index].before + passing[index])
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
    """A step's peak bytes, how far it stands above `floor`, and the seconds that it adds.

    The middle figure is a norm over all ops and nodes. Unlike the peak, it falls when one of many
    equally high places does, which gives a search something to follow.
    """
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
    """`_step` for a plan. With `first_call`, count the call that has to refill it as well."""
    peak, excess, seconds = _step(tables, scratch, forms, drops, order, lasting, forms[:0], floor)
    if not first_call or peak == math.inf:
        return peak, excess, seconds
    bare, refill = scratch.bare, scratch.refill
    for v in range(len(forms)):
        forced = tables.values[v].forced
        bare[v] = forms[v] if forced else ABSENT
        refill[v] = forms[v] if scratch.states[v].used and not forced else ABSENT
    wanted = refill[: len(refill) * tables.refills]
    first = _step(tables, scratch, bare, drops, order, lasting, wanted, floor)
    for v in range(len(forms)):
        scratch.states[v].used = refill[v] != ABSENT
    return max(peak, first[0]), max(excess, first[1]), seconds
