"""Finding a plan. Finding the best one is NP-hard, so this is a local search in three stages:

1. Simulate a few hundred plans of the kind that people make by hand, and take the best (`starts`).
2. Greedily stop keeping values, both from that plan and from keeping all (`starts.greedy`).
3. Improve the best of those by simulated annealing (`anneal`).

    plan = search(Simulator(problem), budget=2**30, max_slowdown=3.0)

Effort is counted in simulations and never by the clock, so equal problems get equal plans.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from memfit.plan import starts
from memfit.plan.anneal import anneal
from memfit.plan.goal import Goal, rank
from memfit.plan.problem import Node, Op, Plan, Problem, Value
from memfit.plan.simulator import Choice, Simulator

EFFORT = 25 * 10**6
"""Simulations times the ops and nodes in each: about a second."""
MOVES_PER_VALUE = 300


def search(
    simulator: Simulator, budget: int, max_slowdown: float, hints: Sequence[Plan] = ()
) -> Plan:
    """The fastest plan within both limits, first call included, or else the smallest one found.

    A budget of 0 thus asks for the smallest. `hints` are plans to start from, besides the usual.
    """
    goal, everything = _goal(simulator, budget, max_slowdown), simulator.choose(simulator.needed)
    if simulator.run(everything, first_call=True).peak <= budget or not simulator.free.any():
        return simulator.plan_of(everything)
    simulations = _simulations(simulator)
    known = [everything, starts.lossless(simulator), *map(simulator.choice_of, hints)]
    best = _best(simulator, goal, itertools.chain(known, starts.segmented(simulator)))
    # Without a budget, aim well below the best peak, so that all the high places count.
    floor = budget or 0.7 * simulator.run(best).peak
    tries = (starts.greedy(simulator, goal, s, floor, simulations // 4) for s in (everything, best))
    best = _best(simulator, goal, [best, *tries])
    moves = min(simulations, MOVES_PER_VALUE * int(simulator.free.sum()))
    best = anneal(simulator, goal, best, moves, seed=0)

    # A first call seldom needs more than the later ones, and covering it doubles the work.
    if simulator.run(best, first_call=True).peak > max(budget, simulator.run(best).peak):
        goal = goal._replace(first_call=True)
        best = anneal(simulator, goal, _best(simulator, goal, [best, *known]), moves // 4, seed=1)
    return simulator.plan_of(best)


def adjust(simulator: Simulator, budget: int, max_slowdown: float, hints: Sequence[Plan]) -> Plan:
    """Fit plans for the same ops at other sizes to these limits, in one pass and with no search."""
    goal = _goal(simulator, budget, max_slowdown)._replace(first_call=True)
    everything = simulator.choose(simulator.needed)
    if simulator.run(everything, first_call=True).peak <= budget:
        return simulator.plan_of(everything)
    choices = [*map(simulator.choice_of, hints)]
    eased = starts.relaxed(simulator, goal, _best(simulator, goal, choices))
    floor = 0.99 * budget or 0.7 * simulator.run(eased).peak
    tightened = starts.greedy(simulator, goal, eased, floor, _simulations(simulator) // 16)
    return simulator.plan_of(_best(simulator, goal, [everything, *choices, eased, tightened]))


def surely_fits(simulator: Simulator, budget: int, max_slowdown: float) -> Plan | None:
    """One of the usual starts that is within both limits, if there is one. This is quick."""
    goal = _goal(simulator, budget, max_slowdown)
    known = [simulator.choose(simulator.needed), starts.lossless(simulator)]
    for choice in itertools.chain(known, starts.segmented(simulator)):
        outcome = simulator.run(choice, first_call=True)
        if rank(goal, outcome.peak, outcome.seconds) < 0:
            return simulator.plan_of(choice)
    return None


def smallest(simulator: Simulator, max_slowdown: float) -> Plan:
    """The plan with the least peak within the slowdown.

    People take its peak as their next budget, often in a new process, where measured seconds come
    out a little different. So the search first goes by costs that repeat: the bytes that ops touch.
    """
    if max_slowdown >= 2.5:  # under a tighter limit, the real seconds decide what is allowed
        plan = search(Simulator(_costed_by_bytes(simulator.problem)), 0, max_slowdown)
        if simulator.slowdown(simulator.run(simulator.choice_of(plan)).seconds) <= max_slowdown:
            return plan
    return search(simulator, 0, max_slowdown)


def _goal(simulator: Simulator, budget: int, max_slowdown: float) -> Goal:
    unavoidable = simulator.run(simulator.choose(simulator.needed)).seconds
    spare = (max_slowdown - 1) * simulator.plain_seconds - simulator.problem.overhead_seconds
    return Goal(float(budget), max(spare, unavoidable), simulator.plain_seconds)


def _simulations(simulator: Simulator) -> int:
    return EFFORT // (len(simulator.problem.ops) + len(simulator.problem.nodes))


def _best(simulator: Simulator, goal: Goal, choices: Iterable[Choice]) -> Choice:
    def rank_of(choice: Choice) -> tuple[float, float]:
        outcome = simulator.run(choice, first_call=goal.first_call)
        return rank(goal, outcome.peak, outcome.seconds), outcome.seconds

    return min(choices, key=rank_of)


def _costed_by_bytes(problem: Problem) -> Problem:
    def touched(values: tuple[int, ...]) -> float:
        return 2.0**16 + sum(problem.values[value].nbytes for value in values)

    def recost(value: Value) -> Value:
        cost = value.nbytes / 2
        code = value.code and replace(value.code, encode_seconds=cost, decode_seconds=cost)
        return replace(value, copy_seconds=4 * cost * (value.copy_seconds > 0), code=code)

    ops = tuple(
        replace(op, seconds=touched(op.inputs + op.outputs), first_run_seconds=None)
        for op in problem.ops
    )
    # Backward is taken to be as short as it ever is, so that the real slowdown stays in bounds.
    each = 0.9 * sum(op.seconds for op in ops) / len(problem.nodes)
    nodes = tuple(replace(node, seconds=each) for node in problem.nodes)
    values = tuple(map(recost, problem.values))
    return replace(problem, values=values, ops=ops, nodes=nodes, overhead_seconds=0.0)


@functools.cache
def warm_up() -> None:
    """Compile the search now, so that the compiler's memory does not land in a training step."""
    ops = (Op((), (0,), 1.0), Op((0,), (1,), 1.0))
    nodes = (Node((1,), 1.0), Node((0,), 1.0))
    simulator = Simulator(Problem((Value(8, 2), Value(8, 2)), ops, nodes))
    simulator.schedule(search(simulator, 0, 3.0), (), (), (0, 1))
