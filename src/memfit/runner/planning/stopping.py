"""Plans that leave the end of the forward pass to plain PyTorch.

Listening to ops has a price. Where ops are small, it can use up all the time that `max_slowdown`
allows. Such a model still saves memory if only the first part of its forward pass is listened to:

    all of it      listening 10 %, so no time to replay       1.00 of the memory
    two thirds     listening 7 %, cheap replays 3 %           0.75
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from memfit.plan import Plan, Problem, Value
from memfit.plan.search import adjust, search
from memfit.plan.simulator import Simulator
from memfit.runtime.execution_plan import Stop

DEAR = 0.4
"""Stops are tried if listening takes more than this share of the time that there is to spare."""
SHARES = 0.7, 0.5, 0.3
"""Of that time, for listening."""


def is_dear(simulator: Simulator) -> bool:
    return simulator.problem.overhead_seconds > DEAR * _spare(simulator)


def best_with_a_stop(simulator: Simulator, plain: Problem, stops: Sequence[Stop]) -> Plan:
    """The smallest plan within the slowdown. A quick plan for each stop picks where to search."""
    problem, limit = simulator.problem, simulator.problem.max_slowdown
    listening = list(accumulate((op.recording_seconds for op in problem.ops), initial=0.0))
    costs = [listening[stop.ops] for stop in stops]
    counts = {bisect.bisect(costs, share * _spare(simulator)) for share in SHARES}
    places = sorted(stops[count - 1].ops for count in counts if count)
    candidates = [simulator, *(Simulator(_until(problem, plain, ops)) for ops in places)]

    def quick_peak(candidate: Simulator) -> float:
        return candidate.run(candidate.choice_of(adjust(candidate, 0, limit, [Plan()]))).peak

    return search(min(candidates, key=quick_peak), 0, limit)


def stop_for(plan: Plan, problem: Problem, plain: Problem, stops: Sequence[Stop]) -> Stop | None:
    """The first after which the plan holds just what plain PyTorch does."""
    saved = {value for node in plain.nodes for value in node.needs}
    checkpoints = plan.kept.intersection(value for op in problem.ops for value in op.outputs)
    changed = (problem.values[value] for value in (saved - plan.kept) | (checkpoints - saved))
    last = max((value.released for value in changed if value.nbytes), default=0)
    return next((stop for stop in stops if stop.ops > last), None)


def listening_seconds(problem: Problem, stop: Stop | None) -> float:
    if stop is None:
        return problem.overhead_seconds
    return sum(op.recording_seconds for op in problem.ops[: stop.ops])


def _spare(simulator: Simulator) -> float:
    return (simulator.problem.max_slowdown - 1) * simulator.plain_seconds


def _until(problem: Problem, plain: Problem, ops: int) -> Problem:
    """With no choice for what is alive at that op or made later: it is held if it is saved."""
    saved = {value for node in plain.nodes for value in node.needs}

    def fixed(index: int, value: Value) -> Value:
        if index in saved:
            return replace(value, code=None, survives=True)
        return replace(value, keepable=False)

    values = [
        fixed(*each) if each[1].released >= ops else each[1] for each in enumerate(problem.values)
    ]
    overhead = sum(op.recording_seconds for op in problem.ops[:ops])
    return replace(problem, values=tuple(values), overhead_seconds=overhead)
