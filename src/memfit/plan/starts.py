"""Plans for the search to start from: greedy ones, and those that people make by hand.

Annealing changes one or two values at a time, so it would be slow to find a regular pattern by
itself. For a chain of nine values, with K for kept, c for coded and . for rebuilt:

    lossless     K c K c K c K c K     no replays, and a code wherever there is one
    segmented    . . K . . K . . .     checkpoints between segments, as `checkpoint_sequential` has
    sqrt_n       . . K . . K K K K     the same, with the last segment kept

`greedy` tightens a given plan and `relaxed` loosens one, a value at a time.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from memfit.plan.goal import Goal, rank
from memfit.plan.problem import Plan, Problem
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import ABSENT, AWAY, CODE, NO_PRODUCER, WHOLE, Array

SMALL = 0.02
"""Values below this share of a typical saved one, such as a norm's statistics, start out kept."""
POLISHED = 200


def greedy(
    simulator: Simulator, goal: Goal, start: Choice, floor: float, simulations: int
) -> Choice:
    """Drop, code or send the value that saves most above `floor` per second, again and again."""
    choice = start.copy()
    now = simulator.run(choice, floor)
    best, best_rank = choice.copy(), rank(goal, now.peak, now.seconds)
    candidates = np.flatnonzero(simulator.free & (choice.forms != ABSENT)).tolist()
    has_code = simulator.tables.values["code_bytes"] > 0
    changes = [(-np.inf, v, ABSENT) for v in candidates]
    can_leave = simulator.tables.values["can_leave"] & (choice.forms == WHOLE)
    changes += [(-np.inf, v, AWAY) for v in np.flatnonzero(can_leave).tolist()]
    changes += [(-np.inf, v, CODE) for v in candidates if has_code[v]]
    if len(changes) >= simulations:  # it would not get past a first look at each
        return best
    heapq.heapify(changes)
    # A change is worth less as others are made, so only the heap's top needs a fresh figure.
    for _ in range(simulations):
        if not changes or best_rank < 0:
            break
        _, value, form = heapq.heappop(changes)
        before = choice.forms[value]
        if before in (ABSENT, form):
            continue
        choice.forms[value] = form
        then = simulator.run(choice, floor)
        cost = max(then.seconds - now.seconds, 0) + 1e-5 * goal.plain_seconds
        # About the fall in excess per second, but by squares, which add up over the step.
        worth = (now.excess**2 - then.excess**2) / (2 * now.excess + 1) / cost
        if not worth > 0 or then.seconds > goal.spare_seconds:
            choice.forms[value] = before
        elif changes and worth < -0.8 * changes[0][0]:  # the next one may be clearly better
            choice.forms[value] = before
            heapq.heappush(changes, (-worth, value, form))
        else:
            now = then
            if (now_rank := rank(goal, now.peak, now.seconds)) < best_rank:
                best, best_rank = choice.copy(), now_rank
    return best


def relaxed(simulator: Simulator, goal: Goal, start: Choice) -> Choice:
    """Keep more values, the costliest to rebuild first, while the plan fits or takes too long."""
    choice, values = start.copy(), simulator.tables.values
    now = simulator.run(choice, first_call=goal.first_call)
    candidates = np.flatnonzero(simulator.free & simulator.needed & (choice.forms != WHOLE))
    for value in candidates[
        np.argsort(-cost_per_byte(simulator)[candidates], kind="stable")
    ].tolist():
        too_slow = now.seconds > goal.spare_seconds
        if not too_slow and now.peak > goal.budget:
            break
        before = choice.forms[value]
        choice.forms[value] = CODE if before == ABSENT and values["code_bytes"][value] else WHOLE
        then = simulator.run(choice, first_call=goal.first_call)
        if then.seconds < now.seconds and (too_slow or then.peak <= goal.budget):
            now = then
        else:
            choice.forms[value] = before
    return choice


def polished(simulator: Simulator, goal: Goal, start: Choice) -> Choice:
    """Keep the few rebuilt values that cost most for their size. A walk seldom picks tiny ones."""
    choice = start.copy()
    now = simulator.run(choice)
    is_rebuilt = (
        simulator.free & (simulator.scratch.states["builds"] > 0) & (choice.forms == ABSENT)
    )
    candidates = np.flatnonzero(is_rebuilt)
    dearest = candidates[np.argsort(-cost_per_byte(simulator)[candidates], kind="stable")]
    for value in dearest[:POLISHED].tolist():
        choice.forms[value] = WHOLE
        then = simulator.run(choice)
        if rank(goal, then.peak, then.seconds) < rank(goal, now.peak, now.seconds):
            now = then
        else:
            choice.forms[value] = ABSENT
    return choice


def cost_per_byte(simulator: Simulator) -> Array:
    """For each value, its op's seconds per byte."""
    values, ops = simulator.tables.values, simulator.tables.ops
    per_byte: Array = ops["seconds"][values["producer"]] / (values["bytes"] + 1)
    return per_byte


