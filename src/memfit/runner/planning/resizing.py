"""Keeping a budget at sizes that were never measured.

The measured problem is rescaled, and the plans that are known for it are simulated there, from the
fastest on. A plan serves a range of sizes, so a few serve them all:

    under 100 MiB       300 tokens    400    512
    keeps all           95 MiB        127    162
    recomputes a bit    72            96     123
    recomputes more     57            76     97

A new plan is adjusted from those only if none fits, or if the budget has room for a faster one.

That takes about 20 ms for 12 transformer layers, and choosing among the known ones a few.

Each tensor's size is foreseen from the shapes of the inputs, as learnt from the first call in which
a dimension changes. Text needs one such call. Images need a few, since strides round their sizes.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memfit.analysis.analysis import Shapes
from memfit.analysis.ledger import Ledger
from memfit.device import backend_of
from memfit.plan import Plan
from memfit.plan.search import adjust, search, surely_fits
from memfit.plan.simulator import Choice, Outcome, Simulator
from memfit.plan.tables import Array
from memfit.runner.planning.forecast import Bounds
from memfit.runner.planning.planner import Decision, Peaks, Planner, headroom
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

KNOWN = 12
"""How many plans are kept. Each has a schedule, of about a kilobyte for each op."""
MARGIN = 0.005
"""The share of a budget that is left for errors, unless it is in bytes and nothing has grown."""
SPARE = 0.04
"""The share that a new plan leaves, so that it also serves slightly larger sizes."""
CLOSE = 1.15
"""If an adjusted plan takes at most so many budgets, a search is likely to find one that fits."""
WORTH = 0.025
"""The share of a plain step that a new plan must promise to save."""


class _Known(NamedTuple):
    plan: Plan
    choice: Choice
    decision: Decision
    """At the measured size."""


class Resizer:
    """The plans of one `Planner` for other sizes."""

    def __init__(self, measured: Decision, hints: Sequence[Plan]) -> None:
        """`hints` are plans for the same ops."""
        self.planner = planner = measured.planner
        simulator = planner.simulator
        self._known: list[_Known] = []
        self._uses: deque[Plan] = deque()
        self._adjusted: deque[int] = deque(maxlen=4 * KNOWN)
        self._failed: deque[int] = deque(maxlen=4 * KNOWN)
        """Both as the peak of keeping all, at each size where it happened."""
        self._everything = self._learn(simulator.plan_of(simulator.choose(simulator.needed)))
        self._learn(measured.plan, measured.execution_plan)
        for hint in hints:
            self._learn(simulator.plan_of(simulator.choice_of(hint)))

    def fit(self, bounds: Bounds, inputs: Shapes, refills: bool, insist: bool = False) -> Decision:
        """The fastest plan for these sizes. `refills` is for a call that has kept nothing.

        Without `insist`, a search that may well be in vain is left to a measurement.
        """
        step = _Step(self.planner, self._everything.choice, bounds, inputs, refills)
        for known in self._known:
            if step.allows(outcome := step.run(known.choice)):
                if self._may_gain(step, outcome):
                    known = min(known, self._adjust(step, False), key=step.rank)
                break
        else:
            is_in_vain = _is_near(step.full_bytes, self._failed) and not insist
            known = self._known[-1] if is_in_vain else self._adjust(step, insist)
        fit = self._fit(step, known)
        if not fit.fits and not _is_near(step.full_bytes, self._failed):
            self._failed.append(step.full_bytes)
        return fit

    def check(self, plan: Plan, bounds: Bounds, inputs: Shapes) -> Decision:
        """For a call that has kept what this plan says."""
        return self._fit(
            _Step(self.planner, self._everything.choice, bounds, inputs, refills=False),
            self._learn(plan),
        )

    def _may_gain(self, step: _Step, outcome: Outcome) -> bool:
        """If each byte that a plan saves takes as long, the unused ones cost so much."""
        unused = (1 - SPARE) * step.budget - outcome.peak
        gain = outcome.seconds * unused / max(step.full_bytes - outcome.peak, 1)
        is_worth = gain > WORTH * step.simulator.plain_seconds
        return is_worth and not _is_near(step.full_bytes, self._adjusted)

    def _adjust(self, step: _Step, insist: bool) -> _Known:
        simulator, limit = step.simulator, self.planner.max_slowdown
        self._adjusted.append(step.full_bytes)
        target, plans = int((1 - SPARE) * step.budget), [known.plan for known in self._known]

        plan = adjust(simulator, target, limit, plans)
        if not step.allows(outcome := step.run(simulator.choice_of(plan))):
            start = surely_fits(simulator, step.budget, limit)
            if start or insist or outcome.peak <= CLOSE * step.budget:
                plan = search(simulator, step.budget, limit, [plan, *filter(None, [start])])
        logger.info("Adjusted a plan to %s: a call at a new size.", format_bytes(step.budget))
        return self._learn(plan)

    def _learn(self, plan: Plan, execution_plan: ExecutionPlan | None = None) -> _Known:
        if known := next((known for known in self._known if known.plan == plan), None):
            return known
        if len(self._known) >= KNOWN:
            unused = next(plan for plan in self._uses if plan is not self._everything.plan)
            self._uses.remove(unused)
            self._known = [known for known in self._known if known.plan is not unused]
        simulator, decision = self.planner.simulator, self.planner.decision(plan, searched=False)
        # A simulator remembers one schedule, so each plan gets its own.
        own = execution_plan or replace(decision.execution_plan, simulator=copy.copy(simulator))
        known = _Known(plan, simulator.choice_of(plan), replace(decision, execution_plan=own))
        self._known = sorted([*self._known, known], key=lambda each: each.decision.seconds)
        self._uses.append(plan)
        return known

    def _fit(self, step: _Step, known: _Known) -> Decision:
        planner, outcome = self.planner, step.run(known.choice)
        if known.plan in self._uses:
            self._uses.remove(known.plan)
            self._uses.append(known.plan)
        peak, bounds = int(min(outcome.peak, 2**62)), step.bounds
        limits = (bounds.upper * headroom(step.budget, peak)).astype(np.int64).tolist()
        situation = planner.situation._replace(plain_bytes=step.full_bytes)
        is_short = planner.settings.limit.is_short(situation, step.budget)
        is_host = backend_of(planner.analysis.device).is_host
        requests = step.requests() if is_short and not is_host else ()
        return replace(
            known.decision,
            execution_plan=replace(known.decision.execution_plan, limits=limits, requests=requests),
            peaks=Peaks(peak, peak),
            room=step.budget if planner.settings.limit.share else planner.room,
            fits=step.allows(outcome),
            fills_the_host=is_short and is_host,
            is_idle=False,
            bounds=bounds,
        )


class _Step:
    """A planner's problem at one size."""

    def __init__(
        self, planner: Planner, everything: Choice, bounds: Bounds, inputs: Shapes, refills: bool
    ) -> None:
        self._planner = planner
        self.bounds, self._refills, self._inputs = bounds, refills, inputs
        ledger, share = planner.analysis.ledger, planner.settings.limit.share
        self.simulator = self._resized(planner.simulator, ledger, bounds.upper)
        budget, is_safe = planner.budget_bytes or 0, ledger.growth(bounds.upper).max() <= 1
        if share is not None:
            plain = self._resized(planner.plain, planner.analysis.plain_ledger, bounds.lower)
            budget, is_safe = int(share * plain.run(plain.choose(plain.needed)).peak), False
        self.budget = budget if is_safe else int((1 - MARGIN) * budget)
        full = self.simulator.run(everything)
        self.full_bytes, self._unavoidable = int(full.peak), full.seconds

    def _resized(self, simulator: Simulator, ledger: Ledger, raw: Array) -> Simulator:
        survivors, dropped = self._planner.analysis.survivors, self._planner.dropped
        ballast = [v for v in survivors if v not in dropped and not simulator.held[v]]
        tables = ledger.tables_at(raw, self._inputs)
        tables = tables._replace(
            ballast=tables.ballast + int(ledger.counted_bytes(raw)[ballast].sum())
        )
        return simulator.resized(tables, ledger.time_factor(tables))

    def run(self, choice: Choice) -> Outcome:
        return self.simulator.run(choice, first_call=self._refills)

    def allows(self, outcome: Outcome) -> bool:
        is_quick = self.simulator.slowdown(outcome.seconds) <= self._planner.max_slowdown
        return outcome.peak <= self.budget and (is_quick or outcome.seconds <= self._unavoidable)

    def rank(self, known: _Known) -> float:
        outcome = self.run(known.choice)
        return outcome.seconds if self.allows(outcome) else math.inf

    def requests(self) -> tuple[tuple[int, ...], ...]:
        """The measured ones, scaled as the rise at their node is."""

        def rises(nodes: Array) -> Array:
            highest = np.maximum(nodes["running"][:-1], nodes["approach"][1:])
            found: Array = np.maximum(highest - nodes["waiting"][:-1], 1)
            return found

        factors = rises(self.simulator.tables.nodes) / rises(self._planner.simulator.tables.nodes)
        pairs = zip(self._planner.analysis.requests, factors.tolist(), strict=True)
        return tuple([tuple([int(size * factor) for size in sizes]) for sizes, factor in pairs])


def _is_near(nbytes: int, others: Sequence[int]) -> bool:
    return any(abs(nbytes - other) <= SPARE * nbytes for other in others)
