"""Choosing the plan for one analysis under the user's settings.

no budget        the smallest plan within `max_slowdown`
a budget         the fastest plan that fits, or else the smallest, which `BudgetError` names
measured anew    the plan of a nearby size, adjusted in one pass; a search only if that fails
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple

from memfit.analysis.analysis import Analysis
from memfit.analysis.problems import with_held
from memfit.budgets import BUDGETED_SLOWDOWN, LEAST_BYTES
from memfit.device import backend_of
from memfit.plan import Plan, Problem
from memfit.plan.search import adjust, fastest_or_least, search, smallest, surely_fits
from memfit.plan.simulator import Simulator
from memfit.runner.limits import Situation
from memfit.runner.planning.forecast import Bounds
from memfit.runner.planning.host import limit_allowing, offer_for, with_huge_weights_staying
from memfit.runner.settings import Settings
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.traffic import Timetable
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

CHECKPOINT_SLOWDOWN = 1.6
"""About what checkpointing each block costs at most, by memfit's estimates."""
SCALAR_BYTES = 512
"""What a loss takes at most."""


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
        self.analysis, self.settings, self.dropped = analysis, settings, dropped
        self.is_lowered = room is not None
        limit, occupancy = settings.limit, analysis.occupancy
        calls = occupancy.calls
        held = {value: size for value, size in analysis.survivors.items() if value not in dropped}
        self._held, self.held_bytes = held, sum(held.values())
        holds_operands = any(nbytes > SCALAR_BYTES for nbytes in held.values())
        self.held_in_step = self.held_bytes + analysis.shared_weight_bytes * holds_operands
        """The same while the optimizer takes its step."""
        self._step_fits = occupancy.step_peak(self.held_in_step) <= (limit.step_bytes or math.inf)
        """Whether the optimizer's step does, which no plan can change."""

        self.plain = Simulator(with_held(analysis.plain, held))
        self.plain_bytes = int(self.plain.run(self.plain.choose(self.plain.needed)).peak)
        self.situation = Situation(analysis.device, self.plain_bytes, occupancy, room)
        self.budget_bytes = limit.room(self.situation)

        problem = with_held(analysis.problem, held)
        # Weights that stay on the device are there during the optimizer's step too.
        in_step = (limit.step_bytes or 2**62) - occupancy.step_peak(self.held_in_step)
        self.offer = offer_for(problem, analysis.device, settings, in_step)
        if self.offer:
            link = self.offer.link
            problem = replace(problem, link=replace(link, host_bytes=link.host_bytes // calls))
        self.max_slowdown = self._slowdown_limit(problem)
        limited = replace(problem, budget=self.budget_bytes, max_slowdown=self.max_slowdown)
        self.simulator = Simulator(limited)
        self._fitting: list[Plan] = []

        is_short = limit.is_short(self.situation, self.budget_bytes)
        self.fills_the_host = is_short and backend_of(analysis.device).is_host
        self.fills_the_device = is_short and not self.fills_the_host
        if self.fills_the_device and (staying := with_huge_weights_staying(limited)):
            simulator = Simulator(staying)
            if surely_fits(simulator, self.budget_bytes or 0, self.max_slowdown):
                self.simulator = simulator

    def _slowdown_limit(self, problem: Problem) -> float:
        # A model whose checkpointing is seen through may have had it in order to fit at all.
        is_unbounded = self.analysis.trace.regions and not self.settings.limit.is_given
        if is_unbounded and self.plain_bytes > (self.situation.free_bytes() or math.inf) / 2:
            return max(self.settings.max_slowdown, CHECKPOINT_SLOWDOWN)
        # A budget is not refused for what the smallest tiles lose, since larger ones may follow.
        lost = self.analysis.seconds_lost_to_smallest_tiles()
        if not (lost and self.settings.limit.is_given):
            return self.settings.slowdown_limit(problem)
        tile_allowance = lost / problem.plain_seconds
        without_tiles = replace(problem, overhead_seconds=problem.overhead_seconds - lost)
        return self.settings.slowdown_limit(without_tiles) + tile_allowance

    @property
    def room(self) -> int | None:
        step_bytes = self.settings.limit.step_bytes
        return self.analysis.occupancy.room(step_bytes) if step_bytes else self.budget_bytes

    def admits(self, peak: int) -> bool:
        # Plain PyTorch's own peak is never refused for the few bytes that memfit adds.
        room = self.budget_bytes
        return room is None or (self._step_fits and (peak <= room or self._suits_plain))

    @functools.cached_property
    def _suits_plain(self) -> bool:
        """Whether plain PyTorch may meet the limit, with a loss that is a mere sum."""
        findings, problem = self.analysis.occupancy.findings, self.plain.problem
        if not findings.is_hopeful or self.budget_bytes is None:
            return False
        least = self.plain_bytes
        if self.analysis.loss_bytes > findings.loss:
            guessed = self.analysis.loss_bytes - findings.loss
            plain = Simulator(replace(problem, returned=problem.returned - guessed))
            least = int(plain.run(plain.choose(plain.needed)).peak)
        return least + findings.unforeseen <= self.budget_bytes

    @functools.cached_property
    def _at_best(self) -> Simulator | None:
        if self.analysis.at_best is None or not self._step_fits:
            return None
        problem = with_held(self.analysis.at_best, self._held)
        return Simulator(replace(problem, link=self.simulator.problem.link))

    def _may_fit(self, plan: Plan) -> bool:
        """Whether it does if all goes well. The first step will tell."""
        if self._at_best is None:
            return False
        peak = self._at_best.peak_of(plan, first_call=True)
        return self.admits(peak + self.analysis.checksum_bytes)

    def _is_within_memory(self, peak: int) -> bool:
        """Room that was lowered for fragmentation is an aim. Only the user's limit may refuse."""
        step_bytes = self.settings.limit.step_bytes
        if not (self.is_lowered and step_bytes and self._step_fits):
            return False
        return peak <= self.analysis.occupancy.room(step_bytes)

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
        return Planner(self.analysis, self.settings, dropped, self.situation.lowered_to)

    def host_bytes_for(self, plan: Plan) -> int:
        """The `host_memory` that allows a plan."""
        sent = sum(self.simulator.problem.values[value].nbytes for value in plan.offloaded)
        return limit_allowing(sent * self.analysis.occupancy.calls, self.analysis.device)

    def first_peak(self, plan: Plan) -> int:
        return self.simulator.peak_of(plan, first_call=True)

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
        if not self.settings.limit.is_given:
            return self.decision(search(simulator, 0, limit), searched=True)
        room, starts = None if self._is_hopeless() else budget, [*hints, *self._fitting]
        plan = fastest_or_least(simulator, room, limit, starts, lambda: self.smallest, True)
        if not (self.admits(self.first_peak(plan)) or self._may_fit(plan)) and self._has_hope():
            plan = next(filter(self._may_fit, self._hopeful_plans(plan)), plan)
        return self.decision(plan, searched=True)

    def _hopeful_plans(self, least: Plan) -> Iterator[Plan]:
        """Beside a node that is guessed to be too large, no search minds what the others take."""
        assert self._at_best and self.budget_bytes  # noqa: PT018
        problem, budget = self.simulator.problem, self.budget_bytes
        excess = self.first_peak(least) - budget

        def lowered(level: int, needs: Sequence[int]) -> int:
            alone = problem.ballast + level + sum(problem.values[v].nbytes for v in needs)
            return max(level - excess, 0) if alone + excess > budget else level

        nodes = tuple(
            replace(
                node, approach=lowered(node.approach, ()), running=lowered(node.running, node.needs)
            )
            for node in problem.nodes
        )
        yield search(Simulator(replace(problem, nodes=nodes)), budget, self.max_slowdown, [least])
        yield smallest(self._at_best, self.max_slowdown)

    def _has_hope(self) -> bool:
        """Whether no node alone takes more than the budget, if all goes well."""
        return self._at_best is not None and not self._is_hopeless(self._at_best)

    def _is_hopeless(self, simulator: Simulator | None = None) -> bool:
        """Whether one node alone takes more than the budget."""
        problem = (simulator or self.simulator).problem
        alone = (n.running + sum(problem.values[v].nbytes for v in n.needs) for n in problem.nodes)
        return not self.admits(problem.ballast + max(alone))

    @functools.cached_property
    def smallest(self) -> Plan:
        if self.settings.planner:
            return self.simulator.adopt(self.settings.planner(self.simulator.problem))
        limit = self.max_slowdown
        if not self.settings.limit.is_given:  # the least that a budget could reach
            limit = max(limit, BUDGETED_SLOWDOWN)
        return smallest(self.simulator, limit)

    def decision(self, plan: Plan, searched: bool) -> Decision:
        outcome = self.simulator.run(self.simulator.choice_of(plan))
        peaks = Peaks(int(outcome.peak), self.first_peak(plan))
        # Listening alone may take more than the time allowed, and then has to be worth more.
        is_slow = self.simulator.slowdown(outcome.seconds) > self.max_slowdown
        saves_little = peaks.steady >= (0.9 if is_slow else 0.99) * self.plain_bytes
        fits = self.admits(peaks.first) or self._is_within_memory(peaks.first)
        settings = self.settings
        is_left_to_plain = settings.recompute and not (settings.planner or outcome.seconds)
        is_left_to_plain &= not self.analysis.trace.regions  # they would all run twice
        is_left_to_plain &= not self.simulator.has_weights
        return Decision(
            planner=self,
            plan=plan,
            execution_plan=self._execution_plan(plan, peaks),
            peaks=peaks,
            room=self.room,
            seconds=outcome.seconds,
            fits=fits or self._may_fit(plan),
            fills_the_host=self.fills_the_host,
            searched=searched,
            is_idle=is_left_to_plain and settings.limit.is_met_by_plain(saves_little),
        )

    def _execution_plan(self, plan: Plan, peaks: Peaks) -> ExecutionPlan:
        analysis, limits = self.analysis, None
        host_limit = self.offer.limit if self.offer else 0
        if not self.settings.plans_suit_any_size:
            growth = headroom(self.budget_bytes or 0, peaks.first)
            limits = [int(growth * nbytes) for nbytes in analysis.value_bytes]
        return ExecutionPlan(
            choices=plan,
            simulator=self.simulator,
            trace=analysis.trace,
            saves_of=analysis.groups,
            node_of=MappingProxyType(analysis.node_of),
            limits=limits,
            device=analysis.device,
            requests=analysis.requests if self.fills_the_device else (),
            timetable=Timetable.of(plan, self.simulator.problem, analysis.ops, host_limit),
        )


class Peaks(NamedTuple):
    steady: int
    first: int
    """Also covers a call that kept nothing and has to refill the plan."""


@dataclass(frozen=True, eq=False)
class Decision:
    """A plan with what is predicted of it, at the measured size or within some bounds."""

    planner: Planner
    """That of the measured size."""
    plan: Plan
    execution_plan: ExecutionPlan
    peaks: Peaks
    room: int | None
    """What the user's limit allows. A plan may aim lower."""
    seconds: float
    """What its replays and codes add, at the measured size."""
    fits: bool
    fills_the_host: bool
    searched: bool
    is_idle: bool
    """Whether plain PyTorch does as well, so that calls need no tape."""
    bounds: Bounds | None = None
    """The sizes that its peaks are estimated for, if not the measured ones."""

    @property
    def analysis(self) -> Analysis:
        return self.planner.analysis

    @property
    def simulator(self) -> Simulator:
        return self.planner.simulator

    @property
    def keeps_all(self) -> bool:
        return not self.seconds

    @property
    def slowdown(self) -> float:
        return 1.0 if self.is_idle else max(self.simulator.slowdown(self.seconds), 1.0)

    @property
    def is_outdated(self) -> bool:
        if self.planner.offer and self.planner.offer.is_outdated:
            return True
        peak = self.peaks.steady if self.fits else self.peaks.first
        return self.planner.settings.limit.is_outdated(self.planner.situation, peak, self.fits)

    def log(self, reason: str) -> None:
        logger.info(
            "Planned %s, where plain PyTorch takes %s, at an estimated slowdown of %.2f: %s.",
            format_bytes(self.peaks.steady),
            format_bytes(self.planner.plain_bytes),
            self.slowdown,
            reason,
        )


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
