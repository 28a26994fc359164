"""One call as the runner sees it: when its forward pass has just ended, and what stays of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit.analysis.checkpoints import Checkpoints
from memfit.analysis.graph import Graph, is_accumulator
from memfit.analysis.occupancy import Occupancy
from memfit.device import backend_of
from memfit.runner.checking.checker import Expectation
from memfit.runner.module_names import ModuleNames
from memfit.runner.planning.cache import CacheEntry, Resized
from memfit.runner.planning.inputs import Inputs
from memfit.runner.planning.planner import Decision, Planner, forward_bytes
from memfit.runner.whole_step import Caller
from memfit.runtime.state import CallState
from memfit.runtime.watch import OutputWatch


@dataclass
class Recording:
    """A call whose forward pass has just ended, and that can be analyzed."""

    state: CallState
    inputs: Inputs
    caller: Callable[[], Caller]
    names: ModuleNames
    outputs: Any
    nodes: range

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.outputs, self.nodes, *self.state.tape.nodes_by_thread.values())

    @cached_property
    def checkpoints(self) -> Checkpoints:
        root = self.caller().module
        modules = [*self.names.modules.values(), *(() if root is None else root.modules())]
        weights = (weight for module in modules for weight in _torch.weights_of(module))
        return Checkpoints(self.state.tape, self.graph, weights)

    @cached_property
    def ending(self) -> Hashable:
        return self.state.ending(), tuple(tensor.shape for tensor in self.outputs)

    def leaves(self) -> list[Tensor]:
        """All that get a gradient from the call."""
        shown = [node.variable for node in self.graph.order if is_accumulator(node)]
        return shown + self.checkpoints.weights()

    def has_made(self, output: Tensor) -> bool:
        return _torch.sequence_number(output.grad_fn) in self.nodes

    def key(self, occupancy: Occupancy) -> Hashable:
        ops = self.state.tape.ops
        return tuple(op.call for op in ops), tuple(op.result for op in ops), self.ending, occupancy


@dataclass
class CallSummary:
    """What stays of a call after its forward pass, for choosing its plan and for `report`."""

    entry: CacheEntry
    planner: Planner
    expected: Decision | None
    """What it set out to follow."""
    size: int
    """The number of its inputs' elements."""
    strayed_after: int | None = None
    """For how many ops it did follow, if not to the end."""
    resized: Resized | None = None
    """If its sizes are not the entry's."""
    outputs: OutputWatch | None = None
    chosen: Decision | None = None
    """What its backward pass follows."""
    number: int = 0
    """How many calls the runner had seen, with this one."""
    trusted: frozenset[int] = frozenset()
    """The ids of the parameters whose hooks must free their gradients, for the call to fit."""
    without_trust: CacheEntry | None = None
    has_run_out: bool = False
    """Whether its backward pass has run out of memory, and gone on with a lower plan."""
    is_displaced: bool = False
    """Whether it has let go of all that it kept, to make room for a later call."""

    def current_planner(self) -> Planner:
        """The one for the outputs that the caller has let go of by now."""
        if self.outputs:
            self.planner = self.entry.planner_for(self.outputs.dropped())
        return self.planner

    def has_overshot(self) -> bool:
        """Whether the plan that it strayed from had kept more than the budget allows."""
        planner, budget = self.planner, self.planner.budget_bytes
        if budget is None or planner.is_lowered or not (self.expected and self.strayed_after):
            return False
        problem = planner.simulator.problem
        return forward_bytes(self.expected.plan, problem, self.strayed_after) > budget

    def expectation(self, decision: Decision, calls: int) -> Expectation:
        """`calls` is how many the loop is now known to make before a backward pass."""
        analysis, room = self.entry.analysis, decision.room
        # The plan says nothing of a step that has started under another, or has had company.
        is_as_planned = not self.strayed_after and calls == analysis.occupancy.calls
        if not decision.fits or decision.planner.settings.planner:  # the user knows
            room = room and max(room, decision.peaks.first)
        if self.has_run_out:  # part of it ran under another plan, and the lower one has to stay
            room = None
        if analysis.trace.is_sharded and not decision.planner.settings.limit.step_bytes:
            room = None  # the weights that FSDP gathers are outside a budget
        is_new_shape = self.expected is None or self.resized is not None
        if is_new_shape and analysis.convolves and backend_of(analysis.device).tunes_convolutions():
            room = None  # no later step at this shape will take as much
        return Expectation(
            self.entry.measurements_of(decision),
            self.size,
            decision.peaks.first,
            room,
            analysis.occupancy,
            analysis.gradient_bytes + decision.planner.held_bytes,
            analysis.loss_bytes,
            lambda: decision.planner.minimum_bytes,
            analysis.is_in_doubt,
            teaches=is_as_planned and not self.is_displaced,
        )
