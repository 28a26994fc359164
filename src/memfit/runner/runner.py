"""Runs the calls of one optimized model or function, and is all that sees the three stages.

    a new kind of call    record ──► analyze ──► plan ──► backward follows the plan
    the same again        follow the plan, forward and backward
    other sizes           rescale ──► pick a known plan ──► follow it, forward and backward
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
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from memfit import _torch
from memfit.analysis.analysis import Analysis, outline_of
from memfit.analysis.graph import Graph
from memfit.analysis.ledger import Sizes
from memfit.analysis.occupancy import Occupancy
from memfit.device import capture
from memfit.device.allocator import HeapWatch, map_large_blocks
from memfit.device.backends import shortcomings
from memfit.errors import MemfitError
from memfit.optimizers import readers
from memfit.plan.search import warm_up
from memfit.reports import Report
from memfit.rules import rule_names
from memfit.runner.census import Census
from memfit.runner.module_names import ModuleNames
from memfit.runner.planning.cache import CacheEntry, PlanCache, Prediction, Resized
from memfit.runner.planning.inputs import Inputs
from memfit.runner.planning.planner import Decision, Planner, forward_bytes
from memfit.runner.refusal import Surroundings, refusal
from memfit.runner.replay_reads import ReplayReads
from memfit.runner.report import report_of
from memfit.runner.settings import Settings
from memfit.runner.whole_step import Caller, WholeStep
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.forward import ForwardHooks, inside_a_call, run_as_call
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.native.follower import Follower
from memfit.runtime.state import CallState, Phase
from memfit.runtime.watch import OutputWatch
from memfit.tiling.plugin import plugin_for
from memfit.utils.collector import without_collecting, without_full_passes
from memfit.utils.nested import differentiable_outputs, tensors_in
from memfit.utils.units import format_bytes

IDLE_CALLS = 100
"""A plan may have nothing to do. One call in so many is taped even so, in case the model has
changed."""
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
    def ending(self) -> Hashable:
        return self.state.ending(), tuple(tensor.shape for tensor in self.outputs)

    def key(self, occupancy: Occupancy) -> Hashable:
        ops = self.state.tape.ops
        return tuple(op.call for op in ops), tuple(op.result for op in ops), self.ending, occupancy


class Runner:
    def __init__(self, settings: Settings, quiet: bool = False, tiles: bool = True) -> None:
        """Without `tiles`, its tapes show each tensor that plain PyTorch makes."""
        self.settings, self._tiles = settings, tiles
        self._lock = threading.RLock()
        self._plans = PlanCache(settings)
        self.whole_step = WholeStep(settings)
        self._last: CallSummary | None = None
        self._calls = 0
        self._warned = {"budget", "calls", "device", "hooks", "outputs", "path"} if quiet else set()

    def run(
        self, function: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        _called.get(set()).add(self)
        if self._steps_aside():
            return function(*args, **kwargs)
        warm_up()
        inputs, call = Inputs.of(module, args, kwargs), partial(function, *args, **kwargs)
        caller = partial(_caller, module, args, kwargs)
        with self._lock:
            inputs = inputs._replace(occupancy=self.whole_step.before_call(caller))
            parameters = () if module is None else module.parameters()
            prediction = self._plans.predict(inputs, parameters)
        entry, expected, resized, may_bypass, *_ = prediction
        if expected and (expected.is_outdated or (self.settings.strict and not expected.fits)):
            expected = None
        self._calls += 1
        if entry and expected and may_bypass and self._calls % IDLE_CALLS:
            self._last = CallSummary(entry, expected.planner, expected, resized=resized)
            return run_as_call(None, call)

        rules = rule_names() if self.settings.rules is None else self.settings.rules
        state = CallState(rules, expected.execution_plan if expected else None, HeapWatch(self))
        state.cache.is_first_of_its_kind = entry is None
        if expected and entry and self.settings.limit.adapts_to_the_device:
            state.lower_budget = partial(self._lower_budget, entry, expected)
        readers.register(ReplayReads(state))
        if entry and state.plan and (trace := entry.traces.for_next_call(rules)):
            state.follower = without_collecting(Follower, trace, state.plan, state)
            state.tape.is_sharded = trace.is_sharded
        record = partial(
            self._record, state, call, module, caller, inputs, prediction._replace(plan=expected)
        )
        return record() if state.follower else without_full_passes(record)

    def _record(
        self,
        state: CallState,
        call: Callable[[], Any],
        module: nn.Module | None,
        caller: Callable[[], Caller],
        inputs: Inputs,
        prediction: Prediction,
    ) -> Any:
        """Run the forward pass, and see to it that backward will have a plan."""
        names, entry, expected = ModuleNames(module), prediction.entry, prediction.plan
        hooks = ForwardHooks(state, names, plugin_for(prediction.tiling if self._tiles else None))
        first_node = _torch.next_sequence_number()
        try:
            output, ended_in = hooks.run(call, self.settings.recompute)
            nodes = range(first_node, _torch.next_sequence_number())
            with self._lock, _torch.without_torch_function():
                outputs = differentiable_outputs(output)
                for tensor in outputs:
                    _torch.free_iteratively(tensor.grad_fn)
                if outputs or state.follower or any(state.live_saves()):
                    recording = Recording(state, inputs, caller, names, outputs, nodes)
                    entry, resized = self._entry_for(recording, ended_in, entry, expected)
                    if prediction.on_trial_for not in (None, entry) and not entry.expected:
                        entry.predecessor, entry.is_on_trial = prediction.on_trial_for, True
                    self._seal(recording, entry, expected, resized)
        except BaseException:
            hooks.abandon_plan()
            raise
        finally:
            hooks.close()
        return output

    def room(self, module: nn.Module | None, args: Any, kwargs: Any) -> int | None:
        """Under `memory`, what a call that is not recorded may use now, with its backward pass."""
        if (step_bytes := self.settings.limit.step_bytes) is None:
            return None
        with self._lock:
            occupancy = self.whole_step.before_call(partial(_caller, module, args, kwargs))
            return occupancy.room(step_bytes)

    def report(self) -> Report:
        with self._lock:
            if (last := self._last) is None:
                raise MemfitError(
                    "There is nothing to report yet. Call the model once with gradients enabled."
                )
            entry, decision = self._outcome_of(last)
            is_followed = last.expected is not None and last.expected.plan == decision.plan
            refilled = not is_followed or last.strayed_after is not None
            return report_of(decision, refilled, entry.minimum_bytes(decision), self._plans.made)

    def _outcome_of(self, call: CallSummary) -> tuple[CacheEntry, Decision]:
        """The plan that its backward pass follows, at its own sizes."""
        entry, decision = call.entry, self._plans.decide(call.entry, call.planner)
        if call.resized is None:
            return entry, decision
        inputs, sizes, fit = self._plans.refit(entry, call.planner, call.resized)
        analysis = entry.analysis.rescaled(sizes, inputs.shapes)
        entry = CacheEntry(analysis, self.settings, inputs, entry.forecast)
        planner = entry.planner_for(call.planner.dropped)
        return entry, planner.decision((fit or decision).plan, searched=False)

    @property
    def is_settled(self) -> bool:
        """Whether a call like the last would follow a plan, if it needs one."""
        return self._last is None or self._last.entry.expected is not None

    def foresee(self) -> Planner | None:
        """The last call, as a backward pass that started now would find it."""
        return self._last.current_planner() if self._last else None

    def last_decision(self) -> Decision | None:
        with self._lock:
            return self._outcome_of(self._last)[1] if self._last else None

    def adopt_plans(self, other: Runner) -> None:
        with self._lock:
            self._plans.adopt(other._plans)
            self.whole_step.adopt(other.whole_step)

    def _steps_aside(self) -> bool:
        if not torch.is_grad_enabled() or inside_a_call() or _torch.is_transforming():
            return True
        if capture.steps_aside(self):
            return True
        if (has_hooks := _torch.saved_tensor_hooks_are_set()) and self.settings.limit.is_given:
            self._warn_once(
                "hooks",
                "no budget applies inside checkpoint, save_on_cpu or other saved-tensor hooks. "
                "Remove them, or optimize the code around them.",
            )
        return has_hooks

    def _entry_for(
        self,
        recording: Recording,
        ended_in: Phase,
        followed: CacheEntry | None,
        plan: Decision | None,
    ) -> tuple[CacheEntry, Resized | None]:
        """Tell what kind of call this was. With the entry of other sizes come the call's own."""
        state, inputs = recording.state, recording.inputs
        if followed and ended_in is Phase.FOLLOWING and state.follower:
            return followed, None
        if followed and plan and ended_in is Phase.RESIZED:
            is_alike = state.follower or followed.analysis.can_serve(state)
            if is_alike and (resized := self._plans.go_on(followed, plan, inputs, Sizes.of(state))):
                return followed, resized
        deoptimize(state, "its sizes need another plan")
        ops, ending = state.tape.ops, recording.ending
        is_followed = (
            followed and ended_in is Phase.FOLLOWING and len(ops) == len(followed.analysis.ops)
        )
        if followed and is_followed and ending == followed.analysis.ending:
            return followed, None
        state.abandon_plan()
        if self._plans.is_known(recording.key(inputs.occupancy)):
            return self._entry_under(recording, inputs.occupancy), None
        if found := self._plans.take_over(inputs, Sizes.of(state), lambda a: a.resembles(state)):
            return found
        occupancy = self.whole_step.occupancy(without_collecting(self._census, recording))
        return self._entry_under(recording, occupancy), None

    def _census(self, recording: Recording) -> Census:
        return self.whole_step.learn(recording.state, recording.graph, recording.caller())

    def _entry_under(self, recording: Recording, occupancy: Occupancy) -> CacheEntry:
        state, inputs = recording.state, recording.inputs._replace(occupancy=occupancy)

        def analyze() -> Analysis:
            quick = self._plans.has_seen(outline_of(state.tape))
            graph, ending = recording.graph, recording.ending
            analysis = Analysis(state, graph, ending, quick, inputs.shapes, occupancy)
            if lacks := " and ".join(shortcomings(analysis.device)):
                message = f"on this {analysis.device.type} device the numbers stay the same, but"
                self._warn_once("device", f"{message} {lacks}.")
            return analysis

        return without_collecting(self._plans.entry_for, recording.key(occupancy), inputs, analyze)

    def _seal(
        self,
        recording: Recording,
        entry: CacheEntry,
        expected: Decision | None,
        resized: Resized | None,
    ) -> None:
        state = recording.state
        census: Census | None = None
        doubted: CacheEntry | None = None
        if not (fits := entry.is_on_trial or self._plans.can_fit(entry)) and self._would_refuse:
            deoptimize(state, "no plan fits")
            if census := self.whole_step.trusting_hooks(self._census(recording)):
                occupancy = self.whole_step.occupancy(census)
                doubted, entry, resized = entry, self._entry_under(recording, occupancy), None
                fits = self._plans.can_fit(entry)
        if resized is None:
            entry.traces.note(state)
        inputs = recording.inputs._replace(occupancy=entry.inputs.occupancy)
        self._plans.expect(inputs, entry, resized)

        planner = entry.expected.planner if entry.expected else entry.holding_all
        strayed_after = None if state.plan else state.ops_followed
        self._last = summary = CallSummary(entry, planner, expected, strayed_after, resized)
        summary.number, summary.without_trust = self._calls, doubted
        summary.trusted = census.hooks_that_free if census else frozenset()
        if (sized := (resized and resized.fit) or entry.holding_all).fills_the_host:
            map_large_blocks(self)
        if not fits and self._would_refuse:
            around = Surroundings(
                census or self._census(recording),
                recording.names.modules,
                self.whole_step.occupancy,
                lambda occupancy: self._entry_under(recording, occupancy).holding_all,
            )
            self._refuse(entry, entry.holding_all, around)
        is_short = sized.fills_the_host or entry.holding_all.fills_the_device
        self.whole_step.after_call(state, inputs.occupancy, is_short)
        observed = {v: storage for v, storage in state.outputs.items() if v in entry.observed}
        summary.outputs = OutputWatch(observed, state.saves)
        if self.settings.limit.adapts_to_the_device:
            state.lower_budget = lambda: self._lower_budget(entry, summary.chosen)
        state.seal(partial(self._choose_plan, summary))

    def _lower_budget(self, entry: CacheEntry, failed: Decision | None) -> None:
        with self._lock:
            if failed:
                entry.lower(failed)

    def _choose_plan(self, call: CallSummary) -> ExecutionPlan:
        with self._lock:
            if call.chosen is None:
                self._watch_the_loop(call)
            planner = call.current_planner()
            decision = call.chosen = call.entry.expected = self._plans.decide(call.entry, planner)
            if call.entry.is_on_trial:  # it is too late to refuse what memfit itself proposed
                self._plans.judge(call.entry, decision)
                return decision.execution_plan
            if call.resized:
                call.resized = self._plans.refit(call.entry, planner, call.resized)
                call.chosen = call.resized.fit or decision
                if not call.chosen.fits and not planner.is_lowered:
                    self._warn_once(
                        "outputs",
                        "a call at a new size holds more of its outputs than the last one did, "
                        "and may exceed its budget.",
                    )
                return call.chosen.execution_plan
            if not decision.fits:
                self._refuse(call.entry, planner)
            elif call.has_overshot():
                self._warn_once(
                    "path",
                    "a call took a new path after following the plan for another, and "
                    f"exceeded its budget of {format_bytes(planner.budget_bytes or 0)}.",
                )
            return decision.execution_plan

    def _watch_the_loop(self, call: CallSummary) -> None:
        """As a call's backward pass starts."""
        self._count_calls_since(call.number)
        self.whole_step.watch_hooks(call.trusted, partial(self._refuse_after_all, call))

    def _count_calls_since(self, number: int) -> None:
        calls = self._calls - number + 1
        if self.settings.limit.step_bytes and calls > self.whole_step.calls:
            self.whole_step.calls = calls
            self._warn_once(
                "calls",
                f"{calls} calls ran before one backward pass, so this step may exceed its memory. "
                "From now on they share it. For a better plan, optimize a function that makes "
                "them all.",
            )

    def _refuse_after_all(self, call: CallSummary) -> None:
        if doubted := call.without_trust:
            self._refuse(doubted, doubted.holding_all)

    @property
    def _would_refuse(self) -> bool:
        return self.settings.strict or "budget" not in self._warned

    def _refuse(
        self, entry: CacheEntry, planner: Planner, around: Surroundings | None = None
    ) -> None:
        if self.settings.strict:
            raise refusal(planner, entry.holding_all, around)
        if self._would_refuse:
            message = refusal(planner, entry.holding_all, around)
            self._warn_once("budget", f"{message} Going on with the smallest plan.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"memfit: {message}", stacklevel=2)


def _caller(module: nn.Module | None, args: Any, kwargs: Any) -> Caller:
    return Caller(module, list(tensors_in((args, kwargs))))
