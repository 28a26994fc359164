"""Plans for the search to start from, where there is a link to the host.

Each of the `cuts` is sent there, with as many of its last values on the device as the budget
allows. Likewise, offloaded weights become residents where a plan leaves room.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from memfit.plan.cuts import cheapest_cuts
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.starts import SMALL, Segments
from memfit.plan.tables import AWAY, RESIDENT, WHOLE, Array

GOLDEN = 0.618034
"""Any number of its multiples, less their whole parts, lie evenly between 0 and 1."""


def offloading(simulator: Simulator, budget: int) -> Iterator[Choice]:
    values = simulator.tables.values
    if not values["can_leave"].any():
        return
    sizes = values["bytes"][values["can_leave"]]
    worth_sending = values["can_leave"] & (
        values["bytes"] >= SMALL * np.average(sizes, None, sizes)
    )
    latest_first = np.argsort(-values["released"], kind="stable")
    tight = simulator.with_ceiling(0)
    for kept, coded in [*cheapest_cuts(simulator), *_checkpoints(simulator)]:
        choice = simulator.choose(kept, coded)
        leaving = worth_sending & (choice.forms == WHOLE)
        choice.forms[leaving] = AWAY
        yield choice

        # The last values are the first to be needed, and their copies are the hardest to hide.
        later_bytes = np.empty(len(values), np.int64)
        later_bytes[latest_first] = np.cumsum((values["bytes"] * leaving)[latest_first])
        beyond_the_host = max(later_bytes.max() - simulator.tables.link.host_bytes, 0)
        spare = budget + beyond_the_host - tight.run(choice).peak
        for share in (0.3, 0.6, 0.8, 0.95) if spare > 0 else ():
            partly = choice.copy()
            partly.forms[leaving & (later_bytes <= share * spare)] = WHOLE
            yield partly


def with_residents(simulator: Simulator, choice: Choice, budget: int) -> Iterator[Choice]:
    """The same choice with as many weights as fit, leaving more or less room to fetch ahead."""
    values, link = simulator.tables.values, simulator.problem.link
    firsts = np.flatnonzero(values["weight"] == np.arange(len(values)))
    if link is None or not len(firsts):
        return
    bare = choice.copy()
    bare.forms[simulator.is_weight] = simulator.forced_forms[simulator.is_weight]
    # The last weight, such as a language model's head, is the first that backward reads.
    with_the_last, last = bare.copy(), np.flatnonzero(simulator.is_weight)[-1]
    if simulator.free[last]:
        with_the_last.forms[last] = WHOLE
    # The largest is the hardest to fetch ahead.
    with_the_largest, largest = bare.copy(), firsts[values["bytes"][firsts].argmax()]
    if values["bytes"][largest] <= link.resident_bytes:
        with_the_largest.forms[largest] = RESIDENT

    # Those that are read most come first. Others are spread, to give the link a rest all along.
    reads = np.bincount(values["weight"][simulator.is_weight], minlength=len(values))[firsts]
    spread = np.arange(len(firsts)) * GOLDEN % 1
    order = firsts[np.lexsort((spread, -reads, ~values["is_pageable"][firsts]))]
    typical = np.average(values["bytes"][firsts], None, values["bytes"][firsts] ** 0.5)
    for start in (with_the_largest, bare, with_the_last):
        yield start
        spare = budget - simulator.with_ceiling(0).run(start, first_call=True).peak
        for under_way in (0, 1, 2, 4, 8):
            taken, filled = values["bytes"][start.forms == RESIDENT].sum(), start.copy()
            room = min(spare - under_way * typical, link.resident_bytes - taken)
            for value, nbytes in zip(order.tolist(), values["bytes"][order].tolist(), strict=True):
                if nbytes <= room and filled.forms[value] != RESIDENT:
                    filled.forms[value] = RESIDENT
                    room -= nbytes
            yield filled


def _checkpoints(simulator: Simulator) -> Iterator[tuple[Array, Array]]:
    """A cut does not see how much a long replay holds at once, and segments bound that."""
    needed, segments = simulator.needed, Segments(simulator)
    coded = needed & (simulator.tables.values["code_bytes"] > 0)
    yield needed & ~coded, coded
    most = max(int((needed & simulator.free).sum()) // 4, 2)
    for count in sorted({round(count) for count in np.geomspace(2, most, 8)}):
        yield segments.boundaries(count), coded
