"""When each copy between the device and the host starts, and how long the device waits for it.

The link is a second timeline beside the device's own. A fetch is hidden if it starts early enough,
but its bytes count from that moment on. Its *lead* is the number of events that it runs beside:

    device    replay   run   replay   run   wait . decode b   run
    link            fetch a ........ fetch b .....
                                     └─ a lead of 2 ─┘

Each fetch starts as early as it must for all later ones to be in time, unless that would raise the
level above the ceiling. Then the device waits instead. So copies never cost a plan its budget.

A copy to the host is the same thing backwards in time. It starts when the model lets go of the
value, and the bytes count until it has landed. So `_place` serves for both.

A plan stores its leads. At other sizes, and in another order of nodes, they give the same actions.
"""

from __future__ import annotations

import math

from memfit.plan.schedule import APPROACH, DECODE, REPLAY, RUN
from memfit.plan.tables import AWAY, LEADS, NO_WEIGHT, RESIDENT, Array, Scratch, Tables
from memfit.utils._numba import compiled, compiled_helper

CAUTION = 1.3
"""Kernels and copies were timed alone. So where there is room, a copy gets this much more time."""
INTERFERENCE = 0.02
"""The share of a fetch that kernels feel even if it is hidden, since it writes to their memory."""


@compiled_helper
def _place(
    levels: Array, scratch: Scratch, count: int, leads: Array, ceiling: float, is_choosing: bool
) -> float:
    """Give the first `count` transfers their starts and add their bytes. Returns the waiting."""
    transfers, times = scratch.transfers, scratch.times
    due = math.inf
    for index in range(count - 1, -1, -1):
        transfer = transfers[index]
        due = min(due, times[transfer.use]) - CAUTION * transfer.seconds
        transfer.due = due - transfer.seconds / 2

    previous_start, passed = 0, 0
    link_is_free_at, delay_at_start, delay = 0.0, 0.0, 0.0
    for index in range(count):
        transfer = transfers[index]
        start, lead = transfer.use, leads[transfer.value, transfer.column]
        earliest = max(transfer.earliest, previous_start if is_choosing else start - lead)
        while start > earliest:
            is_in_time = times[start] <= transfer.due
            if is_choosing and (is_in_time or levels[start - 1] + transfer.bytes > ceiling):
                break
            start -= 1
            levels[start] += transfer.bytes
        transfer.start = previous_start = start
        if is_choosing:  # the last column serves several fetches, and has to suit them all
            leads[transfer.value, transfer.column] = min(lead, transfer.use - start)

        # All that the device has waited so far has put off this start too.
        while passed < index and transfers[passed].use <= start:
            delay_at_start = transfers[passed].delay
            passed += 1
        link_is_free_at = max(link_is_free_at, times[start] + delay_at_start) + transfer.seconds
        transfer.delay = delay = max(delay, link_is_free_at - times[transfer.use])
    return delay


@compiled_helper
def _add(
    tables: Tables, scratch: Scratch, count: int, v: int, column: int, earliest: int, use: int
) -> int:
    transfer, nbytes = scratch.transfers[count], tables.values[v].bytes
    transfer.bytes, transfer.seconds = nbytes, nbytes * tables.link.seconds_per_byte
    transfer.value, transfer.column = v, column
    transfer.earliest, transfer.use = min(earliest, use), use
    return count + 1


@compiled_helper
def _add_fetch(
    tables: Tables, scratch: Scratch, forms: Array, count: int, v: int, column: int, use: int
) -> tuple[int, float]:
    """Returns the new count, and the seconds of it that nothing can hide."""
    value = tables.values[v]
    origin = v if value.weight == NO_WEIGHT else value.weight
    if forms[origin] == RESIDENT:
        return count, 0.0
    if value.is_pageable:
        return count, value.bytes * tables.link.pageable_seconds_per_byte
    # One copy of a thing is under way at a time.
    earliest, scratch.states[origin].last_fetch = scratch.states[origin].last_fetch + 1, use
    unhidden = INTERFERENCE * value.bytes * tables.link.seconds_per_byte
    if value.weight != NO_WEIGHT:  # the schedule has counted any other's
        unhidden += value.sending_seconds
    return _add(tables, scratch, count, v, column, earliest, use), unhidden


