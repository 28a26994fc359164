"""Finding a plan. Finding the best one is NP-hard, so this is a local search in three stages:

1. Simulate a few hundred plans of the kind that people make by hand, and take the best (`starts`).
2. Greedily stop keeping values: from that plan, from a near miss and from all (`starts.greedy`).
3. Improve the best of those by simulated annealing (`anneal`).

    plan = search(Simulator(problem), budget=2**30, max_slowdown=3.0)

Effort is counted in simulations and never by the clock, so equal problems get equal plans.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from memfit.plan import host_starts, starts
from memfit.plan.anneal import anneal
from memfit.plan.cuts import cheapest_cuts
from memfit.plan.goal import Goal, rank
from memfit.plan.problem import Node, Op, Plan, Problem, Value
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.transfers import backward_transfers
from memfit.utils.collector import without_collecting

EFFORT = 20 * 10**6
"""Simulations times the ops, replays and nodes in each: about half a second."""
FEWEST_MOVES, MOVES_PER_VALUE = 3000, 200
MANY_OPS = 300
"""With more, a walk is too short to find out which values are worth their bytes."""
NEAR_MISS = 1.1
"""A start that takes so much of the budget may be far faster than any that fits, as one segment for
each layer is than one for two. Dropping a few values then makes it fit."""
FAR_FASTER = 0.8
"""Such a start gets a walk of its own, if greedy dropping has not made it fit."""
SHARES_FOR_ACTIVATIONS = 0.6, 0.35, 0.2
"""Of a budget. Where the link sets the pace, replays are free, and weights are better kept."""
LINK_OVER_MEMORY = 8
"""How much longer a byte takes on the link than in a kernel, where seconds must not count."""


def search(
    simulator: Simulator, budget: int, max_slowdown: float, hints: Sequence[Plan] = ()
) -> Plan:
    """The fastest plan within both limits, first call included, or else the smallest one found.

    A budget of 0 thus asks for the smallest. `hints` are plans to start from, besides the usual.
    """
    simulator = simulator.with_ceiling(budget)
    goal, everything = _goal(simulator, budget, max_slowdown), simulator.choose(simulator.needed)
    if _is_enough(simulator, everything, budget) or _is_stuck(simulator, goal):
        return simulator.plan_of(everything)
    known = [everything, starts.lossless(simulator), *_choices_of(simulator, hints)]
    usual = [*known, *_usual(simulator, budget)]
    if budget and len(simulator.tables.ops) > MANY_OPS:
        usual += itertools.starmap(simulator.choose, cheapest_cuts(simulator))
    best = _best(simulator, goal, usual)
    if simulator.has_weights:
        rooms = [int(share * budget) for share in SHARES_FOR_ACTIVATIONS if budget]
        lean = [_best(simulator.with_ceiling(n), goal._replace(budget=n), usual) for n in rooms]
        best = _with_residents(simulator, goal, [best, *lean])
    # Without a budget, aim well below the best peak, so that all the high places count.
    floor = budget or 0.7 * simulator.run(best).peak
    steps = _simulations(simulator, best) // 4
    untight = [everything, best]
    if budget:
        untight.append(_best(simulator, goal._replace(budget=NEAR_MISS * budget), usual))
    tries = [starts.greedy(simulator, goal, start, floor, steps) for start in untight]
    best = _best(simulator, goal, [best, *tries])
    affordable = _simulations(simulator, best)
    moves = min(affordable, FEWEST_MOVES + MOVES_PER_VALUE * int(simulator.free.sum()))
    if budget:  # one walk in ten gets stuck, so a small problem takes the best of a few
        seeds = (0, 2, 3, 4)[: affordable // max(moves, 1)]
        walks = [anneal(simulator, goal, best, moves, seed) for seed in seeds]
        if simulator.run(tries[-1]).seconds < FAR_FASTER * simulator.run(best).seconds:
            walks.append(anneal(simulator, goal, tries[-1], moves, seed=5))
        best = _best(simulator, goal, [best, *walks])
    else:  # here a walk goes on gaining for longer
        best = anneal(simulator, goal, best, 2 * moves, seed=0)
    best = _with_residents(simulator, goal, [starts.polished(simulator, goal, best)])

    # A first call seldom needs more than the later ones, and covering it doubles the work.
    if simulator.run(best, first_call=True).peak > max(budget, simulator.run(best).peak):
        goal = goal._replace(first_call=True)
        again = usual if simulator.tables.link.is_used else known
        best = _best(simulator, goal, [best, *again])
        best = _best(simulator, goal, [best, anneal(simulator, goal, best, moves // 4, seed=1)])
    return simulator.plan_of(best)


def fastest_or_least(
    simulator: Simulator,
    budget: int | None,
    max_slowdown: float,
    hints: Sequence[Plan],
    find_smallest: Callable[[], Plan],
    first_call: bool,
) -> Plan:
    """The fastest plan that fits. Where none does, or without a budget, the fastest of the least.

    `first_call` says whether a call that starts with nothing kept has to fit too.
    """
    if budget:
        plan = search(simulator, budget, max_slowdown, hints)
        if simulator.peak_of(plan, first_call) <= budget:
            return plan
    least = find_smallest()
    room = max(simulator.peak_of(least, first_call), budget or 0)
    return search(simulator, room, max_slowdown, [least])


def adjust(simulator: Simulator, budget: int, max_slowdown: float, hints: Sequence[Plan]) -> Plan:
    """Fit plans for the same ops at other sizes to these limits, in one pass and with no search."""
    simulator = simulator.with_ceiling(budget)
    goal = _goal(simulator, budget, max_slowdown)._replace(first_call=True)
    everything = simulator.choose(simulator.needed)
    if _is_enough(simulator, everything, budget):
        return simulator.plan_of(everything)
    choices = [_with_residents(simulator, goal, [each]) for each in _choices_of(simulator, hints)]
    eased = starts.relaxed(simulator, goal, _best(simulator, goal, choices))
    floor = 0.99 * budget or 0.7 * simulator.run(eased).peak
    tightened = starts.greedy(simulator, goal, eased, floor, _simulations(simulator, eased) // 12)
    best = _best(simulator, goal, [everything, *choices, eased, tightened])
    if simulator.tables.link.is_used:  # one value at a time gets nowhere with so many to move
        start = _best(simulator, goal._replace(first_call=False), _usual(simulator, budget))
        best = _best(simulator, goal, [best, _with_residents(simulator, goal, [start])])
    return simulator.plan_of(best)


def estimate(simulator: Simulator, budget: int, max_slowdown: float, hints: Sequence[Plan]) -> Plan:
    """About what a search would find, for comparing problems. It also tries the usual starts."""
    plan = adjust(simulator, budget, max_slowdown, hints)
    problem, sizes = simulator.problem, simulator.tables.values["bytes"]
    alone = max(node.running + sizes[list(node.needs)].sum() for node in problem.nodes)
    if not budget or problem.ballast + alone > budget or simulator.peak_of(plan, True) <= budget:
        return plan
    usual = [simulator.choice_of(plan), *starts.segmented(simulator)]
    start = simulator.plan_of(_best(simulator, _goal(simulator, budget, max_slowdown), usual))
    return adjust(simulator, budget, max_slowdown, [start])


def surely_fits(simulator: Simulator, budget: int, max_slowdown: float) -> Plan | None:
    """One of the usual starts that is within both limits, if there is one. This is quick."""
    simulator = simulator.with_ceiling(budget)
    goal = _goal(simulator, budget, max_slowdown)
    known = [simulator.choose(simulator.needed), starts.lossless(simulator)]
    for choice in itertools.chain(known, _usual(simulator, budget)):
        if simulator.least_peak(choice) > budget:
            continue
        outcome = simulator.run(choice, first_call=True)
        if rank(goal, outcome.peak, outcome.seconds) < 0:
            return simulator.plan_of(choice)
    return None


def roughly(problem: Problem) -> Plan:
    """For a step that runs only once: the best of the usual starts, unless that does not fit."""
    simulator, budget = Simulator(problem), problem.budget or 0
    goal = _goal(simulator, budget, problem.max_slowdown)._replace(first_call=True)
    known = [simulator.choose(simulator.needed), starts.lossless(simulator)]
    best = _best(simulator, goal, itertools.chain(known, starts.segmented(simulator)))
    if budget and simulator.run(best, first_call=True).peak > budget:
        return search(simulator, budget, problem.max_slowdown)
    return simulator.plan_of(best)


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


def _is_enough(simulator: Simulator, everything: Choice, budget: int) -> bool:
    """Whether no plan can be better than keeping all. With offloaded weights one can."""
    return not simulator.has_weights and simulator.run(everything, first_call=True).peak <= budget


def _usual(simulator: Simulator, budget: int) -> Iterator[Choice]:
    yield from starts.segmented(simulator)
    yield from host_starts.offloading(simulator, budget)


def _choices_of(simulator: Simulator, plans: Sequence[Plan]) -> list[Choice]:
    """Each as it is, and if it has leads, also with those that suit this budget."""
    choices = [*map(simulator.choice_of, plans)]
    return [*(choice.copy() for choice in choices if len(choice.leads)), *choices]


def _with_residents(simulator: Simulator, goal: Goal, choices: list[Choice]) -> Choice:
    if not simulator.has_weights:
        return choices[0]
    filled = [host_starts.with_residents(simulator, each, int(goal.budget)) for each in choices]
    return _best(simulator, goal, itertools.chain(choices, *filled))


def _goal(simulator: Simulator, budget: int, max_slowdown: float) -> Goal:
    unavoidable = simulator.run(simulator.choose(simulator.needed)).seconds
    spare = (max_slowdown - simulator.slowdown(0.0)) * simulator.usual_seconds
    return Goal(float(budget), max(spare, unavoidable), simulator.plain_seconds)


def _is_stuck(simulator: Simulator, goal: Goal) -> bool:
    """Whether there is no time to replay or encode even one value."""
    if simulator.tables.link.is_used:
        return False
    values = simulator.tables.values[simulator.free]
    replays = simulator.tables.ops["seconds"][values["producer"]]
    codings = values["encode_seconds"][values["code_bytes"] > 0]
    return bool((replays > goal.spare_seconds).all() and (codings > goal.spare_seconds).all())


def _simulations(simulator: Simulator, like: Choice) -> int:
    simulator.run(like)
    replays = int(simulator.scratch.states["builds"].sum())
    return EFFORT // (len(simulator.tables.ops) + replays + len(simulator.tables.nodes))


def _best(simulator: Simulator, goal: Goal, choices: Iterable[Choice]) -> Choice:
    """The first of those that rank best."""
    best, best_score = None, (math.inf, math.inf)
    for choice in choices:
        if rank(goal, simulator.least_peak(choice), 0.0) > best_score[0]:
            continue
        outcome = simulator.run(choice, first_call=goal.first_call)
        score = rank(goal, outcome.peak, outcome.seconds), outcome.seconds
        if best is None or score < best_score:
            best, best_score = choice, score
    assert best is not None
    return best


def _costed_by_bytes(problem: Problem) -> Problem:
    sizes = [value.nbytes for value in problem.values]

    def recost_value(value: Value) -> Value:
        if value.sending_seconds is not None:
            value = replace(value, sending_seconds=2.0**16)
        if not (value.code or value.copy_seconds):
            return value
        cost = value.nbytes / 2
        code = value.code and replace(value.code, encode_seconds=cost, decode_seconds=cost)
        return replace(value, copy_seconds=4 * cost * (value.copy_seconds > 0), code=code)

    def recost_op(op: Op) -> Op:
        # An op that can't be replayed names no values, and with `recompute=False` that is all ops.
        named = sum([sizes[value] for value in op.inputs + op.outputs])
        touched = 2.0**16 + (named or 2 * max(op.after - op.before, 0))
        return Op(op.inputs, op.outputs, touched, op.workspace, op.overwrites, op.before, op.after)

    ops = tuple(map(recost_op, problem.ops))
    # Backward is taken to be as short as it ever is, so that the real slowdown stays in bounds.
    each = 0.9 * sum(op.seconds for op in ops) / len(problem.nodes)
    nodes = tuple(replace(node, seconds=each, approach_seconds=0.0) for node in problem.nodes)
    values = tuple(map(recost_value, problem.values))
    link = problem.link and replace(
        problem.link,
        seconds_per_byte=LINK_OVER_MEMORY,
        pageable_seconds_per_byte=2 * LINK_OVER_MEMORY,
    )
    return replace(problem, values=values, ops=ops, nodes=nodes, overhead_seconds=0.0, link=link)


@functools.cache
def warm_up() -> None:
    """Compile the search now, so that the compiler's memory does not land in a training step."""
    without_collecting(_plan_two_ops)


def _plan_two_ops() -> None:
    ops = (Op((), (0,), 1.0), Op((0,), (1,), 1.0))
    nodes = (Node((1,), 1.0), Node((0,), 1.0))
    simulator = Simulator(Problem((Value(8, 2), Value(8, 2)), ops, nodes))
    simulator.schedule(search(simulator, 0, 3.0), (), (), (0, 1))
    forms, _, leads = simulator.choose(simulator.needed)
    backward_transfers(simulator.tables, simulator.scratch, 0, forms, leads, False, 0.0, False)
