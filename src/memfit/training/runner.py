"""Runs the calls of one optimized model or function, and is all that sees the three stages.

    a new kind of call    record ──► analyze ──► plan ──► backward follows the plan
    the same again        follow the plan, forward and backward
    one that strays       follow ──► record the rest ──► analyze ──► plan ──► backward

Whether a plan can fit is checked when the forward pass ends. The plan itself is chosen when
backward starts, because only then is it known which outputs the caller still holds.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from memfit import _torch
from memfit.collector import without_collecting
from memfit.device import capture
from memfit.device.allocator import HeapWatch, map_large_blocks
from memfit.device.backends import shortcomings
from memfit.errors import BudgetError, MemfitError
from memfit.nested import differentiable_outputs
from memfit.plan.search import warm_up
from memfit.reports import Report
from memfit.rules import rule_names
from memfit.training.analysis.analysis import Analysis, outline_of
from memfit.training.analysis.graph import Graph
from memfit.training.analysis.rescaling import Sizes, rescaled
from memfit.training.module_names import ModuleNames
from memfit.training.planning.cache import CacheEntry, PlanCache
from memfit.training.planning.inputs import Inputs
from memfit.training.planning.planner import Decision, Planner
from memfit.training.report import report_of
from memfit.training.runtime.execution_plan import ExecutionPlan
from memfit.training.runtime.fast_path.call import FastCall
from memfit.training.runtime.fast_path.restore import leave_fast_path
from memfit.training.runtime.fast_path.template import template_after
from memfit.training.runtime.forward import ForwardHooks, inside_a_call, run_as_call
from memfit.training.runtime.frame import CallFrame, State
from memfit.training.runtime.watch import OutputWatch
from memfit.training.settings import Settings
from memfit.units import format_bytes

IDLE_CALLS = 100
"""While a plan has nothing to do, one call in so many is taped, in case the model has changed."""
_called: ContextVar[set[Runner]] = ContextVar("called")


@contextmanager
def collecting_runners() -> Iterator[set[Runner]]:
    """Those that are called, so that a tool can tell which parts of a step are optimized."""
    token = _called.set(set())
    try:
        yield _called.get()
    finally:
        _called.reset(token)


@dataclass
class CallSummary:
    """What stays of a call after its forward pass, for choosing its plan and for `report`."""

    entry: CacheEntry
    planner: Planner
    expected: Decision | None
    """What it set out to follow."""
    strayed_after: int | None = None
    """For how many ops it did, if not to the end."""
    sizes: Sizes | None = None
    """Its own, if it has reused the plan of other sizes."""
    outputs: OutputWatch | None = None
    chosen: Decision | None = None
    """What its backward pass follows."""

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
        return self.expected.forward_bytes(planner.simulator.problem, self.strayed_after) > budget


class Runner:
    def __init__(self, settings: Settings, quiet: bool = False) -> None:
        self.settings = settings
        self._lock = threading.RLock()
        self._plans = PlanCache(settings)
        self._last: CallSummary | None = None
        self._calls = 0
        self._warned = {"budget", "device", "hooks", "path"} if quiet else set()

    def run(
        self, function: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        _called.get(set()).add(self)
        if self._steps_aside():
            return function(*args, **kwargs)
        warm_up()
        inputs, call = Inputs.of(module, args, kwargs), partial(function, *args, **kwargs)
        with self._lock:
            own = self._plans.expected_for(inputs)
            entry = own or self._plans.reusable_for(inputs)
        expected = entry.expected if entry else None
        if expected and (expected.is_outdated or (self.settings.strict and not expected.fits)):
            expected = None
        self._calls += 1
        if own and expected and expected.is_idle and self._calls % IDLE_CALLS:
            self._last = CallSummary(own, expected.planner, expected)
            return run_as_call(None, call)

        rules = rule_names() if self.settings.rules is None else self.settings.rules
        frame = CallFrame(rules, expected.execution_plan if expected else None, HeapWatch(self))
        if expected and entry and self.settings.budget == "auto":
            frame.lower_budget = partial(self._lower_budget, entry, expected)
        template = entry and frame.plan and entry.template
        if template and frame.plan and template.rules == rules and template.is_worth_trying():
            frame.fast_call = FastCall(template, frame.plan, frame)
        hooks, first_node = ForwardHooks(frame, ModuleNames(module)), _torch.next_sequence_number()
        try:
            output, ended_in = hooks.run(call, self.settings.recompute)
            nodes = range(first_node, _torch.next_sequence_number())
            with self._lock, _torch.without_torch_function():
                outputs = differentiable_outputs(output)
                if outputs or frame.fast_call or any(frame.live_saves()):
                    entry, sizes = self._entry_for(frame, ended_in, entry, outputs, nodes)
                    if sizes is None:
                        entry.template = template_after(frame, entry.template)
                        self._plans.expect(inputs, entry)
                    self._seal(frame, entry, expected, sizes)
        except BaseException:
            hooks.abandon_plan()
            raise
        finally:
            hooks.close()
        return output

    def report(self) -> Report:
        with self._lock:
            if (last := self._last) is None:
                raise MemfitError(
                    "There is nothing to report yet. Call the model once with gradients enabled."
                )
            entry, decision = last.entry, self._plans.decide(last.entry, last.planner)
            refilled = decision is not last.expected or last.strayed_after is not None
            if last.sizes:
                entry = CacheEntry(rescaled(entry.analysis, last.sizes), self.settings)
                decision = entry.planner_for(last.planner.dropped).decision(decision.plan, False)
            return report_of(decision, refilled, entry.minimum_bytes(decision), self._plans.made)

    @property
    def is_settled(self) -> bool:
        """Whether a call like the last would follow a plan of its own, if it needs one."""
        last = self._last
        return last is None or (last.sizes is None and last.entry.expected is not None)

    def foresee(self) -> Planner | None:
        """The last call, as a backward pass that started now would find it."""
        return self._last.current_planner() if self._last else None

    def last_decision(self) -> Decision | None:
        with self._lock:
            return self._plans.decide(self._last.entry, self._last.planner) if self._last else None

    def adopt_plans(self, other: Runner) -> None:
        with self._lock:
            self._plans.adopt(other._plans)

    def _steps_aside(self) -> bool:
        if not torch.is_grad_enabled() or inside_a_call() or _torch.is_transforming():
            return True
        if capture.steps_aside(self):
            return True
        if (has_hooks := _torch.saved_tensor_hooks_are_set()) and self.settings.budget is not None:
            self._warn_once(
                "hooks",
                "no budget applies inside checkpoint, save_on_cpu or other saved-tensor hooks. "
                "Remove them, or optimize the code around them.",
            )
        return has_hooks

    def _entry_for(
        self,
        frame: CallFrame,
        ended_in: State,
        followed: CacheEntry | None,
        outputs: Any,
        nodes: range,
    ) -> tuple[CacheEntry, Sizes | None]:
        """Tell what kind of call this was. With the entry of other sizes come the call's own."""
        if followed and frame.fast_call:
            if ended_in is State.FOLLOWING:
                return followed, None
            return followed, Sizes.of(frame)
        ops, ending = frame.tape.ops, (frame.ending(), tuple(tensor.shape for tensor in outputs))

        def key() -> Hashable:
            return tuple(op.call for op in ops), tuple(op.result for op in ops), ending

        def analyze() -> Analysis:
            quick = self._plans.has_seen(outline_of(frame.tape))
            graph = Graph(outputs, nodes, *frame.tape.nodes_by_thread.values())
            analysis = Analysis(frame, graph, ending, quick)
            if lacks := " and ".join(shortcomings(analysis.device)):
                message = f"on this {analysis.device.type} device the numbers stay the same, but"
                self._warn_once("device", f"{message} {lacks}.")
            return analysis

        if followed and ended_in is State.FOLLOWING:
            if (len(ops), ending) == (len(followed.analysis.ops), followed.analysis.ending):
                return followed, None
        elif followed and ended_in is State.RESIZED:
            is_reusable = followed.holding_all.growth and followed.analysis.can_serve(frame)
            if is_reusable and not self._plans.comes_again(key()):
                return followed, Sizes.of(frame)
        leave_fast_path(frame)
        frame.abandon_plan()
        return without_collecting(self._plans.entry_for, key(), analyze), None

    def _seal(
        self, frame: CallFrame, entry: CacheEntry, expected: Decision | None, sizes: Sizes | None
    ) -> None:
        planner = entry.expected.planner if entry.expected else entry.holding_all
        strayed_after = None if frame.plan else frame.ops_followed
        self._last = summary = CallSummary(entry, planner, expected, strayed_after, sizes)
        if entry.holding_all.fills_the_host:
            map_large_blocks(self)
        if not self._plans.can_fit(entry):
            self._refuse(entry, entry.holding_all)
        observed = {v: storage for v, storage in frame.outputs.items() if v in entry.observed}
        summary.outputs = OutputWatch(observed, frame.saves)
        if self.settings.budget == "auto":
            frame.lower_budget = lambda: self._lower_budget(entry, summary.chosen)
        frame.seal(partial(self._choose_plan, summary))

    def _lower_budget(self, entry: CacheEntry, failed: Decision | None) -> None:
        with self._lock:
            if failed:
                entry.lower(failed)

    def _choose_plan(self, call: CallSummary) -> ExecutionPlan:
        with self._lock:
            planner = call.current_planner()
            decision = call.chosen = call.entry.expected = self._plans.decide(call.entry, planner)
            if not decision.fits:
                self._refuse(call.entry, planner)
            elif call.has_overshot():
                self._warn_once(
                    "path",
                    "a call took a new path after following the plan for another, and "
                    f"exceeded its budget of {format_bytes(planner.budget_bytes or 0)}.",
                )
            return decision.execution_plan

    def _refuse(self, entry: CacheEntry, planner: Planner) -> None:
        settings = self.settings
        if not settings.strict and "budget" in self._warned:
            return
        least = entry.holding_all.minimum_bytes
        allow = "allow a higher max_slowdown" if settings.recompute else "allow recomputation"
        message = (
            f"No plan fits a budget of {format_bytes(planner.budget_bytes or 0)}. The least that "
            f"does is {format_bytes(least)} (budget={least}), and plain PyTorch needs "
            f"{format_bytes(planner.plain_bytes)}. Raise the budget, use a smaller batch, or "
            f"{'use another planner' if settings.planner else allow}."
        )
        if settings.strict:
            raise BudgetError(message, least)
        self._warn_once("budget", f"{message} Going on with the smallest plan.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"memfit: {message}", stacklevel=2)
