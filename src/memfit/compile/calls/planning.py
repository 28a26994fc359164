"""One plan for all graphs of an observed call, and compiling them until the code keeps to it.

Code that the model has already is used again if it fits. Otherwise the planner searches the spliced
problem. Inductor's code is checked before its kernels are compiled, and if it would take more than
the plan has room for, the difference goes into the problem and the search is made again.

The eager ops between the graphs usually save little, and then run plainly. If they save much, they
get an eager runner of their own and whatever the graphs leave of the budget.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit._torch.dynamo import Compiled
from memfit.analysis.accounting import Accounting
from memfit.analysis.bench import Bench, Kernel
from memfit.compile.calls.calls import Run
from memfit.compile.calls.plain_peak import plain_peak
from memfit.compile.calls.plans import ALLOWED, PLANNED
from memfit.compile.calls.splice import Piece, Splice, eager_saved_bytes
from memfit.compile.graphs import nodes
from memfit.compile.graphs.graph import Graph, Memory, Order, OverBudget
from memfit.compile.graphs.model import Model, Surroundings
from memfit.compile.graphs.rewrite import rewrite
from memfit.compile.graphs.sizes import Sizes
from memfit.device import backend_of
from memfit.plan import Plan
from memfit.plan.schedule import RUN
from memfit.plan.search import fastest_or_least, search
from memfit.plan.simulator import Simulator
from memfit.plan.timeline import FORWARD, levels
from memfit.reports import Row
from memfit.runner.planning.planner import Planner
from memfit.runner.settings import Settings
from memfit.utils.collector import without_collecting

ATTEMPTS = 3
GROWTH_OF_BYTES, GROWTH_OF_A_SHARE = 1.6, 1.1
"""The room to grow that a plan gets, when the one before has been outgrown."""
MUCH = 0.25
"""Of the budget, or else of all that is saved: what eager ops must save to be planned too."""


class Variant(NamedTuple):
    """A graph's code under one plan."""

    plan: Plan
    code: Compiled
    is_smallest: bool


class Store:
    """What one model's earlier plans have found out and compiled."""

    def __init__(self) -> None:
        self.models: dict[tuple[Graph, Surroundings], Model] = {}
        self.variants: dict[Model, Variant] = {}
        self.corrections: defaultdict[Model, Memory] = defaultdict(Memory)


class Solution(NamedTuple):
    splice: Splice
    simulator: Simulator
    plan: Plan
    budget: int | None
    """The part that the graphs have, and None if they are to be as small as they can."""


