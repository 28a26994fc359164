"""The plans of one optimized model or function: finding them again, and making new ones."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import TypeVar

from memfit.budgets import LEAST_BYTES
from memfit.training.analysis import Analysis
from memfit.training.decision import Decision, Scenario
from memfit.training.lending import NEAR, Inputs
from memfit.training.settings import Settings

Key = TypeVar("Key")
Item = TypeVar("Item")
REMEMBERED = 48
"""How many kinds of call keep their plans."""
RECENT = 4
"""A size that comes again within so many borrowing calls gets a plan of its own."""
NEGLIGIBLE = 0.002
"""Dropped outputs that are less than this share of the plain peak are taken to be held."""


class Kind:
    """All calls with one tape.

    Whether the caller holds on to outputs such as logits or a key-value cache shows only when
    backward starts. So that is when a plan is made, and each call expects what the last one did.
    """

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self.analysis, self.settings = analysis, settings
        self.optional = frozenset(analysis.survivors.keys() - analysis.roots)
        """What a budget may count on the caller to drop: all but what the loss is taken of."""
        self.observed = self.optional if settings.budget == "min" else frozenset(analysis.survivors)
        self.holding_all = Scenario(analysis, settings, frozenset())
        self._scenarios = {frozenset[int](): self.holding_all}
        self.decisions: dict[Scenario, Decision] = {}
        self.expected: Decision | None = None

    def scenario(self, dropped: frozenset[int]) -> Scenario:
        sizes = self.analysis.survivors
        if sum(sizes[value] for value in dropped) < NEGLIGIBLE * self.holding_all.plain_bytes:
            return self.holding_all
        if dropped not in self._scenarios:
            self._scenarios[dropped] = Scenario(self.analysis, self.settings, dropped)
        return self._scenarios[dropped]

    def minimum_bytes(self, decision: Decision) -> int:
        """The least budget that works for a caller who drops what this one did."""
        dropped = decision.scenario.dropped
        least = self.scenario(dropped & self.optional).minimum_bytes
        if dropped - self.optional:
            return least
        return min(least, max(decision.peaks.first, LEAST_BYTES))


class Plans:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.made = 0
        self._by_tape: OrderedDict[Hashable, Kind] = OrderedDict()
        self._by_inputs: OrderedDict[Inputs, Kind] = OrderedDict()
        self._borrowers: deque[int] = deque(maxlen=RECENT)

    def expected_for(self, inputs: Inputs) -> Kind | None:
        """The kind of the last call with such inputs."""
        return self._by_inputs.get(inputs)

    def lender_for(self, inputs: Inputs) -> Kind | None:
        """The kind with the nearest larger inputs, if its plan suits these too."""
        lender, nearest = None, 0.0
        for other, kind in self._by_inputs.items():
            decision, share = kind.expected, inputs.share_of(other)
            lends = decision and decision.fits and decision.scenario.growth
            if decision and lends and share > nearest and (share >= NEAR or decision.keeps_all):
                lender, nearest = other, share
        if lender is None:
            return None
        self._by_inputs.move_to_end(lender)
        return self._by_inputs[lender]

    def comes_again(self, tape: Hashable) -> bool:
        """Whether a recent call that borrowed its plan had this tape."""
        key = hash(tape)
        is_recent = key in self._borrowers
        self._borrowers.append(key)
        return is_recent

    def expect(self, inputs: Inputs, kind: Kind) -> None:
        _remember(self._by_inputs, inputs, kind)

    def kind_of(self, tape: Hashable, analyze: Callable[[], Analysis]) -> Kind:
        kind = self._by_tape.get(tape)
        if kind is None or (kind.expected and kind.expected.is_outdated):
            self._by_tape.pop(tape, None)
            kind = Kind(analyze(), self.settings)
        _remember(self._by_tape, tape, kind)
        return kind

    def adopt(self, other: Plans) -> None:
        for tape, kind in other._by_tape.items():
            _remember(self._by_tape, tape, kind)

    def has_seen(self, outline: Hashable) -> bool:
        return any(kind.analysis.outline == outline for kind in self._by_tape.values())

    def decide(self, kind: Kind, scenario: Scenario) -> Decision:
        if scenario not in kind.decisions:
            relatives = [
                decision
                for other in self._by_tape.values()
                if other.analysis.outline == kind.analysis.outline
                for decision in other.decisions.values()
            ]

            def distance(other: Decision) -> float:
                return abs(math.log((other.scenario.plain_bytes + 1) / (scenario.plain_bytes + 1)))

            # A plan that keeps everything says nothing about what is best dropped.
            useful = sorted((other for other in relatives if not other.keeps_all), key=distance)
            nearest = useful[:3] + [other for other in useful[3:] if other.searched]
            decision = kind.decisions[scenario] = scenario.decide([d.plan for d in nearest])
            self.made += not relatives or (decision.searched and not decision.keeps_all)
        return kind.decisions[scenario]

    def can_fit(self, kind: Kind) -> bool:
        """Whether a plan fits for some caller. This searches only if it has to."""
        if kind.expected and kind.expected.fits:
            return True
        scenarios = dict.fromkeys([kind.scenario(kind.optional), kind.holding_all])
        if any(scenario.surely_fits for scenario in scenarios):
            return True
        return any(self.decide(kind, scenario).fits for scenario in scenarios)


def _remember(cache: OrderedDict[Key, Item], key: Key, item: Item) -> None:
    cache[key] = item
    cache.move_to_end(key)
    if len(cache) > REMEMBERED:
        cache.popitem(last=False)
