"""The runner of an optimized model: the eager one, until `torch.compile` has a part in a call.

A call for which no plan is known is observed. If it turns out to have graphs, they are planned and
compiled as its backward pass ends, since only then is it known which outputs the caller has kept.
"""

from __future__ import annotations

import copy
import gc
import itertools
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from memfit import _torch
from memfit._torch import dynamo
from memfit._torch.dynamo import Callback
from memfit.analysis.graph import Graph
from memfit.analysis.occupancy import ALONE
from memfit.compile.calls.calls import Observation, PlannedCall, current_call, rough_runner
from memfit.compile.calls.planning import CallPlanner, Store
from memfit.compile.calls.plans import ALLOWED, CallPlan, CompiledGraph, Signature
from memfit.device import backend_of
from memfit.errors import BudgetError
from memfit.reports import Report
from memfit.runner.checking.checker import Checker, Expectation
from memfit.runner.checking.step import StepCheck, run_checked
from memfit.runner.planning.cache import CacheEntry
from memfit.runner.planning.inputs import Inputs
from memfit.runner.planning.planner import Planner
from memfit.runner.refusal import Surroundings
from memfit.runner.runner import Runner, caller_of
from memfit.runner.settings import Settings
from memfit.utils.log import logger
from memfit.utils.nested import differentiable_outputs, tensors_in
from memfit.utils.units import format_bytes

