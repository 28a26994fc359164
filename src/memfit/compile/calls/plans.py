"""What a later call needs of a plan that has been compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from memfit._torch.dynamo import Compiled
from memfit.analysis.occupancy import Occupancy
from memfit.compile.graphs.graph import Graph, Symbols
from memfit.errors import BudgetError
from memfit.reports import Report, Row
from memfit.runner.checking.checker import Measurements
from memfit.runner.planning.inputs import Inputs
from memfit.runner.runner import Runner

PLANNED, ALLOWED = 0.985, 0.995
"""Shares of the budget. Code may take a little more than its plan, and the loss has the rest."""


class Signature(NamedTuple):
    """What tells one kind of call from another, before it runs."""

    inputs: Inputs
    backend: Hashable
    """That of the `torch.compile` around the call, if there is one."""
    room: int | None
    """What `memory=` leaves for the call."""
    occupancy: Occupancy


class CompiledGraph(NamedTuple):
    code: Compiled
    runs: int
    symbols: Symbols
    """The largest of each that the plan was made for."""


@dataclass(eq=False)
class CallPlan:
    signature: Signature
    graphs: dict[Graph, CompiledGraph]
    eager_runner: Runner | None
    """For the ops between the graphs, unless those run plainly."""
    growth: float | None
    """By what factor a size may grow. None if the plan serves its own sizes alone."""
    plain_bytes: int
    planned_bytes: int
    slowdown: float
    rows: tuple[Row, ...]
    find_minimum: Callable[[], int]
    room: int | None
    """What the limit allows the call."""
    shortfall: BudgetError | None = None
    """Why it does not fit. That shows only once the call that was observed is over."""
    measurements: Measurements = field(default_factory=Measurements)

    @functools.cached_property
    def run_count(self) -> int:
        return sum(each.runs for each in self.graphs.values())

    def serves(self, signature: Signature) -> bool:
        own = self.signature
        if signature.backend != own.backend:
            return False
        is_same = signature.inputs == own.inputs
        needed = self.planned_bytes * (1 if is_same else (self.growth or 1) ** 2)
        if (signature.room or 0) < min(own.room or 0, needed / ALLOWED):
            return False
        if is_same:
            return True
        return (
            self.growth is not None and signature.inputs.factors_over(own.inputs)[1] <= self.growth
        )

    def admits(self, graph: Graph, run: int, symbols: Symbols) -> bool:
        """Whether it has counted on the graph running so often, at these sizes."""
        if (known := self.graphs.get(graph)) is None or run > known.runs:
            return False
        return all(size <= known.symbols[s] * (self.growth or 1) for s, size in symbols.items())

    def report(self, plans_made: int, size: int) -> Report:
        figures = self.plain_bytes, self.planned_bytes, self.find_minimum()
        return Report(*figures, self.slowdown, plans_made, self.rows, self.measurements.at(size))
