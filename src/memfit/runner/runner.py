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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from memfit import _torch
from memfit.analysis.analysis import Analysis, outline_of
from memfit.analysis.ledger import Sizes
from memfit.analysis.occupancy import ALONE, Occupancy
from memfit.device import capture
from memfit.device.allocator import HeapWatch, map_large_blocks
from memfit.device.backends import shortcomings
from memfit.errors import MemfitError
from memfit.optimizers import readers
from memfit.plan.search import warm_up
from memfit.reports import Report
from memfit.rules import rule_names
from memfit.runner.advice import suggest_a_budget
from memfit.runner.calls import CallSummary, Recording
from memfit.runner.census import Census
from memfit.runner.checking.checker import CLOSE_CHECKS, Checker
from memfit.runner.checking.step import StepCheck, run_checked
from memfit.runner.module_names import ModuleNames
from memfit.runner.notices import Notices
from memfit.runner.planning.cache import CacheEntry, PlanCache, Prediction, Resized
from memfit.runner.planning.inputs import Inputs
from memfit.runner.planning.planner import Decision, Planner
from memfit.runner.refusal import Surroundings, refusal
from memfit.runner.replay_reads import ReplayReads
from memfit.runner.report import report_of
from memfit.runner.settings import Settings
from memfit.runner.under_hooks import run_under_hooks
from memfit.runner.waiting import WaitingCalls
from memfit.runner.whole_step import Caller, WholeStep
from memfit.runtime.checkpointing.entry import catch_regions
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.forward import ForwardHooks, inside_a_call, run_as_call
from memfit.runtime.functions import catch_functions
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.native.extension import extension
from memfit.runtime.native.follower import Follower
from memfit.runtime.regions import Regions
from memfit.runtime.state import CallState, Phase
from memfit.runtime.traffic import NO_TRANSFERS
from memfit.runtime.watch import OutputWatch
from memfit.tiling.plugin import plugin_for
from memfit.utils.collector import without_collecting, without_full_passes
from memfit.utils.log import logger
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


