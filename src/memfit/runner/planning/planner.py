"""Choosing the plan for one analysis under the user's settings.

no budget        the smallest plan within `max_slowdown`
a budget         the fastest plan that fits, or else the smallest, which `BudgetError` names
measured anew    the plan of a nearby size, adjusted in one pass; a search only if that fails
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple

from memfit.analysis.analysis import Analysis
from memfit.analysis.problems import with_held
from memfit.budgets import AUTO_SHARE, BUDGETED_SLOWDOWN, LEAST_BYTES
from memfit.device import available_bytes, backend_of
from memfit.plan import Plan, Problem
from memfit.plan.search import adjust, search, smallest, surely_fits
from memfit.plan.simulator import Simulator
from memfit.runner.settings import Settings
from memfit.runtime.execution_plan import ExecutionPlan


class Planner:
    """An analysis, and which of the call's outputs the caller lets go of before backward."""

    def __init__(
        self,
        analysis: Analysis,
        settings: Settings,
        dropped: frozenset[int],
        room: int | None = None,
    ) -> None:
        """`room` takes the place of what is free, once that has proved to be too much."""
        self.analysis, self.settings, self._room = analysis, settings, room
        held = {value: size for value, size in analysis.survivors.items() if value not in dropped}
        self.dropped, self.is_lowered = dropped, room is not None
        self.held_bytes = sum(held.values())
        self._step_fits = analysis.occupancy.step_peak(self.held_bytes) <= (
            settings.memory or math.inf
        )
        plain = self.plain = Simulator(with_held(analysis.plain, held))
        self.plain_bytes = int(plain.run(plain.choose(plain.needed)).peak)
        self.budget_bytes = self._budget_bytes()
        problem = with_held(analysis.problem, held)
        # A budget is not refused for what the smallest tiles lose, since larger ones may follow.
        lost = analysis.seconds_lost_to_smallest_tiles() if settings.budget else 0.0
        without = replace(problem, overhead_seconds=problem.overhead_seconds - lost)
        self.max_slowdown = settings.slowdown_limit(without) + (
            lost and lost / problem.plain_seconds
        )
        limits = replace(problem, budget=self.budget_bytes, max_slowdown=self.max_slowdown)
        self.simulator = Simulator(limits)
        self._fitting: list[Plan] = []
        is_short = settings.budget == "auto" and self.plain_bytes > (self.budget_bytes or 0) / 2
        is_short |= bool(settings.memory) and self.plain_bytes > (self.free_bytes() or math.inf) / 2
        self.fills_the_host = is_short and backend_of(analysis.device).is_host
        self.fills_the_device = is_short and not self.fills_the_host

    def admits(self, peak: int) -> bool:
        # Plain PyTorch's own peak is never refused for the few bytes that memfit adds.
        limit = self.budget_bytes
        return limit is None or (self._step_fits and (peak <= limit or limit >= self.plain_bytes))

    def is_within_memory(self, peak: int) -> bool:
        """Room that was lowered for fragmentation is an aim. Only the user's limit may refuse."""
        if not (self.is_lowered and self.settings.memory and self._step_fits):
            return False
        return peak <= self.analysis.occupancy.room(self.settings.memory)

    def free_bytes(self) -> int | None:
        """On the device, once the optimizer has its state. None if the device does not tell."""
        device = self.analysis.device
        if self.settings.budget != "auto" and backend_of(device).available_bytes(device) is None:
            return None
        return max(available_bytes(device) - self.analysis.occupancy.coming(), LEAST_BYTES)

    @functools.cached_property
    def surely_fits(self) -> bool:
        """Whether some plan fits, as far as that shows without a search."""
        if self.budget_bytes is None:
            return True
        if self.settings.planner is None and self._step_fits:
            plan = surely_fits(self.simulator, self.budget_bytes, self.max_slowdown)
            self._fitting = [plan] if plan else []
        return bool(self._fitting)

    @property
    def minimum_bytes(self) -> int:
        return max(self.first_peak(self.smallest), LEAST_BYTES)

    @functools.cached_property
    def cautious(self) -> Planner:
        """What a budget must suit: it is checked before the caller can drop what the loss is of."""
        dropped = self.dropped - self.analysis.roots
        if dropped == self.dropped:
            return self
        return Planner(self.analysis, self.settings, dropped, self._room)

    def first_peak(self, plan: Plan) -> int:
        return int(self.simulator.run(self.simulator.choice_of(plan), first_call=True).peak)

    def decide(self, hints: Sequence[Plan], may_adjust: bool = True) -> Decision:
        """`hints` are plans for the same ops at other sizes. They spare a search if they can."""
        simulator, limit, budget = self.simulator, self.max_slowdown, self.budget_bytes
        if self.settings.planner:
            return self.decision(self.smallest, searched=True)
        if hints and may_adjust:
            fitting = self._fitting if self.surely_fits else []
            plan = adjust(simulator, budget or 0, limit, [*hints, *fitting])
            if self.admits(self.first_peak(plan)) or self._is_hopeless():
                return self.decision(plan, searched=False)
        if self.settings.budget is None:
            return self.decision(search(simulator, 0, limit), searched=True)
        if budget is not None and not self._is_hopeless():
            plan = search(simulator, budget, limit, [*hints, *self._fitting])
            if self.first_peak(plan) <= budget:
                return self.decision(plan, searched=True)
        least = max(self.first_peak(self.smallest), budget or 0)
        return self.decision(search(simulator, least, limit, [self.smallest]), searched=True)

    def _budget_bytes(self) -> int | None:
        budget = self.settings.budget
        if budget == "auto":
            return self._room or int(AUTO_SHARE * (self.free_bytes() or 0))
        if memory := self.settings.memory:
            return min(self.analysis.occupancy.room(memory), self._room or memory)
        if budget == 1.0 and backend_of(self.analysis.device).unsplit_bytes:
            return 2 * self.plain_bytes  # a plan's blocks are counted at their worst
        if isinstance(budget, float):
            return int(budget * self.plain_bytes)
        return budget if isinstance(budget, int) else None

    def _is_hopeless(self) -> bool:
        """Whether one node alone takes more than the budget."""
        problem = self.simulator.problem
        alone = (n.running + sum(problem.values[v].nbytes for v in n.needs) for n in problem.nodes)
        return not self.admits(problem.ballast + max(alone))

    @functools.cached_property
    def smallest(self) -> Plan:
        if self.settings.planner:
            return self.simulator.adopt(self.settings.planner(self.simulator.problem))
        limit = self.max_slowdown
        unbudgeted = self.settings.budget is None
        return smallest(self.simulator, max(limit, BUDGETED_SLOWDOWN) if unbudgeted else limit)

    def decision(self, plan: Plan, searched: bool) -> Decision:
        outcome = self.simulator.run(self.simulator.choice_of(plan))
        peaks = Peaks(int(outcome.peak), self.first_peak(plan))
        return Decision(self, plan, peaks, outcome.seconds, searched)


