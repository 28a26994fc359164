"""The call that is running on this thread, to which memfit's backend hands each graph."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from memfit import _torch
from memfit._torch import dispatcher, dynamo
from memfit._torch.dynamo import Callback
from memfit.compile.calls.plans import CallPlan
from memfit.compile.graphs.graph import Graph, Symbols, is_worth_deferring
from memfit.ops import settings
from memfit.plan import Plan, Problem
from memfit.plan.search import roughly
from memfit.plan.simulator import Simulator
from memfit.runner.runner import Runner
from memfit.runner.settings import Settings
from memfit.runtime.forward import current_hooks
from memfit.tape.records import Buffer, ValueRecord
from memfit.tape.tape import Tape

_thread = threading.local()


class DeferringBackend:
    """Wraps the user's. Its graphs serve any model and budget, since calls bring the plans."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.__name__ = inner, getattr(inner, "__name__", "memfit")

    def __eq__(self, other: object) -> bool:
        """Dynamo asks, before it uses code that another callback has compiled."""
        innermost = dynamo.innermost
        return isinstance(other, DeferringBackend) and bool(
            innermost(self.inner) == innermost(other.inner)
        )

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if not is_worth_deferring(module, inputs):
            return self.inner(module, inputs, **options)
        graph = Graph(self.inner, module, inputs, options)

        def run(*arguments: Any) -> Any:
            if graph.unplanned or (call := current_call()) is None:
                return (graph.unplanned or graph.run_op_by_op)(*arguments)
            return call.run_graph(graph, arguments)

        return run


def current_call() -> Call | None:
    return getattr(_thread, "call", None)


def rough_runner(wanted: Settings) -> Runner:
    """For a step that runs only until there is compiled code, and that is never refused."""
    planner = wanted.planner or (_low if wanted.limit.share else roughly)
    runner = Runner(replace(wanted, strict=False, planner=planner, exact=True), quiet=True)
    runner.regions.all_stay = True
    return runner


def _low(problem: Problem) -> Plan:
    """A share is of a peak that tracing may have raised, as `plain_peak.py` explains."""
    simulator, plan = Simulator(problem), roughly(replace(problem, budget=None))
    fits = simulator.peak_of(plan, first_call=True) <= (problem.budget or 0)
    return plan if fits else roughly(problem)


class Call(ABC):
    def __init__(self) -> None:
        self._takes_any_backend = False
        self._pack_hook: object = None

    @abstractmethod
    def run_graph(self, graph: Graph, arguments: Sequence[Any]) -> Any: ...

    def around(self, function: Callable[..., Any], callback: Callback) -> Callable[..., Any]:
        """`function`, with memfit's backend for `callback` and for all that is compiled inside."""
        self._takes_any_backend = bool(callback) or dynamo.is_compiled(function)

        def inside(args: Any, kwargs: Any, undo: settings.Undo) -> Any:
            undo += partial(vars(_thread).pop, "call", None), dynamo.stop_swapping
            _thread.call, self._pack_hook = self, dynamo.pack_hook()
            dynamo.start_swapping(self._swap)
            if not callback:
                return function(*args, **kwargs)
            ours = dynamo.in_stance(self._swap(callback))
            return dynamo.call_with(ours, function, *args, **kwargs)

        return lambda *args, **kwargs: settings.with_undo(partial(inside, args, kwargs))

    def _swap(self, callback: Callback) -> Callback:
        if hooks := current_hooks():
            hooks.before_compiled_code()
        backend = dynamo.backend_of(callback)
        if backend is None or isinstance(backend, DeferringBackend):
            return callback
        # What `checkpoint` runs again in backward has to be the code that it ran the first time.
        is_checkpointed = dynamo.pack_hook() not in (None, self._pack_hook)
        if is_checkpointed or not torch.is_grad_enabled() or _torch.is_transforming():
            return callback
        takes_it, self._takes_any_backend = self._takes_any_backend, False
        if takes_it or dynamo.is_known_to_partition(backend):
            return dynamo.twin_of(callback, DeferringBackend)
        return callback


class Run(NamedTuple):
    """One run of a graph, as the tape of the call has it."""

    graph: Graph
    symbols: Symbols
    ops: range
    nodes: range
    """The sequence numbers of its autograd nodes."""
    inputs: dict[int, tuple[Buffer, ValueRecord]]
    outputs: dict[int, tuple[Buffer, ValueRecord]]


class Observation(Call):
    """Its graphs run op by op, under an eager runner that keeps the budget and analyzes them."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner, self.has_graphs, self.is_complete = runner, False, True
        self.runs: list[Run] = []

    def run_graph(self, graph: Graph, arguments: Sequence[Any]) -> Any:
        self.has_graphs, hooks = True, current_hooks()
        if hooks is None:
            self.is_complete = False
            return graph.run_op_by_op(*arguments)
        hooks.become_a_mode("compiled code runs")
        tape, symbols = hooks.tape, graph.symbols_in(arguments)
        first_op, first_node = len(tape.ops), _torch.next_sequence_number()
        results = graph.run_op_by_op(*arguments)
        spans = range(first_op, len(tape.ops)), range(first_node, _torch.next_sequence_number())
        if spans[0]:
            self.runs.append(
                Run(graph, symbols, *spans, _find(tape, arguments), _find(tape, results))
            )
        return results


def _find(tape: Tape, items: Sequence[Any]) -> dict[int, tuple[Buffer, ValueRecord]]:
    with _torch.without_torch_function():
        buffers = {
            position: tape.find(item.untyped_storage())
            for position, item in enumerate(items)
            if isinstance(item, Tensor) and _torch.is_ordinary(item)
        }
    return {position: (buffer, buffer.value) for position, buffer in buffers.items() if buffer}


class PlannedCall(Call):
    """Follows whichever of some plans has code for each graph that it comes to."""

    def __init__(self, plans: list[CallPlan], wanted: Settings) -> None:
        super().__init__()
        self.plans, self._settings = plans, wanted
        self.counts: Counter[Graph] = Counter()
        self.has_strayed = False

    def run_graph(self, graph: Graph, arguments: Sequence[Any]) -> Any:
        self.counts[graph] += 1
        symbols = graph.symbols_in(arguments)
        plans = [plan for plan in self.plans if plan.admits(graph, self.counts[graph], symbols)]
        self.has_strayed |= not plans
        if not (plans and graph.accepts(symbols)):
            is_alone = self.plans[0].run_count == self.counts.total() == 1
            wanted = self._settings if is_alone else self._settings.with_budget("min")
            return rough_runner(wanted).run(graph.run_op_by_op, None, arguments, {})
        code = plans[0].graphs[graph].code
        self.plans = [plan for plan in plans if plan.graphs[graph].code is code]
        if plans[0].eager_runner is None:
            return code(*arguments)
        with dispatcher.without_modes():  # it has its own part of the budget
            return code(*arguments)
