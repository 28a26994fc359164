"""Plans in, figures and actions out: the Python interface of the compiled schedule.

simulator = Simulator(problem)
simulator.run(simulator.choice_of(plan)).peak           # for the search
simulator.schedule(plan, plan.kept, plan.coded, order)  # for the runtime
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from memfit.plan.memory import simulate
from memfit.plan.problem import Plan, Problem
from memfit.plan.schedule import APPROACH, FETCH, IMPOSSIBLE, RUN, TOO_LONG, trace
from memfit.plan.tables import (
    ABSENT,
    AWAY,
    CODE,
    COPY,
    LEADS,
    NO_PRODUCER,
    NO_WEIGHT,
    RESIDENT,
    WHOLE,
    Array,
    Scratch,
    Tables,
    allocate,
    tabulate,
)
from memfit.plan.transfers import backward_transfers
from memfit.utils.collector import without_collecting

Values = Collection[int]
IDLE_ACTIONS = 2
"""All that a node has which needs no work: its approach and its run."""
SEARCH_PASSES = 8
"""The search gives up on a plan that replays the forward pass much more often than this."""
OPEN_LEADS: Array = np.zeros((0, LEADS), np.int32)
"""In place of a choice's leads: the simulation is to choose them."""
_LISTS = {
    WHOLE: "frees",
    CODE: "code_frees",
    AWAY: "code_frees",
    ABSENT: "discards",
    COPY: "copies",
}


class Outcome(NamedTuple):
    peak: float
    excess: float
    """How far memory stands above the floor, as `memory` defines it."""
    seconds: float
    """Added to a plain step, apart from the problem's overhead."""


class Choice(NamedTuple):
    """A plan as arrays, with an entry for each value."""

    forms: Array
    drops: Array
    leads: Array = OPEN_LEADS

    def copy(self) -> Choice:
        """One to change, whose leads are therefore open."""
        return Choice(self.forms.copy(), self.drops.copy())


@dataclass(slots=True)
class Action:
    """One event of the schedule, and what is freed after it."""

    kind: int
    subject: int
    """The index of the op, value or node, according to the kind."""
    frees: list[int] = field(default_factory=list)
    code_frees: list[int] = field(default_factory=list)
    discards: list[int] = field(default_factory=list)
    """Results of a replay that were at hand already."""
    copies: list[int] = field(default_factory=list)
    """Needs of a node that may write to them, of which later replays have to read copies."""


