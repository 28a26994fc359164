"""A step's timeline from the allocator's own events, as torch's profiler records them.

Nothing hooks into autograd, since that would change what it allocates. A block's kind follows from
where it was allocated and how long it lived:

    freed by the op or node that allocated it     workspace
    else, from forward or from a recomputation    activations
    else, from backward, and freed in it          activation_gradients
    else, from backward, and still alive          gradients

Empty profiler ranges, the *marks*, say where the phase or the running module changes.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import dataclass

from memfit import _torch
from memfit._torch import profiler_events
from memfit.analysis.graph import op_name
from memfit.profiling.module_tracker import LOSS
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.timeline import STEP_KINDS, TimelineEntry
from memfit.runner.runner import Runner
from memfit.runtime.backward import REBUILDING

WARM_UPS = 3
"""The most steps that an optimized model takes to get a plan for its size."""
_MARK = "memfit mark "


def measured_timeline(sandbox: Sandbox, runners: set[Runner]) -> list[TimelineEntry]:
    """That of a step in the middle of training. `runners` run its optimized parts."""
    step, tracker = sandbox.step, sandbox.tracker
    for _ in range(WARM_UPS if runners and step.has_gradients else 0):
        sandbox.reset()
        with tracker.tracking():
            step.run(step.arguments())
        if all(runner.is_settled for runner in runners):
            break

    marks: list[tuple[str, str]] = []
    phase = "forward"

    def mark(new_phase: str | None = None) -> None:
        nonlocal phase
        phase = new_phase or phase
        with _torch.profiler_range(f"{_MARK}{len(marks)}"):
            marks.append((phase, LOSS if phase == "loss" else tracker.name))

    sandbox.reset()
    arguments = step.arguments()
    gc.collect()

    def run() -> None:
        # The profiler's tree leaves out what an accelerator frees outside of any range.
        with _torch.profiler_range("memfit step"):
            step.run(arguments, announce=mark)

    with tracker.tracking(mark):
        events = profiler_events.traced(run, sandbox.device)
    reader = _Reader(marks)
    reader.read(events, None)
    return reader.timeline()


@dataclass(eq=False)
class _Scope:
    """One op, or one backward node."""

    phase: str
    module: str
    op: str
    is_open: bool = False
    """Whether an op inside it may be a scope of its own."""


@dataclass(eq=False)
class _Block:
    nbytes: int
    scope: _Scope
    kind: str


class _Reader:
    def __init__(self, marks: list[tuple[str, str]]) -> None:
        self._marks = marks
        self._phase, self._module = "forward", ""
        self._modules: dict[int, str] = {}
        """By the sequence number of a node."""
        self._changes: list[tuple[profiler_events.Event, _Scope]] = []

    def read(self, events: Iterable[profiler_events.Event], scope: _Scope | None) -> None:
        for event in events:
            if not event.name:  # an allocation or a release
                self._changes.append((event, scope or self._between_ops()))
            elif event.name.startswith(_MARK):
                self._phase, self._module = self._marks[int(event.name.removeprefix(_MARK))]
            else:
                self.read(event.children, self._scope_of(event, scope))

    def _between_ops(self) -> _Scope:
        return _Scope(self._phase, self._module, "", is_open=self._phase == "backward")

    def _scope_of(self, event: profiler_events.Event, outer: _Scope | None) -> _Scope | None:
        if event.name.startswith(profiler_events.NODE_EVENT):
            node = event.name.removeprefix(profiler_events.NODE_EVENT).rpartition("::")[2]
            self._module = self._modules.get(event.sequence, self._module)
            return _Scope("backward", self._module, op_name(node, node[-1].isdigit()), True)
        if event.sequence >= 0 and not (outer and outer.is_open and "::" not in event.name):
            self._modules[event.sequence] = self._module
        if event.name == REBUILDING:
            return _Scope("recompute", self._module, "", is_open=True)
        if "::" not in event.name or (outer and not outer.is_open):
            return outer
        op = event.name.removeprefix("aten::")
        if outer is None:
            return _Scope(self._phase, self._module, op, is_open=self._phase == "backward")
        # Backward runs without grad mode, so an op that has it is a checkpoint's.
        if outer.phase == "recompute" or event.sequence >= 0:
            return _Scope("recompute", self._module, op)
        return outer

    def timeline(self) -> list[TimelineEntry]:
        changes = self._blocks()
        entries: dict[_Scope, TimelineEntry] = {}
        live = dict.fromkeys(STEP_KINDS, 0)
        for block, sign, scope in changes:
            live[block.kind] += sign * block.nbytes
            if sign > 0 and (scope not in entries or sum(live.values()) > entries[scope].bytes):
                entries.pop(scope, None)  # so that it comes after what ran inside it
                entries[scope] = TimelineEntry(scope.phase, scope.module, scope.op, dict(live))
        end = [TimelineEntry("backward", "", "", live)] if self._phase == "backward" else []
        return [*entries.values(), *end]

    def _blocks(self) -> list[tuple[_Block, int, _Scope]]:
        """Each allocation and release in order. What backward leaves behind is `.grad`."""
        living: dict[int, _Block] = {}
        changes = []
        for event, scope in sorted(self._changes, key=lambda change: change[0].time):
            if event.nbytes > 0:
                kind = "gradients" if scope.phase == "backward" else "activations"
                living[event.address] = _Block(event.nbytes, scope, kind)
                changes.append((living[event.address], 1, scope))
            elif block := living.pop(event.address, None):
                if block.scope is scope:
                    block.kind = "workspace"
                elif block.kind == "gradients":
                    block.kind = "activation_gradients"
                changes.append((block, -1, scope))
        return changes