@compiled_helper
def forward_transfers(
    tables: Tables, scratch: Scratch, forms: Array, leads: Array, ceiling: float, is_choosing: bool
) -> float:
    """Adds to `scratch.op_levels`, and returns the seconds added."""
    values, levels, times = tables.values, scratch.op_levels, scratch.times
    end = len(tables.ops) - 1
    times[0] = 0.0
    for index in range(end):
        times[index + 1] = times[index] + tables.link.pace * tables.ops[index].first_seconds

    count, seconds = 0, 0.0
    for v in range(len(values)):
        scratch.states[v].last_fetch = -1
        if values[v].weight != NO_WEIGHT:
            count, waiting = _add_fetch(tables, scratch, forms, count, v, 0, values[v].producer)
            seconds += waiting
    seconds += _place(levels, scratch, count, leads, ceiling, is_choosing)

    count = 0
    for v in tables.link.by_release:
        if forms[v] == AWAY and (scratch.states[v].used or values[v].forced):
            count = _add(tables, scratch, count, v, 0, 0, max(end - values[v].released, 0))
    _reverse(levels, end)
    _reverse(times, end + 1)
    for index in range(end + 1):
        times[index] = -times[index]
    start = times[0]
    for index in range(end + 1):
        times[index] -= start
    seconds += _place(levels, scratch, count, leads, ceiling, is_choosing)
    _reverse(levels, end)
    return seconds


@compiled_helper
def _reverse(items: Array, count: int) -> None:
    for low in range(count // 2):
        high = count - 1 - low
        items[low], items[high] = items[high], items[low]


@compiled
def backward_transfers(
    tables: Tables,
    scratch: Scratch,
    events_count: int,
    forms: Array,
    leads: Array,
    is_refilling: bool,
    ceiling: float,
    is_choosing: bool,
) -> tuple[int, float]:
    """Adds to `scratch.event_levels`. Returns the count of transfers, and the seconds added."""
    values, ops, nodes, edges = tables.values, tables.ops, tables.nodes, tables.edges
    states, events, times = scratch.states, scratch.events, scratch.times
    # A refill fetches as it goes. It ends with the second approach.
    first = 1 if is_refilling else 0
    while first < events_count and events[first].kind != APPROACH:
        first += 1
    for v in range(len(values)):
        states[v].fetches, states[v].last_fetch = 0, first

    count, seconds, now = 0, 0.0, 0.0
    for index in range(first, events_count):
        kind, subject = events[index].kind, events[index].subject
        times[index] = now
        position, end = 0, 0
        if kind == REPLAY:
            now += tables.link.pace * ops[subject].first_seconds
            position, end = ops[subject].outputs, ops[subject].end
        elif kind == RUN:
            now += tables.link.pace * nodes[subject].seconds
            position, end = nodes[subject].fetches, nodes[subject].needs
        elif kind == DECODE and states[subject].is_away:
            end = 1
        for edge in range(position, end):
            v = subject if kind == DECODE else edges[edge]
            if kind == DECODE or values[v].weight != NO_WEIGHT:
                states[v].fetches += 1
                column = min(states[v].fetches, LEADS - 1)
                count, waiting = _add_fetch(tables, scratch, forms, count, v, column, index)
                seconds += waiting
                if kind == RUN and forms[v] != RESIDENT:  # it may be read as late as that
                    for later in range(index, min(index + 2, events_count)):
                        scratch.event_levels[later] += values[v].bytes
    return count, seconds + _place(
        scratch.event_levels, scratch, count, leads, ceiling, is_choosing
    )
