"""Plans in, figures and actions out: the Python interface of the compiled schedule.

simulator = Simulator(problem)
simulator.run(simulator.choice_of(plan)).peak           # for the search
simulator.schedule(plan, plan.kept, plan.coded, order)  # for the runtime
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from memfit.plan.memory import simulate
from memfit.plan.problem import Plan, Problem
from memfit.plan.schedule import IMPOSSIBLE, RUN, TOO_LONG, trace
from memfit.plan.tables import (
    ABSENT,
    CODE,
    COPY,
    NO_PRODUCER,
    WHOLE,
    Array,
    Tables,
    allocate,
    tabulate,
)
from memfit.utils.collector import without_collecting

Values = Collection[int]
IDLE_ACTIONS = 2
"""All that a node has which needs no work: its approach and its run."""
SEARCH_PASSES = 8
"""The search gives up on a plan that replays the forward pass much more often than this."""
_LISTS = {WHOLE: "frees", CODE: "code_frees", ABSENT: "discards", COPY: "copies"}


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

    def copy(self) -> Choice:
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
        self.leads = values["like"] == np.arange(len(values))
        self.free = ~values["forced"] & values["keepable"] & self.leads
        """The values whose form a plan may choose."""
        self._codable = self.free & (values["code_bytes"] > 0)
        self.needed = np.zeros(len(values), np.bool_)
        self.needed[[value for node in problem.nodes for value in node.needs]] = True
        self._last_schedule: tuple[object, list[list[Action]] | None] = None, None

    def resized(self, tables: Tables, time_factor: float) -> Simulator:
        """For the same step with other bytes and seconds. `problem` keeps the old ones."""
        other = copy.copy(self)
        other.tables, other.plain_seconds = tables, self.plain_seconds * time_factor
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
        return choice

    def plan_of(self, choice: Choice) -> Plan:
        """The plan that a choice stands for, less what it would keep in vain."""
        self.run(choice)
        forms = choice.forms * (self.scratch.states["used"] | self.tables.values["forced"])
        return Plan(
            kept=frozenset(np.flatnonzero(forms == WHOLE).tolist()),
            coded=frozenset(np.flatnonzero(forms == CODE).tolist()),
            drops={v: count for v, count in enumerate(choice.drops.tolist()) if count},
        )

    def adopt(self, plan: object) -> Plan:
        """A plan from elsewhere, checked and trimmed, with room made to simulate it."""
        if not isinstance(plan, Plan):
            raise TypeError(f"A planner must return a memfit.plan.Plan, not {type(plan).__name__}.")
        values = range(len(self.held))
        if any(v not in values for v in (*plan.kept, *plan.coded, *plan.drops)):
            raise ValueError(f"A plan must name values by their positions, 0 to {len(values) - 1}.")
        if any(count < 0 for count in plan.drops.values()):
            raise ValueError("A plan's drops are counts, and can't be negative.")
        choice, passes = self.choice_of(plan), SEARCH_PASSES
        while self.run(choice, first_call=True).peak == np.inf and passes <= len(self.order) + 2:
            passes *= 4
            self.scratch = allocate(self.tables, passes)
        return self.plan_of(choice)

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
        return 1 + (seconds + self.problem.overhead_seconds) / self.plain_seconds

    def schedule(
        self, plan: Plan, whole: Values, coded: Values, order: Sequence[int], lasting: Values = ()
    ) -> list[list[Action]] | None:
        """For each node in `order`, the actions up to its run, given what is at hand.

        What the plan keeps and is not at hand gets refilled first. None means that a value is
        missing that nothing can rebuild.
        """
        # One training step is scheduled just like the last.
        key = plan, frozenset(whole), frozenset(coded), tuple(order), frozenset(lasting)
        known, actions = self._last_schedule
        if known != key:
            actions = without_collecting(self._trace, *key)
            self._last_schedule = key, actions
        return actions

    def _trace(
        self, plan: Plan, whole: Values, coded: Values, order: Sequence[int], lasting: Values
    ) -> list[list[Action]] | None:
        wanted, drops = self.choice_of(plan)
        at_hand = np.zeros_like(wanted)
        at_hand[list(coded)], at_hand[list(whole)] = CODE, WHOLE
        to_refill = (at_hand == ABSENT) & self.free & self.problem.refills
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
                return _group(scratch.events[:count], scratch.frees[:freed], at_hand * unused)

    def _mask(self, members: Values) -> Array:
        mask = np.zeros(len(self.held), np.bool_)
        mask[list(members)] = True
        return mask


def _group(events: Array, frees: Array, unused: Array) -> list[list[Action]]:
    actions = list(map(Action, events["kind"].tolist(), events["subject"].tolist()))
    at_once = [(0, value, unused[value]) for value in np.flatnonzero(unused).tolist()]
    for event, value, form in frees.tolist() + at_once:
        action = actions[event]
        getattr(action, _LISTS[form]).append(value)
    groups: list[list[Action]] = [[]]
    for action in actions:
        groups[-1].append(action)
        if action.kind == RUN:
            groups.append([])
    return groups[:-1]
