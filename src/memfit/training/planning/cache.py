"""The plans of one optimized model or function: finding them again, and making new ones.

There are two keys, because a call's kind is certain only once it has run:

    before a call    its `Inputs`    a guess at the entry whose plan it should follow
    after it         its tape        the entry that it really belongs to, analyzed if it is new
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import TypeVar

from memfit.budgets import LEAST_BYTES
from memfit.collector import without_collecting
from memfit.training.analysis.analysis import Analysis
from memfit.training.planning.inputs import NEAR, Inputs
from memfit.training.planning.planner import Decision, Planner
from memfit.training.runtime.fast_path.template import Template
from memfit.training.settings import Settings

Key = TypeVar("Key")
Item = TypeVar("Item")
REMEMBERED = 48
"""How many kinds of call keep their plans."""
RECENT = 4
"""A size that comes again within so many resized calls gets a plan of its own."""
LOWERING = 0.93
"""The share of a plan's peak that is tried next, after memory has run out under it."""
NEGLIGIBLE = 0.002
"""Dropped outputs that are less than this share of the plain peak are taken to be held."""


class CacheEntry:
    """All calls with one tape.

    Whether the caller holds on to outputs such as logits or a key-value cache shows only when
    backward starts. So that is when a plan is made, and each call expects what the last one did.
    """

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self.analysis, self.settings = analysis, settings
        self.optional = frozenset(analysis.survivors.keys() - analysis.roots)
        """What a budget may count on the caller to drop: all but what the loss is taken of."""
        self.observed = self.optional if settings.budget == "min" else frozenset(analysis.survivors)
        self._start_over(None)
        self.template: Template | None = None
        """One of its calls, by which later ones can take the fast path."""

    def _start_over(self, room: int | None) -> None:
        self._room = room
        self.holding_all = Planner(self.analysis, self.settings, frozenset(), room)
        self._planners = {frozenset[int](): self.holding_all}
        self.decisions: dict[Planner, Decision] = {}
        self.expected: Decision | None = None

    def lower(self, failed: Decision) -> None:
        """Memory has run out under this plan, so the next must take less, if any can."""
        room = int(LOWERING * failed.peaks.first)
        lowered = Planner(self.analysis, self.settings, failed.planner.dropped, room)
        self._start_over(room if lowered.surely_fits else max(room, lowered.minimum_bytes))

    def planner_for(self, dropped: frozenset[int]) -> Planner:
        sizes = self.analysis.survivors
        if sum(sizes[value] for value in dropped) < NEGLIGIBLE * self.holding_all.plain_bytes:
            return self.holding_all
        if dropped not in self._planners:
            self._planners[dropped] = Planner(self.analysis, self.settings, dropped, self._room)
        return self._planners[dropped]

    def minimum_bytes(self, decision: Decision) -> int:
        """The least budget that works for a caller who drops what this one did."""
        dropped = decision.planner.dropped
        least = self.planner_for(dropped & self.optional).minimum_bytes
        if dropped - self.optional:
            return least
        return min(least, max(decision.peaks.first, LEAST_BYTES))


class PlanCache:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.made = 0
        self._by_tape: OrderedDict[Hashable, CacheEntry] = OrderedDict()
        self._by_inputs: OrderedDict[Inputs, CacheEntry] = OrderedDict()
        self._resized: deque[int] = deque(maxlen=RECENT)

    def expected_for(self, inputs: Inputs) -> CacheEntry | None:
        """That of the last call with such inputs."""
        return self._by_inputs.get(inputs)

    def reusable_for(self, inputs: Inputs) -> CacheEntry | None:
        """The entry with the nearest larger inputs, if its plan suits these too."""
        found, nearest = None, 0.0
        for other, entry in self._by_inputs.items():
            decision, share = entry.expected, inputs.share_of(other)
            is_reusable = decision and decision.fits and decision.planner.growth
            if (
                decision
                and is_reusable
                and share > nearest
                and (share >= NEAR or decision.keeps_all)
            ):
                found, nearest = other, share
        if found is None:
            return None
        self._by_inputs.move_to_end(found)
        return self._by_inputs[found]

    def comes_again(self, tape: Hashable) -> bool:
        """Whether a recent call that reused a plan of other sizes had this tape."""
        key = hash(tape)
        is_recent = key in self._resized
        self._resized.append(key)
        return is_recent

    def expect(self, inputs: Inputs, entry: CacheEntry) -> None:
        _remember(self._by_inputs, inputs, entry)

    def entry_for(self, tape: Hashable, analyze: Callable[[], Analysis]) -> CacheEntry:
        entry = self._by_tape.get(tape)
        if entry is None or (entry.expected and entry.expected.is_outdated):
            self._by_tape.pop(tape, None)
            entry = CacheEntry(analyze(), self.settings)
        _remember(self._by_tape, tape, entry)
        return entry

    def adopt(self, other: PlanCache) -> None:
        for tape, entry in other._by_tape.items():
            _remember(self._by_tape, tape, entry)

    def has_seen(self, outline: Hashable) -> bool:
        return any(entry.analysis.outline == outline for entry in self._by_tape.values())

    def decide(self, entry: CacheEntry, planner: Planner) -> Decision:
        if planner not in entry.decisions:
            relatives = [
                decision
                for other in self._by_tape.values()
                if other.analysis.outline == entry.analysis.outline
                for decision in other.decisions.values()
            ]

            def distance(other: Decision) -> float:
                return abs(math.log((other.planner.plain_bytes + 1) / (planner.plain_bytes + 1)))

            # A plan that keeps everything says nothing about what is best dropped.
            useful = sorted((other for other in relatives if not other.keeps_all), key=distance)
            nearest = useful[:3] + [other for other in useful[3:] if other.searched]
            decision = without_collecting(planner.decide, [d.plan for d in nearest])
            entry.decisions[planner] = decision
            self.made += not relatives or (decision.searched and not decision.keeps_all)
        return entry.decisions[planner]

    def can_fit(self, entry: CacheEntry) -> bool:
        """Whether a plan fits for some caller. This searches only if it has to."""
        if entry.expected and entry.expected.fits:
            return True
        planners = dict.fromkeys([entry.planner_for(entry.optional), entry.holding_all])
        if any(planner.surely_fits for planner in planners):
            return True
        return any(self.decide(entry, planner).fits for planner in planners)


def _remember(cache: OrderedDict[Key, Item], key: Key, item: Item) -> None:
    cache[key] = item
    cache.move_to_end(key)
    if len(cache) > REMEMBERED:
        cache.popitem(last=False)