class CallPlanner:
    def __init__(self, planner: Planner, runs: list[Run], settings: Settings, store: Store) -> None:
        """`planner` is the eager one of the observed call."""
        self.planner, self._all_runs, self._settings, self._store = planner, runs, settings, store
        self.plain_bytes, self.budget_bytes = plain_peak(planner, runs), planner.budget_bytes
        if (share := settings.limit.share) and self.plain_bytes < planner.plain_bytes:
            self.budget_bytes = int(share * self.plain_bytes)
        device = planner.analysis.device
        self._counted = Accounting(device, backend_of(device).unsplit_bytes > 0)
        self._limit = settings.max_slowdown if settings.recompute else 1.0
        self._pieces: dict[Hashable, tuple[Sizes, dict[fx.Node, int], Any]] = {}
        self._solution: Solution | None = None
        self._orders: dict[Graph, Order] = {}
        self.plans_eager_ops = False
        self.searches = 0

    @property
    def runs(self) -> list[Run]:
        return [run for run in self._all_runs if not run.graph.unplanned]

    def compile(self) -> dict[Graph, Compiled]:
        """The largest graph is traced only once, since the search runs inside its partitioner."""
        graphs = {run.graph: len(run.ops) for run in self.runs}
        largest_first = sorted(graphs, key=lambda graph: (graph.is_traced, -graphs[graph]))
        for graph in largest_first[1:]:
            if not graph.is_traced:
                graph.trace()
        for attempt in range(ATTEMPTS, -1, -1):
            if all(self._compile(graph, may_refuse=attempt > 0) for graph in largest_first):
                break
        return {
            run.graph: self._store.variants[self._model_of(run.graph)].code for run in self.runs
        }

    def _compile(self, graph: Graph, may_refuse: bool) -> bool:
        """False if the call has to be planned again."""
        if graph.unplanned or (graph.is_traced and self._is_compiled(graph)):
            return True
        try:
            code = graph.compile(lambda: self._order_for(graph, may_refuse))
        except OverBudget as refusal:
            self._correct(graph, refusal.memory)
            self._solution = None
            return False
        if code is None:
            had_a_plan, self._solution = self._solution is not None, None
            return not had_a_plan
        order, solution = self._orders[graph], self.solution
        is_smallest = solution.budget is None or self.peak > solution.budget
        own = solution.splice.split(solution.plan)[graph]
        self._store.variants[order.model] = Variant(own, code.run, is_smallest)
        if code.memory and order.allowed is None:  # so that the least budget is told truly
            self._correct(graph, code.memory)
            splice = self._splice()
            self._solution = solution._replace(splice=splice, simulator=Simulator(splice.problem))
        return True

    def _is_compiled(self, graph: Graph) -> bool:
        variant, solution = self._store.variants.get(self._model_of(graph)), self.solution
        return variant is not None and variant.plan == solution.splice.split(solution.plan)[graph]

    def _correct(self, graph: Graph, memory: Memory) -> None:
        order = self._orders[graph]
        forward, saved, backward = (a - b for a, b in zip(memory, order.expected, strict=True))
        found = forward - max(saved, 0), saved, backward
        before = self._store.corrections[order.model]
        self._store.corrections[order.model] = Memory(*map(max, found, before))

    # The problem

    def _sizes_of(self, run: Run) -> Sizes:
        return Sizes(run.symbols, run.graph.shape_env, self._counted.__call__)

    @functools.cached_property
    def _surroundings(self) -> dict[Graph, Surroundings]:
        analysis = self.planner.analysis
        last_reads = {value: place for place, op in enumerate(analysis.ops) for value in op.inputs}
        found: dict[Graph, Surroundings] = {}
        for run in self._all_runs:
            activations = {at for at, (_, value) in run.inputs.items() if not value.is_source}
            written = {
                at for at, (buffer, value) in run.inputs.items() if buffer.value is not value
            }
            unused = {
                at
                for at, (_, value) in run.outputs.items()
                if value.index not in analysis.roots
                and last_reads.get(value.index, 0) < run.ops.stop
            }
            known = found.get(run.graph, Surroundings(frozenset(), frozenset(), frozenset(unused)))
            found[run.graph] = Surroundings(
                known.activations | activations, known.overwritten | written, known.unused & unused
            )
        return found

    def _model_of(self, graph: Graph) -> Model:
        key = graph, self._surroundings[graph]
        if key not in self._store.models:
            assert graph.partition is not None
            sizes = self._sizes_of(next(run for run in self.runs if run.graph is graph))
            self._store.models[key] = without_collecting(Model, graph.partition, key[1], sizes)
        return self._store.models[key]

    def _costed(self, run: Run) -> tuple[Sizes, dict[fx.Node, int], Any]:
        key = run.graph, *run.symbols.values()
        if key not in self._pieces:
            model, sizes = self._model_of(run.graph), self._sizes_of(run)
            device = self._counted.device
            with backend_of(device).fork_rng(device), Bench(quick=True, device=device) as bench:
                workspaces = model.workspaces(sizes, functools.partial(_measure, bench))
            self._pieces[key] = sizes, workspaces, model.problem(sizes, workspaces)
        return self._pieces[key]

    def _splice(self) -> Splice:
        pieces = []
        for run in self.runs:
            model, (sizes, _, problem) = self._model_of(run.graph), self._costed(run)
            pieces.append(Piece(run, model, sizes, problem, self._store.corrections[model]))
        return Splice(self.planner, pieces, self._counted, not self.plans_eager_ops)

    # The plan

    @property
    def solution(self) -> Solution:
        self._solution = self._solution or without_collecting(self._solve)
        return self._solution

    def _solve(self) -> Solution:
        budget = self.budget_bytes
        eager, saved = eager_saved_bytes(self.planner, self.runs)
        is_much = eager > MUCH * min(budget or saved, saved)
        self.plans_eager_ops = False
        if not is_much or (budget and eager < budget / 2):
            solution = self._solve_for(budget)
            if not is_much or solution.simulator.peak_of(solution.plan) <= (budget or 0):
                return solution
        self.plans_eager_ops = True
        if budget is None:
            return self._solve_for(None)
        least = self.planner.simulator.peak_of(search(self.planner.simulator, 0, self._limit))
        return self._solve_for(max(min(budget * (saved - eager) // saved, budget - least), 1))

    def _solve_for(self, budget: int | None) -> Solution:
        splice, target = self._splice(), budget and max(int(PLANNED * budget), 1)
        simulator = Simulator(replace(splice.problem, budget=target, max_slowdown=self._limit))
        known = {
            run.graph: self._store.variants.get(self._model_of(run.graph)) for run in self.runs
        }
        variants = {graph: variant for graph, variant in known.items() if variant}
        if len(variants) == len(known):
            plan = simulator.adopt(splice.joined({g: v.plan for g, v in variants.items()}))
            is_smallest = all(variant.is_smallest for variant in variants.values())
            if not budget or is_smallest or simulator.peak_of(plan) <= ALLOWED * budget:
                return Solution(splice, simulator, plan, budget)
        self.searches += 1
        if self._settings.planner:
            plan = simulator.adopt(self._settings.planner(simulator.problem))
            return Solution(splice, simulator, plan, budget)
        if target and any(graph.is_dynamic for graph in variants):
            is_share = self._settings.limit.share is not None
            roomy = target / (GROWTH_OF_A_SHARE if is_share else GROWTH_OF_BYTES)
            least = simulator.peak_of(self._smallest(simulator))
            target = int(min(target, max(roomy, least + (target - least) / 4)))
        return Solution(splice, simulator, self._search(simulator, target), budget)

    def _smallest(self, simulator: Simulator) -> Plan:
        return search(simulator, 0, self._limit, [Plan()])

    def _search(self, simulator: Simulator, target: int | None) -> Plan:
        smallest = functools.partial(self._smallest, simulator)
        if not self._settings.limit.is_given:
            return smallest()
        return fastest_or_least(simulator, target, self._limit, [Plan()], smallest, False)

    @property
    def peak(self) -> int:
        return self.solution.simulator.peak_of(self.solution.plan)

    @property
    def slowdown(self) -> float:
        _, simulator, plan, _ = self.solution
        return simulator.slowdown(simulator.run(simulator.choice_of(plan)).seconds)

    def minimum_finder(self) -> Callable[[], int]:
        """A budget that is sure to be kept. The search for it waits until someone asks."""
        simulator, peak, limit = self.solution.simulator, self.peak, self._limit

        @functools.cache
        def find() -> int:
            least = simulator.peak_of(search(simulator, 0, limit, [Plan()]))
            return math.ceil(min(least, peak) / PLANNED) + 1

        return find

    # The code

    def _order_for(self, graph: Graph, may_refuse: bool) -> Order:
        splice, _, whole, budget = self.solution
        run = max((r for r in self.runs if r.graph is graph), key=lambda r: sum(r.symbols.values()))
        model, (sizes, workspaces, problem) = self._model_of(graph), self._costed(run)
        alone = Simulator(problem)
        plan = alone.adopt(splice.split(whole)[graph])
        forward, backward = _heights(alone, plan)
        expected, allowed = Memory(max(forward), forward[-1], max(backward)), None
        if may_refuse and budget and self.peak <= ALLOWED * budget:
            correction = self._store.corrections[model]
            correction = correction._replace(forward=correction.forward + correction.saved)
            spare = self._spare_bytes(graph, int(ALLOWED * budget))
            allowed = Memory(*map(sum, zip(expected, correction, spare, strict=True)))
        graphs = without_collecting(rewrite, model, alone, plan, workspaces)
        self._orders[graph] = Order(model, graphs, sizes, expected, allowed)
        return self._orders[graph]

    def _spare_bytes(self, graph: Graph, limit: int) -> Memory:
        splice, simulator, plan, _ = self.solution
        forward, backward = _heights(simulator, plan)
        places = [p for p, run in zip(splice.places, self.runs, strict=True) if run.graph is graph]
        return Memory(
            limit - max(forward[op] for place in places for op in place.ops),
            (limit - self.peak) // len(places),
            limit - max(backward[node] for place in places for node in place.nodes),
        )

    def rows(self) -> Iterator[Row]:
        splice, _, whole, _ = self.solution
        for run in self.runs:
            model, plan = self._model_of(run.graph), splice.split(whole)[run.graph]
            sizes, _, problem = self._costed(run)
            needed = {value for node in problem.nodes for value in node.needs} | plan.kept
            for index, node in enumerate(model.values):
                if index in needed and node.op != "placeholder":
                    yield _row(node, model, sizes, index in plan.kept)

    def run_counts(self) -> Counter[Graph]:
        return Counter(run.graph for run in self.runs)


def _measure(bench: Bench, key: Hashable, ready: Any, device: torch.device) -> int | None:
    cost = bench.cost(("compiled", key), lambda: Kernel(ready(), 0), device)
    return cost and cost.workspace


def _heights(simulator: Simulator, plan: Plan) -> tuple[list[int], list[int]]:
    """The bytes at each op and at the return, and the most up to the end of each node."""
    forward, backward, highest = [], [], 0
    for kind, _, stored, extra in levels(simulator, simulator.choice_of(plan)):
        if kind == FORWARD:
            forward.append(stored + extra)
            continue
        highest = max(highest, stored + extra)
        if kind == RUN:
            backward.append(highest)
            highest = 0
    return forward, backward


def _row(node: fx.Node, model: Model, sizes: Sizes, is_kept: bool) -> Row:
    op, layout = model.forward.makers[node].node, sizes.layout(node.meta["val"])
    is_pinned = model.is_saved_anyway(node)
    form = "pinned" if is_pinned else "kept" if is_kept else "recomputed"
    reason = "compiled code can't repeat it" if is_pinned else ""
    name = nodes.name_of(op) or str(op.target)
    return Row(nodes.module_of(op), name, layout.size, layout.nbytes, form, reason)
