"""Plans for the search to start from, where there is a link to the host.

The host has room for much, so the question is less how many bytes to save than which. If each saved
byte has a price in seconds, and no op is replayed twice, the cheapest choice is a minimum cut:

    price    saved, of  x → linear → gelu → linear
    low      all that backward reads
    medium   the products' results, while gelu is replayed
    high     `x` alone

Each cut is tried with as many of its last values on the device as the budget allows. Likewise,
offloaded weights become residents where a plan leaves room.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from memfit.plan.simulator import Choice, Simulator
from memfit.plan.starts import SMALL, Segments, cost_per_byte
from memfit.plan.tables import AWAY, NO_PRODUCER, RESIDENT, WHOLE, Array

PRICES = 28
RAMP = 1.6
"""The first values cost so much more than the last. Equal layers then change sides one by one."""
UNITS = 2**29
"""SciPy's capacities are 32-bit integers. Replaying every op costs so many."""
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
    for kept, coded in _cuts(simulator):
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


def _cuts(simulator: Simulator) -> list[tuple[Array, Array]]:
    """Pairs of masks: the values to keep, and those to code."""
    if simulator.cuts:
        return simulator.cuts
    values, needed, segments = simulator.tables.values, simulator.needed, Segments(simulator)
    uncoded = values["code_bytes"] == 0
    found = [(needed & uncoded, needed)]
    if (candidates := values["can_leave"] & simulator.free).any():
        costs = np.sort(cost_per_byte(simulator)[candidates]) + 1e-18
        network = _Network(simulator)
        for price in np.geomspace(costs[len(costs) // 10], 4 * costs[-len(costs) // 50], PRICES):
            found.append(network.cut(price))
    # A cut does not see how much a long replay holds at once, and segments bound that.
    most = max(int((needed & candidates).sum()) // 4, 2)
    for count in sorted({round(count) for count in np.geomspace(2, most, 8)}):
        found.append((segments.boundaries(count), needed & ~uncoded))
    simulator.cuts += {kept.tobytes(): (kept, coded) for kept, coded in found}.values()
    return simulator.cuts


class _Network:
    """A vertex on the source's side is a value that backward has to have, or an op that it replays.

    source ──► each value that a node reads     cut: it is coded, if it can be
    value ──► its op                            cut: it is saved
    op ──► its inputs                           never cut
    op ──► sink                                 cut: it is replayed
    """

    def __init__(self, simulator: Simulator) -> None:
        self._values, self._ops = values, ops = simulator.tables.values, simulator.tables.ops
        self._source, self._sink = len(values) + len(ops), len(values) + len(ops) + 1
        self._needed = np.flatnonzero(simulator.needed & ~values["forced"])
        self._made = np.flatnonzero((values["producer"] != NO_PRODUCER) & ~values["forced"])
        reads = [(index, v) for index, op in enumerate(simulator.problem.ops) for v in op.inputs]
        readers, read = np.array(reads, np.int64).reshape(-1, 2).T
        every_op, makers = np.arange(len(ops)), values["producer"][self._made]
        tails = np.full(len(self._needed), self._source), self._made
        heads = self._needed, len(values) + makers
        self._tails = np.concatenate([*tails, len(values) + readers, len(values) + every_op])
        self._heads = np.concatenate([*heads, read, np.full(len(ops), self._sink)])
        self._reads = len(reads)
        self._can_be_saved = simulator.free & ~simulator.is_weight

    def cut(self, price: float) -> tuple[Array, Array]:
        # SciPy takes a third of a second to import, and only plans with a link need it.
        from scipy.sparse import csgraph, csr_array

        values = self._values
        prices = price * np.geomspace(RAMP, 1, len(values))
        saving = prices * values["bytes"] + values["copy_seconds"]
        coding = prices * values["code_bytes"] + values["encode_seconds"] + values["decode_seconds"]
        seconds = [
            np.where(values["code_bytes"] > 0, coding, np.inf)[self._needed],
            np.where(self._can_be_saved, saving, np.inf)[self._made],
            np.full(self._reads, np.inf),
            self._ops["seconds"],
        ]
        scale = UNITS / (self._ops["seconds"].sum() + 1e-12)
        capacities = np.minimum(np.concatenate(seconds) * scale + 1, 2 * UNITS).astype(np.int32)
        ends = self._tails.astype(np.int32), self._heads.astype(np.int32)
        graph = csr_array((capacities, ends), shape=(self._sink + 1, self._sink + 1))
        residual = graph - csgraph.maximum_flow(graph, self._source, self._sink).flow
        residual.eliminate_zeros()
        reached = np.zeros(self._sink + 1, np.bool_)
        reached[csgraph.breadth_first_order(residual, self._source, return_predecessors=False)] = 1
        is_wanted, is_replayed = reached[: len(values)], reached[len(values) + values["producer"]]
        coded = np.zeros(len(values), np.bool_)
        coded[self._needed] = ~is_wanted[self._needed]
        return is_wanted & ~is_replayed, coded