class Peaks(NamedTuple):
    steady: int
    first: int
    """Also covers a call that kept nothing and has to refill the plan."""


class Decision:
    """A plan with what is predicted of it."""

    def __init__(
        self, planner: Planner, plan: Plan, peaks: Peaks, seconds: float, searched: bool
    ) -> None:
        self.planner, self.analysis, self.simulator = planner, planner.analysis, planner.simulator
        self.plan, self.peaks, self.seconds, self.searched = plan, peaks, seconds, searched
        self.fits = planner.admits(peaks.first) or planner.is_within_memory(peaks.first)
        self.keeps_all = not seconds
        settings = planner.settings
        promises_nothing = settings.budget in (None, 1.0) and not settings.planner
        saves_nothing = settings.budget == 1.0 or peaks.steady >= 0.99 * planner.plain_bytes
        self.is_idle = promises_nothing and settings.recompute and self.keeps_all and saves_nothing
        """Whether plain PyTorch does as well, so that calls need no tape."""
        self.slowdown = 1.0 if self.is_idle else self.simulator.slowdown(seconds)
        analysis, limits = self.analysis, None
        if not settings.plans_suit_any_size:
            growth = headroom(planner.budget_bytes or 0, peaks.first)
            limits = [int(growth * nbytes) for nbytes in analysis.value_bytes]
        self.execution_plan = ExecutionPlan(
            plan,
            self.simulator,
            analysis.ops,
            frozenset(range(len(analysis.value_bytes))) - plan.kept - plan.coded,
            analysis.save_outlines,
            analysis.groups,
            MappingProxyType(analysis.node_of),
            limits,
            analysis.device,
            analysis.requests if planner.fills_the_device else (),
        )

    @property
    def is_outdated(self) -> bool:
        """Whether free memory has changed so much that it matters."""
        if self.planner.settings.budget != "auto":
            return False
        free = self.planner.free_bytes() or 0
        return self.peaks.steady > free if self.fits else self.peaks.first <= AUTO_SHARE * free


def headroom(budget: int, peak: int) -> float:
    """By what factor all values may surely grow: workspaces may square, and padding double."""
    return math.sqrt(max(budget / max(2 * peak, 1), 1))


def forward_bytes(plan: Plan, problem: Problem, ops: int) -> int:
    """About the most that a call's first ops took, if it followed another's plan that far."""
    added = [0] * (len(problem.ops) + 2)
    for index, value in enumerate(problem.values):
        if index in plan.kept:
            added[value.released] += value.nbytes
    stored = zip(accumulate(added), problem.ops[:ops], strict=False)
    return max((kept + op.after + op.workspace for kept, op in stored), default=0)