class Simulator:
    """Simulates plans for one problem. Not for two threads at once, apart from `schedule`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tables = tabulate(problem)
        self.scratch = allocate(self.tables, SEARCH_PASSES)
        self.order = np.arange(len(problem.nodes), dtype=np.int32)
        self.held = np.array([value.held for value in problem.values], np.bool_)
        self.plain_seconds = max(problem.plain_seconds, 1e-9)
        values = self.tables.values
        always_coded = (values["producer"] == NO_PRODUCER) & (values["code_bytes"] > 0)
        self.forced_forms = np.where(always_coded, CODE, values["forced"] * WHOLE).astype(np.int8)
        self.is_original = values["like"] == np.arange(len(values))
        self.free = ~values["forced"] & values["keepable"] & self.is_original
        """The values whose form a plan may choose."""
        staying = list(problem.link.must_stay if problem.link else ())
        self.forced_forms[staying], self.free[staying] = RESIDENT, False
        self._codable = self.free & (values["code_bytes"] > 0)
        self.is_weight = values["weight"] != NO_WEIGHT
        self.has_weights = bool(self.is_weight.any())
        self.needed = np.zeros(len(values), np.bool_)
        """The activations that backward reads."""
        self.needed[[value for node in problem.nodes for value in node.needs]] = True
        self.needed &= ~self.is_weight
        self.cuts: list[tuple[Array, Array]] = []
        """For `cuts.py`, which fills it. They hold at any size and under any budget."""
        self._last_schedule: tuple[object, list[list[Action]] | None] = None, None

    def resized(self, tables: Tables, time_factor: float) -> Simulator:
        """For the same step with other bytes and seconds. `problem` keeps the old ones."""
        other = copy.copy(self)
        other.tables = tables._replace(link=self.tables.link._replace(pace=float(time_factor)))
        other.plain_seconds = self.plain_seconds * time_factor
        return other

    def with_ceiling(self, ceiling: int) -> Simulator:
        """One that lets copies overlap with other work for as long as the level stays below."""
        if not self.tables.link.is_used:
            return self
        other = copy.copy(self)
        other.tables = self.tables._replace(link=self.tables.link._replace(ceiling=int(ceiling)))
        return other

    def choose(self, kept: Array, coded: Array | None = None) -> Choice:
        """The nearest allowed choice to these two masks. Keeping wins over coding."""
        whole = self.free & kept
        forms = self.forced_forms + np.int8(WHOLE) * whole
        if coded is not None:
            forms += np.int8(CODE) * (self._codable & coded & ~whole)
        return Choice(forms[self.tables.values["like"]], np.zeros(len(forms), np.int8))

    def choice_of(self, plan: Plan) -> Choice:
        choice = self.choose(self._mask(plan.kept), self._mask(plan.coded))
        choice.drops[list(plan.drops)] = np.minimum(list(plan.drops.values()), 127)
        if not self.tables.link.is_used:
            return choice
        values = self.tables.values
        choice.forms[self._mask(plan.offloaded) & values["can_leave"]] = AWAY
        is_first = values["weight"] == np.arange(len(values))
        choice.forms[self._mask(plan.resident) & is_first] = RESIDENT
        leads = np.zeros((len(values), LEADS), np.int32)
        for value, own in plan.leads.items():
            leads[value] = own
        return choice._replace(leads=leads)

    def plan_of(self, choice: Choice) -> Plan:
        """The plan that a choice stands for, less what it would keep in vain."""
        self.run(choice)
        forms = choice.forms * (self.scratch.states["used"] | self.tables.values["forced"])
        leads = choice.leads if len(choice.leads) else self.scratch.leads
        return Plan(
            kept=frozenset(np.flatnonzero(forms == WHOLE).tolist()),
            coded=frozenset(np.flatnonzero(forms == CODE).tolist()),
            drops={v: count for v, count in enumerate(choice.drops.tolist()) if count},
            offloaded=frozenset(np.flatnonzero(forms == AWAY).tolist()),
            resident=frozenset(np.flatnonzero(choice.forms == RESIDENT).tolist()),
            leads={v: tuple(leads[v].tolist()) for v in np.flatnonzero(leads.any(1)).tolist()},
        )

    def adopt(self, plan: object) -> Plan:
        """A plan from elsewhere, checked and trimmed, with room made to simulate it."""
        if not isinstance(plan, Plan):
            raise TypeError(f"A planner must return a memfit.plan.Plan, not {type(plan).__name__}.")
        values = range(len(self.held))
        named = *plan.kept, *plan.coded, *plan.drops, *plan.offloaded, *plan.resident
        if any(v not in values for v in named):
            raise ValueError(f"A plan must name values by their positions, 0 to {len(values) - 1}.")
        if any(count < 0 for count in plan.drops.values()):
            raise ValueError("A plan's drops are counts, and can't be negative.")
        choice, passes = self.choice_of(replace(plan, leads={})).copy(), SEARCH_PASSES
        while self.run(choice, first_call=True).peak == np.inf and passes <= len(self.order) + 2:
            passes *= 4
            self.scratch = allocate(self.tables, passes)
        return self.with_ceiling(self.problem.budget or 0).plan_of(choice)

    def run(self, choice: Choice, floor: float = 0.0, first_call: bool = False) -> Outcome:
        """With `first_call` the peak also covers a call that kept nothing and refills the plan."""
        arguments = self.tables, self.scratch, *choice, self.order, self.held
        first_call = first_call and self.problem.has_first_call
        return Outcome(*simulate(*arguments, float(floor), first_call))

    def peak_of(self, plan: Plan, first_call: bool = False) -> int:
        return int(self.run(self.choice_of(plan), first_call=first_call).peak)

    def least_peak(self, choice: Choice) -> float:
        """A bound that takes no simulation: the bytes that it keeps whole and backward needs."""
        return float(self.tables.values["bytes"] @ (self.needed & (choice.forms == WHOLE)))

    def slowdown(self, seconds: float) -> float:
        seconds += self.plain_seconds + self.problem.overhead_seconds
        return seconds / self.usual_seconds

    @property
    def usual_seconds(self) -> float:
        """What `max_slowdown` multiplies. It is a plain step, unless weights are offloaded.

        Those have to come in both passes under any plan, and half of what could be hidden is.
        """
        if not self.has_weights:
            return self.plain_seconds
        values, link = self.tables.values[self.is_weight], self.tables.link
        rates = np.where(
            values["is_pageable"], link.pageable_seconds_per_byte, link.seconds_per_byte
        )
        fetching = 2 * values["bytes"] * rates
        hidden = min(self.plain_seconds, fetching[~values["is_pageable"]].sum()) / 2
        return float(self.plain_seconds + fetching.sum() - hidden)

    def schedule(
        self,
        plan: Plan,
        whole: Values,
        coded: Values,
        order: Sequence[int],
        lasting: Values = (),
        away: Values = (),
    ) -> list[list[Action]] | None:
        """For each node in `order`, the actions up to its run, given what is at hand.

        What the plan keeps and is not at hand gets refilled first. None means that a value is
        missing that nothing can rebuild.
        """
        # One training step is scheduled just like the last.
        key: Any = plan, frozenset(whole), frozenset(coded), tuple(order)
        key = *key, frozenset(lasting), frozenset(away)
        known, actions = self._last_schedule
        if known != key:
            actions = without_collecting(self._trace, *key)
            self._last_schedule = key, actions
        return actions

    def _trace(
        self,
        plan: Plan,
        whole: Values,
        coded: Values,
        order: Sequence[int],
        lasting: Values,
        away: Values,
    ) -> list[list[Action]] | None:
        wanted, drops, leads = self.choice_of(plan)
        at_hand = np.zeros_like(wanted)
        at_hand[list(coded)], at_hand[list(away)], at_hand[list(whole)] = CODE, AWAY, WHOLE
        to_refill = (at_hand == ABSENT) & self.free & (wanted != RESIDENT) & self.problem.refills
        missing = np.where(to_refill, wanted, ABSENT).astype(np.int8)
        fixed = drops, np.array(order, np.int32), self._mask(lasting)
        passes = 2
        while True:
            scratch = allocate(self.tables, passes)
            # Trace as if nothing were missing, to see which of the missing values are ever read.
            count, freed, _ = trace(self.tables, scratch, at_hand | missing, *fixed, missing[:0])
            refill = missing * scratch.states["used"]
            if count >= 0 and refill.any():
                count, freed, _ = trace(self.tables, scratch, at_hand, *fixed, refill)
            if count == IMPOSSIBLE and missing.any():  # try again without a refill
                missing[:] = ABSENT
            elif count == IMPOSSIBLE:
                return None
            elif count == TOO_LONG:
                passes *= 4
            else:
                unused = ~scratch.states["used"] & ~self.tables.values["forced"] & ~fixed[2]
                fetches = self._fetches(scratch, count, wanted, leads, bool(refill.any()))
                events, frees = scratch.events[:count], scratch.frees[:freed]
                return _group(events, frees, at_hand * unused, fetches)

    def _fetches(
        self, scratch: Scratch, events: int, forms: Array, leads: Array, is_refilling: bool
    ) -> dict[int, list[int]]:
        """For each event, the values whose copies start just before it."""
        found: dict[int, list[int]] = {}
        if self.tables.link.is_used:
            arguments = events, forms, leads, is_refilling, 0.0, False
            count, _ = backward_transfers(self.tables, scratch, *arguments)
            for start, use, value in scratch.transfers[:count][["start", "use", "value"]].tolist():
                # A node that fetches by itself does so after its event.
                if start < use or scratch.events[use]["kind"] == RUN:
                    is_approach = scratch.events[start]["kind"] == APPROACH
                    found.setdefault(start + int(is_approach), []).append(value)
        return found

    def _mask(self, members: Values) -> Array:
        mask = np.zeros(len(self.held), np.bool_)
        mask[list(members)] = True
        return mask


def _group(
    events: Array, frees: Array, unused: Array, fetches: dict[int, list[int]]
) -> list[list[Action]]:
    actions = list(map(Action, events["kind"].tolist(), events["subject"].tolist()))
    at_once = [(0, value, unused[value]) for value in np.flatnonzero(unused).tolist()]
    for event, value, form in frees.tolist() + at_once:
        action = actions[event]
        getattr(action, _LISTS[form]).append(value)
    groups: list[list[Action]] = [[]]
    for index, action in enumerate(actions):
        groups[-1] += [Action(FETCH, value) for value in fetches.get(index, ())]
        groups[-1].append(action)
        if action.kind == RUN:
            groups.append([])
    return groups[:-1]
