"""Plans for the search to start from: a greedy one, and those that people make by hand."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from memfit.plan.goal import Goal, rank
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import ABSENT, CODE, PINNED, Array

SMALL = 0.02
"""Values below this share of a typical saved one, such as a norm's statistics, start out kept."""


def greedy(simulator: Simulator, goal: Goal, floor: float, simulations: int) -> Choice:
    """From keeping everything, make the change that saves most per second, again and again."""
    choice = simulator.choose(simulator.needed)
    now = simulator.run(choice, floor)
    best, best_rank = choice.copy(), rank(goal, now.peak, now.seconds)
    candidates = np.flatnonzero(simulator.needed & simulator.free).tolist()
    has_code = simulator.tables.values["code_bytes"] > 0
    changes = [(-np.inf, v, ABSENT) for v in candidates]
    changes += [(-np.inf, v, CODE) for v in candidates if has_code[v]]
    heapq.heapify(changes)
    # A change is worth less as others are made, so only the heap's top needs a fresh figure.
    for _ in range(simulations):
        if not changes or best_rank < 0:
            break
        _, value, form = heapq.heappop(changes)
        before = choice.forms[value]
        if before == ABSENT:
            continue
        choice.forms[value] = form
        then = simulator.run(choice, floor)
        cost = max(then.seconds - now.seconds, 0) + 1e-5 * goal.plain_seconds
        worth = (now.excess**2 - then.excess**2) / (2 * now.excess + 1) / cost
        if not worth > 0 or then.seconds > goal.spare_seconds:
            choice.forms[value] = before
        elif changes and worth < -0.8 * changes[0][0]:
            choice.forms[value] = before
            heapq.heappush(changes, (-worth, value, form))
        else:
            now = then
            if (now_rank := rank(goal, now.peak, now.seconds)) < best_rank:
                best, best_rank = choice.copy(), now_rank
    return best


class Segments:
    """Cuts the forward pass where few bytes cross, into stretches that save about as much."""

    def __init__(self, simulator: Simulator) -> None:
        values, ops = simulator.tables.values, simulator.problem.ops
        self.producers = values["producer"]
        self.last_reads = self.producers.copy()
        for index, op in enumerate(ops):
            self.last_reads[list(op.inputs)] = index
        made = self.producers != PINNED
        sizes, starts = values["bytes"][made], self.producers[made] + 1

        def running_total(places: Array, amounts: Array) -> Array:
            return np.cumsum(np.bincount(places, amounts, len(ops) + 1))

        ends = self.last_reads[made] + 1
        self.crossing = running_total(starts, sizes) - running_total(ends, sizes)
        self.saved = running_total(starts, sizes * simulator.needed[made])

    def boundaries(self, count: int) -> Array:
        """A mask of the values that cross the cuts between about `count` stretches."""
        share = self.saved[-1] / count
        cuts = [0]
        while self.saved[-1] - self.saved[cuts[-1]] > 1.25 * share:
            ideal = self.saved[cuts[-1]] + share
            low, high = np.searchsorted(self.saved, [ideal - share / 2, ideal + share / 2])
            window = slice(low, max(high, low + 1))
            distance = abs(self.saved[window] - ideal) / share
            cuts.append(low + int(np.argmin(self.crossing[window] * (1 + distance / 4))))
        cuts.append(len(self.saved))
        following = np.array(cuts)[np.searchsorted(cuts, self.producers, side="right")]
        crosses: Array = following <= self.last_reads
        return crosses

    def tail(self, share: float) -> Array:
        """A mask of the values made while the last `share` of all saved bytes are."""
        late: Array = self.saved[self.producers] >= (1 - share) * self.saved[-1]
        return late


def segmented(simulator: Simulator) -> Iterator[Choice]:
    """Checkpointing by stretches: of many lengths, selective or not, and sparing the last ones."""
    values, needed = simulator.tables.values, simulator.needed
    sizes = values["bytes"][needed & simulator.free]
    if not sizes.any():
        return
    small = needed & (values["bytes"] < SMALL * np.average(sizes, weights=sizes))
    dearness = simulator.tables.ops["seconds"][values["producer"]] / (values["bytes"] + 1)
    levels = np.quantile(dearness[needed & simulator.free], [0.9, 0.7, 0.5])
    selections = [small, *(small | (needed & (dearness > level)) for level in levels)]
    segments = Segments(simulator)
    most = max(2, min(len(sizes) // 2, 8 * len(sizes) ** 0.5))
    for count in sorted({round(count) for count in np.geomspace(1, most, 16)}):
        boundaries = segments.boundaries(count)
        yield simulator.choose(boundaries)
        for share in (0, 0.5 / count, 0.1, 0.25, 0.5):
            spared = boundaries | (needed & segments.tail(share))
            for selected in selections:
                yield simulator.choose(spared | (selected & (values["code_bytes"] == 0)), needed)


def lossless(simulator: Simulator) -> Choice:
    """Replay nothing, and code whatever has a code."""
    needed = simulator.needed
    return simulator.choose(needed & (simulator.tables.values["code_bytes"] == 0), needed)
