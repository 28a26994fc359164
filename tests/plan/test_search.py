import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import chain, plans, problems

from memfit.plan import Plan
from memfit.plan.relatives import relatives_of
from memfit.plan.search import search, smallest
from memfit.plan.simulator import Simulator


def outcome_of(simulator, plan):
    return simulator.run(simulator.choice_of(plan), first_call=True)


def every_outcome(simulator):
    """Of all plans that keep, code, hold or always drop each value."""
    values = simulator.problem.values
    options = [
        ["kept", "held", "dropped", *["coded"] * bool(value.code)] if free else ["kept"]
        for value, free in zip(values, simulator.free, strict=True)
    ]
    for picks in itertools.product(*options):
        having = {name: [v for v, pick in enumerate(picks) if pick == name] for name in set(picks)}
        kept, coded = (frozenset(having.get(name, ())) for name in ("kept", "coded"))
        yield outcome_of(simulator, Plan(kept, coded, dict.fromkeys(having.get("dropped", ()), 99)))


@settings(max_examples=60)
@given(problems(max_ops=5).filter(lambda problem: len(problem.values) <= 7), st.floats(0, 1))
def test_search_matches_exhaustive_search(problem, share):
    simulator = Simulator(problem)
    outcomes = list(every_outcome(simulator))
    least, most = min(o.peak for o in outcomes), outcomes[0].peak
    budget = int(least + share * (most - least))
    found = outcome_of(simulator, search(simulator, budget, math.inf))
    assert found.peak <= budget
    assert found.seconds <= min(o.seconds for o in outcomes if o.peak <= budget)


@settings(max_examples=40)
@given(problems(), st.sampled_from([1.0, 1.1, 1.5, 3.0]))
def test_plans_keep_the_slowdown_and_never_exceed_plain(problem, limit):
    simulator = Simulator(problem)
    plain = simulator.run(simulator.choose(simulator.needed), first_call=True)
    outcome = outcome_of(simulator, smallest(simulator, limit))
    assert outcome.peak <= plain.peak
    assert simulator.slowdown(outcome.seconds) <= limit + 1e-9


def test_a_budget_that_plain_meets_replays_nothing():
    simulator = Simulator(chain(20))
    assert outcome_of(simulator, search(simulator, 10**6, 3.0)).seconds == 0


@pytest.mark.parametrize("length", [16, 64, 256])
def test_a_chain_needs_no_more_than_its_square_root(length):
    simulator = Simulator(chain(length))
    once_more = outcome_of(simulator, search(simulator, 0, 4 / 3))
    assert once_more.peak <= 1000 * (math.sqrt(2 * length) + 4)


def test_more_time_buys_several_levels():
    simulator = Simulator(chain(256))
    assert outcome_of(simulator, smallest(simulator, 3.0)).peak <= 1000 * 16


def test_equal_problems_get_equal_plans():
    assert search(Simulator(chain(40)), 12_000, 3.0) == search(Simulator(chain(40)), 12_000, 3.0)


@settings(max_examples=60)
@given(st.data())
def test_no_plan_goes_below_its_least_peak(data):
    simulator = Simulator(data.draw(problems()))
    choice = simulator.choice_of(data.draw(plans(simulator.problem)))
    assert simulator.least_peak(choice) <= simulator.run(choice).peak


@settings(max_examples=30)
@given(problems())
def test_relatives_are_one_op_away_or_of_one_size(problem):
    neighbours, peers = relatives_of(Simulator(problem))
    links = {frozenset((a, b)) for op in problem.ops for a in op.inputs for b in op.outputs}
    for index, value in enumerate(problem.values):
        assert all(other == index or {index, other} in links for other in neighbours[index])
        assert {problem.values[peer].nbytes for peer in peers[index, 2:]} == {value.nbytes}
        assert min(peers[index, ::2]) >= index >= max(peers[index, 1::2])


def test_the_inner_values_of_a_chain_are_peers():
    peers = relatives_of(Simulator(chain(20))).peers
    assert peers[10].tolist() == [11, 9, 11, 9]