MOST_PLANS = 32
ROOM_FOR_THE_LOOP = 1.01
"""What is beside a call is rounded up, and by more in a larger `memory`."""
by_name: weakref.WeakValueDictionary[str, CompilingRunner] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class CompilingRunner(Runner):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name = f"runner {next(_numbers)}"
        """What traced code knows it by, since Dynamo guards a string by its value."""
        by_name[self.name] = self
        self._store, self._searches = Store(), 0
        self._call_plans: list[CallPlan] = []
        self._pending: list[tuple[Signature, Observation]] = []
        self._strayed: set[Signature] = set()
        self._followed: CallPlan | None = None
        self.on_first_call: Callable[[], None] | None = None
        self._size = 0
        """The number of elements in the last call's inputs."""

    def note_call(self) -> None:
        callback, self.on_first_call = self.on_first_call, None
        if callback:
            callback()

    def call(
        self,
        callback: Callback,
        function: Callable[..., Any],
        module: nn.Module | None,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """`callback` is Dynamo's, if the call comes from compiled code."""
        if self.on_first_call and torch.is_grad_enabled():
            self.note_call()
        if not dynamo.is_loaded():
            return self.run(function, module, args, kwargs)
        if dynamo.missing_from_dynamo():
            # Many libraries import Dynamo and compile nothing. Their models do not need it.
            if callback or dynamo.is_compiled(function):
                dynamo.check_dynamo()
            return self.run(function, module, args, kwargs)
        backend, has_hooks = dynamo.backend_of(callback), _torch.saved_tensor_hooks_are_set()
        if callback and has_hooks and not (current_call() or self._steps_aside()):
            return self.run(partial(dynamo.call_with, callback, function), module, args, kwargs)
        if current_call() or self._steps_aside() or has_hooks or (callback and backend is None):
            plainly = partial(dynamo.call_with, callback, function) if callback else function
            return (
                plainly(*args, **kwargs)
                if current_call() or callback
                else self.run(plainly, module, args, kwargs)
            )
        is_compiled = callback or self._has_compiled_parts or dynamo.is_compiled(function)
        if not is_compiled:
            return self._run_eagerly(function, module, args, kwargs)
        self._compile_pending()
        signature = self._signature_of(backend, module, args, kwargs)
        if plans := self._plans_for(signature):
            return self._follow(plans, signature, callback, function, module, args, kwargs)
        observation = Observation(rough_runner(self.settings))
        observation.runner.whole_step = self.whole_step
        # It is only to say so if it goes over. The compiled code will have other kernels.
        observation.runner.checker = Checker(self.settings, self.notices)
        observation.runner.checks_steps = self.settings.limit.has_figure
        self._calls += 1
        output = observation.runner.run(
            observation.around(function, callback), module, args, kwargs
        )
        self._await_backward(signature, observation, output)
        return output

    def _run_eagerly(
        self, function: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        """It may yet come to a part that is compiled."""
        observation, self._followed = Observation(self), None
        # A later call is not analyzed anew, and compiled code has no tiles.
        observation.is_complete = self._last is None and self.settings.exact
        inside = observation.around(function, None)

        def noting_graphs(*args: Any, **kwargs: Any) -> Any:
            output = inside(*args, **kwargs)
            self._has_compiled_parts |= observation.has_graphs
            return output

        output = self.run(noting_graphs, module, args, kwargs)
        if observation.has_graphs:
            self._await_backward(
                self._signature_of(None, module, args, kwargs), observation, output
            )
        return output

    def _signature_of(
        self, backend: object, module: nn.Module | None, args: Any, kwargs: Any
    ) -> Signature:
        name = backend and getattr(backend, "compiler_name", id(backend))
        occupancy, memory = self.occupancy(module, args, kwargs), self.settings.limit.step_bytes
        inputs = Inputs.of(module, args, kwargs)._replace(occupancy=self._found(ALONE))
        return Signature(inputs, name, memory and occupancy.room(memory), occupancy)

    def _settings_for(self, signature: Signature) -> Settings:
        return (
            self.settings if signature.room is None else self.settings.with_budget(signature.room)
        )

    def _plans_for(self, signature: Signature) -> list[CallPlan]:
        """The likeliest first: the latest that was made for just these inputs."""
        with self._lock:
            if signature in self._strayed:
                self._strayed.remove(signature)
                return []
            plans = [plan for plan in reversed(self._call_plans) if plan.serves(signature)]
        plans.sort(key=lambda plan: plan.signature.inputs != signature.inputs)
        return [plan for plan in plans if plan.eager_runner is plans[0].eager_runner]

    def _follow(
        self,
        plans: list[CallPlan],
        signature: Signature,
        callback: Callback,
        function: Callable[..., Any],
        module: nn.Module | None,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if plans[0].shortfall:
            self._fall_short(plans[0].shortfall)
        call = PlannedCall(plans, self._settings_for(signature))
        inside, runner = call.around(function, callback), plans[0].eager_runner
        self._prepare(partial(caller_of, module, args, kwargs))
        check = self.checker.start(plans[0].measurements, signature.inputs.size)
        first_node = _torch.next_sequence_number()
        if runner:
            output = run_checked(check, runner.run, inside, module, args, kwargs)
        else:
            output = run_checked(check, partial(inside, *args, **kwargs))
        with self._lock:
            self._followed, self._size = call.plans[0], signature.inputs.size
            if check and not call.has_strayed and call.counts.total() == self._followed.run_count:
                nodes = range(first_node, _torch.next_sequence_number())
                self._check_backward(check, output, nodes, signature)
            elif self._followed.graphs and not call.counts and self.settings.limit.has_figure:
                self.notices.warn(
                    "uncompiled",
                    "torch.compile has given up on a call, which then ran with no plan and may "
                    "have exceeded its budget. The next one like it is planned.",
                )
            if self.settings.limit.step_bytes:
                self.whole_step.after_a_call_without_a_tape(tensors_in(output))
            if call.has_strayed or (self._followed.graphs and not call.counts):
                self._strayed.add(signature)
                for plan in plans:
                    plan.growth = plan.growth if plan.signature.inputs == signature.inputs else None
        return output

    def _check_backward(
        self, check: StepCheck, output: Any, nodes: range, signature: Signature
    ) -> None:
        plan, outputs = self._followed, differentiable_outputs(output)
        assert plan
        outputs = [each for each in outputs if _torch.sequence_number(each.grad_fn) in nodes]
        is_own_size = signature.inputs == plan.signature.inputs
        room = plan.room if is_own_size or self.settings.limit.share is None else None
        room = room and (signature.room or room)
        if plan.measurements.calls == 1 and backend_of(check.device).is_asynchronous:
            room = None  # Inductor tunes its kernels once, with a buffer as large as the L2 cache
        # Its own plan is for the graphs alone, so only going over the limit is a lesson.
        planned, occupancy = room or plan.planned_bytes, signature.occupancy
        expected = Expectation(
            plan.measurements, self._size, planned, room, occupancy, loss_bytes=planned
        )
        graph = Graph(outputs, nodes) if check.is_close else None
        check.await_backward(outputs, graph, partial(self.checker.judge, expected=expected))

    def _fall_short(self, error: BudgetError) -> None:
        if self.settings.strict:
            raise copy.copy(error)
        self.notices.warn("budget", f"{error} Going on with the smallest plan.")

    def _await_backward(self, signature: Signature, observation: Observation, output: Any) -> None:
        if not observation.is_complete:
            return
        if observation.has_graphs:
            gc.collect()  # Dynamo leaves cycles that hold outputs, which the caller may not want
        with self._lock:
            self._pending.append((signature, observation))
        reference, number = weakref.ref(self), self._calls

        @_torch.never_compiled
        def compile_pending() -> None:
            if runner := reference():
                if runner._count_calls_since(number):
                    runner.notices.warn(
                        "calls",
                        "several compiled calls ran before one backward pass, so this step may "
                        "exceed its memory. From now on they share it.",
                    )
                runner._compile_pending()

        @_torch.never_compiled
        def on_backward(_: object) -> None:
            _torch.after_backward(compile_pending)

        for tensor in differentiable_outputs(output):
            tensor.grad_fn.register_prehook(on_backward)  # type: ignore[union-attr]

    def _compile_pending(self) -> None:
        with self._lock:
            while self._pending:
                signature, observation = self._pending.pop(0)
                if decision := observation.runner.last_decision():
                    plan = self._plan(signature, observation, decision.planner)
                    self._call_plans = [*self._call_plans[1 - MOST_PLANS :], plan]
                    self._followed, self._size = plan, signature.inputs.size

    def _plan(self, signature: Signature, observation: Observation, eager: Planner) -> CallPlan:
        if self.settings.limit.step_bytes:  # the first call has only just shown what is beside it
            signature = signature._replace(room=eager.budget_bytes)
        settings, excess = self._settings_for(signature), self.checker.findings.unforeseen
        if excess and eager.budget_bytes:
            settings = settings.with_budget(max(eager.budget_bytes - excess, 1))
        planner = CallPlanner(eager, observation.runs, settings, self._store)
        codes, budget = planner.compile(), planner.budget_bytes
        self._searches += planner.searches
        logger.info("Planned %d compiled graphs: a new kind of call.", len(codes))
        if not codes:
            runner = _EagerRunner(settings, self, eager, 0)
            return CallPlan(
                signature, {}, runner, math.inf, eager.plain_bytes, 0, 1.0, (), int, eager.room
            )

        peak, minimum, between = planner.peak, planner.minimum_finder(), None
        shortfall = None
        if planner.plans_eager_ops:
            rest = settings if budget is None else settings.with_budget(max(budget - peak, 1))
            between = _EagerRunner(rest, self, eager, peak)
        elif budget is not None and not (peak <= ALLOWED * budget and eager.admits(0)):
            shortfall = _shortfall(eager, budget + excess, minimum() + excess)
        graphs = {}
        for graph, count in planner.run_counts().items():
            runs = [run.symbols for run in planner.runs if run.graph is graph]
            largest = {symbol: max(run[symbol] for run in runs) for symbol in runs[0]}
            graphs[graph] = CompiledGraph(codes[graph], count, largest)
        growth = None
        if any(graph.is_dynamic for graph in graphs):
            # Attention's memory may grow as the square of a length.
            has_room = budget and not between and settings.limit.share is None
            growth = max(math.sqrt(budget / peak), 1) if budget and has_room else 1.0
            growth = math.inf if budget is None else growth
        figures = planner.plain_bytes, peak, planner.slowdown, tuple(planner.rows()), minimum
        plan = CallPlan(signature, graphs, between, growth, *figures, eager.room)
        if shortfall:
            plan.shortfall, plan.room = shortfall, None
        return plan

    def _refuse(
        self, entry: CacheEntry, planner: Planner, around: Surroundings | None = None
    ) -> None:
        """What the eager plan for a call with graphs can't reach, the compiled one may."""
        if not self._has_compiled_parts:
            super()._refuse(entry, planner, around)

    def report(self) -> Report:
        self._compile_pending()
        if (plan := self._followed) is None:
            return super().report()
        graphs, runner = plan.report(self._searches, self._size), plan.eager_runner
        if runner is None or runner.last_decision() is None:
            return graphs
        eager = runner.report()
        return Report(
            plan.plain_bytes if plan.graphs else eager.plain_bytes,
            graphs.planned_bytes + eager.planned_bytes,
            graphs.minimum_bytes + eager.minimum_bytes,
            max(graphs.slowdown, eager.slowdown),
            graphs.plans_made + eager.plans_made,
            graphs.rows + eager.rows,
            graphs.measured_bytes,
        )


class _EagerRunner(Runner):
    """For the ops between graphs. It has what those leave of the budget."""

    def __init__(
        self, settings: Settings, owner: CompilingRunner, whole: Planner, taken: int
    ) -> None:
        super().__init__(replace(settings, strict=False, exact=True))
        self.checks_steps, self.regions.all_stay = False, True
        self._owner, self._whole, self._taken = weakref.ref(owner), whole, taken

    def _refuse(
        self, entry: CacheEntry, planner: Planner, around: Surroundings | None = None
    ) -> None:
        if owner := self._owner():
            least = self._taken + entry.holding_all.minimum_bytes
            owner._fall_short(_shortfall(self._whole, self._whole.budget_bytes or 0, least))
        self.notices.note("budget")


def _shortfall(whole: Planner, given: int, least: int) -> BudgetError:
    """`whole` is the eager planner of the observed call, and the sizes are for the call alone."""
    name = "budget"
    if memory := whole.settings.limit.step_bytes:
        occupancy = whole.analysis.occupancy
        in_call = occupancy.outside + occupancy.calls * least
        name, given = "memory", memory
        least = math.ceil(ROOM_FOR_THE_LOOP * max(in_call, occupancy.step_peak(whole.held_in_step)))
    message = (
        f"No plan for the compiled code fits a {name} of {format_bytes(given)}. The least that "
        f"does is {format_bytes(least)} ({name}={least}). Raise the {name}, or use a smaller "
        "batch."
    )
    if not whole.settings.exact:
        message += " Nothing is tiled under torch.compile, so the eager model may need less."
    return BudgetError(message, least)