class Segments:
    """Cuts the forward pass where few bytes cross, into segments that save about as much."""

    def __init__(self, simulator: Simulator) -> None:
        values, ops = simulator.tables.values, simulator.problem.ops
        self.producers = values["producer"].copy()
        last_reads = self.producers.tolist()
        for index, op in enumerate(ops):
            for value in op.inputs:
                last_reads[value] = index
        self.last_reads = np.array(last_reads, np.int32)
        made = self.producers != NO_PRODUCER
        sizes, starts = values["bytes"][made], self.producers[made] + 1

        def running_total(places: Array, amounts: Array) -> Array:
            return np.cumsum(np.bincount(places, amounts, len(ops) + 1))

        ends = self.last_reads[made] + 1
        self.crossing = running_total(starts, sizes) - running_total(ends, sizes)
        """At each op, the bytes that are made before it and read by it or later."""
        self.saved = running_total(starts, sizes * simulator.needed[made])
        """At each op, the bytes made so far that backward needs."""
        self._saved_before = self.saved[self.producers]
        self._boundaries: dict[int, Array] = {}

    def boundaries(self, count: int) -> Array:
        """A mask of the values that cross the cuts between about `count` segments."""
        if count not in self._boundaries:
            self._boundaries[count] = self._cut(self.saved[-1] / count)
        return self._boundaries[count]

    def _cut(self, share: float) -> Array:
        """Cut after about each `share` of saved bytes, at the narrowest place near there."""
        cuts = [0]
        while self.saved[-1] - self.saved[cuts[-1]] > 1.25 * share:
            ideal = self.saved[cuts[-1]] + share
            low, high = self.saved.searchsorted((ideal - share / 2, ideal + share / 2)).tolist()
            low = max(low, cuts[-1] + 1)
            window = slice(low, max(high, low + 1))
            distance = abs(self.saved[window] - ideal) / share
            cuts.append(low + int((self.crossing[window] * (1 + distance / 4)).argmin()))
        cuts.append(len(self.saved))
        following = np.repeat(cuts[1:], np.diff(cuts))[self.producers]
        crosses: Array = (following <= self.last_reads) & (self.producers != NO_PRODUCER)
        return crosses

    def tail(self, share: float) -> Array:
        """A mask of the values made while the last `share` of all saved bytes are."""
        late: Array = self._saved_before >= (1 - share) * self.saved[-1]
        return late


def segmented(simulator: Simulator) -> Iterator[Choice]:
    """Checkpointing by segments: of many lengths, selective or not, and sparing the last ones."""
    values, needed = simulator.tables.values, simulator.needed
    sizes = values["bytes"][needed & simulator.free]
    if not sizes.any():
        return
    small = needed & (values["bytes"] < SMALL * np.average(sizes, weights=sizes))
    costs = cost_per_byte(simulator)
    segments, uncoded = Segments(simulator), values["code_bytes"] == 0

    # No segments: keep what is costly to rebuild, also where backward does not need it itself.
    by_cost = np.argsort(np.where(simulator.free, costs, np.inf), kind="stable")
    cheaper_bytes = np.cumsum((values["bytes"] * simulator.free)[by_cost])
    places = np.searchsorted(cheaper_bytes, np.linspace(0.1, 0.95, 18) * cheaper_bytes[-1])
    selections = [small | (costs >= costs[by_cost[place]]) for place in places]
    for selected in selections:
        for share in np.linspace(0, 0.7, 8):
            yield simulator.choose((selected | (needed & segments.tail(share))) & uncoded, needed)

    # Segments: also keep nothing more, or the costliest 10, 25 or 40 % of the bytes.
    selections = [small, *(needed & selections[place] for place in (16, 13, 10))]
    most = max(2, min(len(sizes) // 2, 8 * len(sizes) ** 0.5))
    for count in sorted({round(count) for count in np.geomspace(1, most, 16)}):
        boundaries = segments.boundaries(count)
        yield simulator.choose(boundaries)
        if count <= 2 * len(sizes) ** (1 / 3):
            yield from _nested(simulator, segments, count, len(sizes))
        for share in (0, 0.5 / count, 0.1, 0.25, 0.5):
            spared = boundaries | (needed & segments.tail(share))
            for selected in selections:
                yield simulator.choose(spared | (selected & uncoded), needed)


def _nested(simulator: Simulator, segments: Segments, count: int, saved: int) -> Iterator[Choice]:
    """Segments within segments: a replay holds only the cuts of the next level down."""
    for levels in (2, 3, 4):
        for fan in {2, 3, max(count, 2), 2 * count}:
            if count * fan ** (levels - 1) > saved:
                continue
            choice = simulator.choose(segments.boundaries(count), simulator.needed)
            choice.drops[:] = levels - 1
            for level in reversed(range(1, levels)):
                choice.drops[segments.boundaries(count * fan**level)] = level - 1
            yield choice


def lossless(simulator: Simulator) -> Choice:
    """Replay nothing, and code whatever has a code."""
    needed = simulator.needed
    return simulator.choose(needed & (simulator.tables.values["code_bytes"] == 0), needed)


def sqrt_n(problem: Problem) -> Plan:
    """The classic plan: about √n equal segments, each but the last replayed once."""
    simulator = Simulator(problem)
    segments = Segments(simulator)
    if not segments.saved[-1]:
        return Plan()
    count = max(round((segments.saved[-1] / max(np.median(segments.crossing), 1)) ** 0.5), 1)
    cuts = segments.boundaries(min(count, len(problem.ops)))
    last = segments.producers > segments.producers[cuts].max(initial=NO_PRODUCER)
    return simulator.plan_of(simulator.choose(cuts | (simulator.needed & last)))
