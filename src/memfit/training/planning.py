"""From an analysis and the user's settings to a decision."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate

from memfit.measure.available import available_bytes
from memfit.plan import Op, Plan
from memfit.plan.search import search, smallest
from memfit.plan.simulator import Simulator, Step
from memfit.training.analysis import Analysis
from memfit.training.problems import with_held
from memfit.training.settings import BUDGETED_SLOWDOWN, LEAST_BYTES, Settings

AUTO_SHARE = 0.85
"""Of free memory. The rest is for fragmentation, the loss and whatever else the process does."""
NEGLIGIBLE = 0.01
"""Dropped outputs that are less than this share of the peak are not worth another search."""


class Decision:
    """The plan for one analysis, given which of the call's outputs the caller lets go of."""

    def __init__(
        self, analysis: Analysis, settings: Settings, dropped: frozenset[int], hints: Sequence[Plan]
    ) -> None:
        self.analysis, self.settings = analysis, settings
        held = {value: size for value, size in analysis.survivors.items() if value not in dropped}
        self.simulator = simulator = Simulator(with_held(analysis.problem, held))
        self._lock = threading.RLock()
        self._steps: tuple[Hashable, list[list[Step]] | None] = None, None

        plain = Simulator(with_held(analysis.plain, held))
        self.plain_bytes = int(plain.run(plain.choose(plain.needed)).peak)
        self.budget_bytes = self._budget_bytes()
        self.plan = self._search(hints)
        choice = simulator.choice_of(self.plan)
        outcome = simulator.run(choice)
        self.peak_bytes = int(outcome.peak)
        self.first_peak_bytes = self._first_peak(self.plan)
        self.slowdown = simulator.slowdown(outcome.seconds)

    @property
    def fits(self) -> bool:
        # Plain PyTorch's own peak is never refused for the few bytes that memfit adds.
        limit = self.budget_bytes
        return limit is None or self.first_peak_bytes <= limit or limit >= self.plain_bytes

    @property
    def is_outdated(self) -> bool:
        """Whether less memory is free than when it was made, and too little for it."""
        if self.settings.budget != "auto" or not self.fits:
            return False
        return self.peak_bytes > available_bytes(self.analysis.device)

    @property
    def minimum_bytes(self) -> int:
        with self._lock:
            return max(self._first_peak(self._smallest), LEAST_BYTES)

    def forward_bytes(self, ops: Sequence[Op]) -> int:
        """About the most that a forward pass takes if it runs these ops under this plan."""
        problem, highest = self.simulator.problem, 0
        added = [0] * (len(problem.ops) + 2)
        for index in self.plan.kept | self.plan.coded:
            value = problem.values[index]
            code = value.code if index in self.plan.coded else None
            added[value.released] += code.nbytes if code else value.nbytes
        for stored, done in zip(accumulate(added), ops, strict=False):
            highest = max(highest, stored + done.after + done.workspace)
        return highest

    def steps(
        self,
        plan: Plan,
        whole: Collection[int],
        coded: Collection[int],
        order: Sequence[int],
        lasting: frozenset[int],
    ) -> list[list[Step]] | None:
        """`Simulator.steps`, remembered: one training step is scheduled just like the last."""
        key = plan, frozenset(whole), frozenset(coded), tuple(order), lasting
        known, steps = self._steps
        if known != key:
            steps = self.simulator.steps(plan, whole, coded, order, lasting)
            self._steps = key, steps
        return steps

    def _budget_bytes(self) -> int | None:
        budget = self.settings.budget
        if budget == "auto":
            return int(AUTO_SHARE * available_bytes(self.analysis.device))
        if isinstance(budget, float):
            return int(budget * self.plain_bytes)
        return budget if isinstance(budget, int) else None

    def _search(self, hints: Sequence[Plan]) -> Plan:
        limit, budget = self.settings.max_slowdown, self.budget_bytes
        if self.settings.budget is None:
            return search(self.simulator, 0, limit, hints)
        if budget is not None:
            plan = search(self.simulator, budget, limit, hints)
            if self._first_peak(plan) <= budget:
                return plan
        least = self._first_peak(self._smallest)
        return search(self.simulator, max(least, budget or 0), limit, [self._smallest])

    @functools.cached_property
    def _smallest(self) -> Plan:
        budgeted = self.settings.budget is not None
        limit = self.settings.max_slowdown
        return smallest(self.simulator, limit if budgeted else max(limit, BUDGETED_SLOWDOWN))

    def _first_peak(self, plan: Plan) -> int:
        return int(self.simulator.run(self.simulator.choice_of(plan), first_call=True).peak)


class Planner:
    """The decisions for one analysis.

    Whether the caller holds on to outputs such as logits or a key-value cache shows only when
    backward starts. Each call expects what the last one did.
    """

    def __init__(self, analysis: Analysis, settings: Settings, hints: Sequence[Plan]) -> None:
        self.analysis, self.settings = analysis, settings
        self.optional = frozenset(analysis.survivors.keys() - analysis.roots)
        self.holding_all = self.expected = Decision(analysis, settings, frozenset(), hints)
        self._decisions = {frozenset[int](): self.holding_all}

    def __len__(self) -> int:
        return len(self._decisions)

    def expect(self, dropped: frozenset[int]) -> Decision:
        sizes = self.analysis.survivors
        if sum(sizes[value] for value in dropped) < NEGLIGIBLE * self.holding_all.peak_bytes:
            dropped = frozenset()
        if dropped not in self._decisions:
            hints = [self.expected.plan]
            self._decisions[dropped] = Decision(self.analysis, self.settings, dropped, hints)
        self.expected = self._decisions[dropped]
        return self.expected
