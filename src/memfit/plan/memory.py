"""Adding up the bytes and seconds of a whole step."""

from __future__ import annotations

import numpy as np

from memfit.plan.schedule import RUN, trace
from memfit.plan.tables import ABSENT, WHOLE, Array, Scratch, Tables, compiled


@compiled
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
        excess += max(total - floor, 0.0) ** 2
    return float(peak), excess, seconds


@compiled
def simulate(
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
        return np.inf, np.inf, np.inf
    peak, excess, forward_seconds = _forward(tables, scratch, forms, floor)
    stored, highest = tables.ballast, 0
    for index in range(count):
        event = scratch.events[index]
        stored += event.gained
        highest = max(highest, stored + event.extra)
        stored -= event.lost
        if event.kind == RUN:
            peak = max(peak, float(highest))
            excess += max(highest - floor, 0.0) ** 2
            highest = 0
    return peak, excess**0.5, seconds + forward_seconds


@compiled
def simulate_with_first_call(
    tables: Tables,
    scratch: Scratch,
    forms: Array,
    drops: Array,
    order: Array,
    lasting: Array,
    floor: float,
    first_call: bool,
) -> tuple[float, float, float]:
    """`simulate` a plan. With `first_call`, count the call that has to refill it as well."""
    peak, excess, seconds = simulate(
        tables, scratch, forms, drops, order, lasting, forms[:0], floor
    )
    if not first_call or peak == np.inf:
        return peak, excess, seconds
    bare, refill = forms.copy(), forms.copy()
    for v in range(len(forms)):
        if tables.values[v].forced or not scratch.states[v].used:
            refill[v] = ABSENT
        if not tables.values[v].forced:
            bare[v] = ABSENT
    first = simulate(tables, scratch, bare, drops, order, lasting, refill, floor)
    for v in range(len(forms)):
        scratch.states[v].used = refill[v] != ABSENT
    return max(peak, first[0]), max(excess, first[1]), seconds