class Runner:
    _has_compiled_parts = False
    is_for_a_tool = False
    """Whether its calls only show what an optimized model's would do."""

    def __init__(self, settings: Settings, quiet: bool = False, tiles: bool = True) -> None:
        """Without `tiles`, its tapes show the step as plain PyTorch runs it, regions and all."""
        self.settings, self._tiles = settings, tiles
        self.regions = Regions()
        self.regions.all_stay = not (tiles and settings.recompute)
        self._lock = threading.RLock()
        self._plans = PlanCache(settings)
        self.whole_step = WholeStep(settings)
        self.notices = Notices(quiet)
        self.checker = Checker(settings, self.notices)
        self.checks_steps = not quiet
        self._last: CallSummary | None = None
        self._calls = 0
        self._waiting = WaitingCalls()

    def run(
        self, function: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        _called.get(set()).add(self)
        if self._steps_aside():
            return function(*args, **kwargs)
        call, caller = partial(function, *args, **kwargs), partial(caller_of, module, args, kwargs)
        if _torch.saved_tensor_hooks_are_set():
            return run_under_hooks(
                partial(run_as_call, None, call), caller, self.settings, self.notices
            )
        warm_up()
        catch_functions()
        catch_regions()
        inputs = Inputs.of(module, args, kwargs)
        with self._lock:
            self._prepare(caller)
            self._waiting.make_room(self.whole_step.calls)
            inputs = inputs._replace(occupancy=self._found(self.whole_step.before_call(caller)))
            parameters = () if module is None else module.parameters()
            prediction = self._plans.predict(inputs, parameters)
        entry, expected, resized, may_bypass, *_ = prediction
        if expected and (expected.is_outdated or (self.settings.strict and not expected.fits)):
            expected = None
        if self.regions.before_call():
            expected = None
        self._calls += 1
        if entry and expected and may_bypass and self._calls % IDLE_CALLS:
            self._last = CallSummary(
                entry, expected.planner, expected, inputs.size, resized=resized
            )
            return run_as_call(None, call)

        rules = rule_names() if self.settings.rules is None else self.settings.rules
        state = CallState(rules, expected.execution_plan if expected else None, HeapWatch(self))
        state.cache.is_first_of_its_kind = entry is None
        traffic = state.cache.traffic
        traffic.residents = self.whole_step.residents
        traffic.host_limit = (self.settings.host_memory or 0) if self.settings.offload else None
        traffic.follow(state.plan.timetable if state.plan else NO_TRANSFERS)
        state.stands_for_a_native_call = self.is_for_a_tool and extension() is not None
        if expected and entry and self.settings.limit.adapts_to_the_device:
            state.lower_budget = partial(self._lower_budget, entry, expected)
        readers.register(ReplayReads(state))
        may_follow = not self.checker.is_suspicious
        if entry and state.plan and may_follow and (trace := entry.traces.for_next_call(rules)):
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
        plugin = plugin_for(prediction.tiling if self._tiles else None)
        hooks = ForwardHooks(state, names, plugin, self.regions)
        known = entry.measurements_of(expected) if entry and expected else None
        if not (known and known.calls >= CLOSE_CHECKS):  # the plan is new, and so are its blocks
            self.whole_step.join_free_memory()
        check = self.checker.start(known, inputs.size) if self.checks_steps else None
        first_node = state.tape.first_node = _torch.next_sequence_number()
        try:
            output, ended_in = run_checked(check, hooks.run, call, self.settings.recompute)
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
                    summary = self._seal(recording, entry, expected, resized)
                    self._go_on_checking(check, recording, summary)
        except BaseException:
            hooks.abandon_plan()
            if check:
                check.abandon()
            raise
        finally:
            hooks.close()
        return output

    def _prepare(self, caller: Callable[[], Caller]) -> None:
        if self.checker.device is None and self.checks_steps:
            module, inputs = caller()
            self.checker.prepare(
                [*inputs, *islice(() if module is None else module.parameters(), 1)]
            )

    def _found(self, occupancy: Occupancy) -> Occupancy:
        findings = self.checker.findings
        return (
            occupancy if findings == occupancy.findings else replace(occupancy, findings=findings)
        )

    def _go_on_checking(
        self, check: StepCheck | None, recording: Recording, call: CallSummary
    ) -> None:
        analysis, state = call.entry.analysis, recording.state
        self.checker.device = analysis.device
        if check is None or check.device != analysis.device:
            return
        if check.is_close and not (state.follower or call.resized):
            check.observe(analysis.guesses, recording.graph, state)
        check.watch_outputs(state.outputs.values())
        graph = recording.graph if check.is_close else None
        outputs = [output for output in recording.outputs if recording.has_made(output)]
        check.await_backward(outputs, graph, partial(self._judge, call))

    def _judge(self, call: CallSummary, check: StepCheck) -> None:
        with self._lock:
            if self._has_compiled_parts:
                return
            if (decision := call.chosen or call.expected) is None:  # nothing was saved
                decision = self._plans.decide(call.entry, call.current_planner())
            self.checker.judge(check, call.expectation(decision, self.whole_step.calls))

    def occupancy(self, module: nn.Module | None, args: Any, kwargs: Any) -> Occupancy:
        """For a call that is not recorded. Only `memory` has to know what is beside it."""
        if self.settings.limit.step_bytes is None:
            return self._found(ALONE)
        with self._lock:
            caller = partial(caller_of, module, args, kwargs)
            return self._found(self.whole_step.before_call(caller))

    def report(self) -> Report:
        with self._lock:
            if (last := self._last) is None:
                raise MemfitError(
                    "There is nothing to report yet. Call the model once with gradients enabled."
                )
            entry, decision = self._outcome_of(last)
            is_followed = last.expected is not None and last.expected.plan == decision.plan
            refilled = not is_followed or last.strayed_after is not None
            report = report_of(decision, refilled, entry.minimum_bytes(decision), self._plans.made)
            measurements = last.entry.measurements_of(last.chosen or last.expected or decision)
            return replace(report, measured_bytes=measurements.at(last.size))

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

    def learn_from(self, other: Runner) -> None:
        """For new settings in the same loop, so that the size which a refusal has named holds."""
        if bool(other.settings.limit.step_bytes) == bool(self.settings.limit.step_bytes):
            self.checker.adopt(other.checker)

    def adopt_plans(self, other: Runner) -> None:
        with self._lock:
            self._plans.adopt(other._plans)
            self.whole_step.adopt(other.whole_step)

    def _steps_aside(self) -> bool:
        if not torch.is_grad_enabled() or inside_a_call() or _torch.is_transforming():
            return True
        return capture.steps_aside(self)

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
        return self.whole_step.learn(recording.state, recording.leaves(), recording.caller())

    def _entry_under(self, recording: Recording, occupancy: Occupancy) -> CacheEntry:
        occupancy = self._found(occupancy)
        state, inputs = recording.state, recording.inputs._replace(occupancy=occupancy)

        def analyze() -> Analysis:
            quick = self._plans.has_seen(outline_of(state.tape))
            graph, ending, regions = recording.graph, recording.ending, recording.checkpoints
            analysis = Analysis(state, graph, ending, quick, inputs.shapes, occupancy, regions)
            if lacks := " and ".join(shortcomings(analysis.device)):
                message = f"on this {analysis.device.type} device the numbers stay the same, but"
                self.notices.warn("device", f"{message} {lacks}.")
            return analysis

        return without_collecting(self._plans.entry_for, recording.key(occupancy), inputs, analyze)

    def _seal(
        self,
        recording: Recording,
        entry: CacheEntry,
        expected: Decision | None,
        resized: Resized | None,
    ) -> CallSummary:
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
        summary = CallSummary(entry, planner, expected, inputs.size, strayed_after, resized)
        self._last = summary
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
            state.lower_budget = partial(self._lower_in_backward, summary)
        state.seal(partial(self._choose_plan, summary))
        if self.settings.limit.step_bytes:
            self._waiting.add(state, summary)
        return summary

    def _lower_in_backward(self, call: CallSummary) -> None:
        call.has_run_out = True
        self._lower_budget(call.entry, call.chosen)

    def _lower_budget(self, entry: CacheEntry, failed: Decision | None) -> None:
        with self._lock:
            if failed:
                entry.lower(failed)

    def _choose_plan(self, call: CallSummary) -> ExecutionPlan:
        with self._lock:
            if call.chosen is None:
                self._watch_the_loop(call)
            planner = call.current_planner()
            if call.is_displaced:
                call.chosen = self._plans.beside_gradients(call.entry, planner, call.resized)
                return call.chosen.execution_plan
            decision = call.chosen = call.entry.expected = self._plans.decide(call.entry, planner)
            if is_trial := call.entry.is_on_trial:
                self._plans.judge(call.entry, decision)
            suggest_a_budget(call.entry, decision, self.notices)
            if is_trial:  # it is too late to refuse what memfit itself proposed
                return decision.execution_plan
            if call.resized:
                call.resized = self._plans.refit(call.entry, planner, call.resized)
                call.chosen = call.resized.fit or decision
                if not call.chosen.fits and not planner.is_lowered:
                    self.notices.warn(
                        "outputs",
                        "a call at a new size holds more of its outputs than the last one did, "
                        "and may exceed its budget.",
                    )
                return call.chosen.execution_plan
            if not decision.fits:
                self._refuse(call.entry, planner)
            elif call.has_overshot():
                self.notices.warn(
                    "path",
                    "a call took a new path after following the plan for another, and "
                    f"exceeded its budget of {format_bytes(planner.budget_bytes or 0)}.",
                )
            return decision.execution_plan

    def _watch_the_loop(self, call: CallSummary) -> None:
        """As a call's backward pass starts."""
        self._count_calls_since(call.number)
        self.whole_step.watch_hooks(call.trusted, partial(self._refuse_after_all, call))

    def _count_calls_since(self, number: int) -> bool:
        """Returns whether more calls share the memory from now on."""
        calls = self._calls - number + 1
        if not self.settings.limit.step_bytes or calls <= self.whole_step.calls:
            return False
        self.whole_step.calls = calls
        logger.info("%d calls ran before one backward pass, so they now share the memory.", calls)
        return True

    def _refuse_after_all(self, call: CallSummary) -> None:
        if doubted := call.without_trust:
            self._refuse(doubted, doubted.holding_all)

    @property
    def _would_refuse(self) -> bool:
        return self.settings.strict or self.notices.is_new("budget")

    def _refuse(
        self, entry: CacheEntry, planner: Planner, around: Surroundings | None = None
    ) -> None:
        if self.settings.strict:
            raise refusal(planner, entry.holding_all, around)
        if self._would_refuse:
            message = refusal(planner, entry.holding_all, around)
            self.notices.warn("budget", f"{message} Going on with the smallest plan.")


def caller_of(module: nn.Module | None, args: Any, kwargs: Any) -> Caller:
    return Caller(module, list(tensors_in((args, kwargs))))
