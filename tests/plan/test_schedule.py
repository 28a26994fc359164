"""The compiled schedule, against an interpreter that knows only what the actions mean."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import chain, plans, problems

from memfit.plan import Op, Plan, schedule
from memfit.plan.ancestry import irreplaceable
from memfit.plan.simulator import Simulator


def follow(problem, groups, whole, coded):
    """Carry out actions on sets. Returns the peak bytes and the seconds, and fails on a bad one."""
    values = problem.values
    peak, seconds, lent = 0, 0.0, set()

    def note(extra):
        held = sum(values[v].nbytes for v in [*whole, *lent])
        return max(peak, held + sum(values[v].code.nbytes for v in coded) + extra)

    for group in groups:
        node = problem.nodes[group[-1].subject]
        for action in group:
            if action.kind == schedule.REPLAY:
                op = problem.ops[action.subject]
                assert whole >= set(op.inputs)
                whole -= set(op.overwrites) & set(action.frees)
                peak = note(node.waiting + op.workspace + sum(values[v].nbytes for v in op.outputs))
                whole |= set(op.outputs) - set(action.discards)
                seconds += op.seconds
            elif action.kind == schedule.ENCODE:
                assert action.subject in whole
                coded.add(action.subject)
                peak = note(node.waiting)
            elif action.kind in (schedule.DECODE, schedule.DECODE_FOR_NODE):
                assert action.subject in coded
                assert values[action.subject].code.exact == (action.kind == schedule.DECODE)
                (whole if action.kind == schedule.DECODE else lent).add(action.subject)
                peak = note(node.waiting)
                seconds += values[action.subject].code.decode_seconds
            elif action.kind == schedule.RUN:
                assert whole | lent >= set(node.needs)
                peak = note(node.running)
                lent.clear()
            else:
                peak = note(node.approach)
            whole -= set(action.frees)
            coded -= set(action.code_frees)
    return peak, seconds


def must_be_saved(problem):
    return set(range(len(problem.values))).difference(*(op.outputs for op in problem.ops))


@settings(max_examples=300)
@given(st.data())
def test_simulator_and_actions_agree(data):
    problem = data.draw(problems())
    simulator = Simulator(problem)
    plan = simulator.plan_of(simulator.choice_of(data.draw(plans(problem))))
    whole, coded = set(plan.kept), set(plan.coded)
    order = range(len(problem.nodes))
    peak, seconds = follow(problem, simulator.schedule(plan, whole, coded, order), whole, coded)
    assert not whole
    assert not coded

    outcome = simulator.run(simulator.choice_of(plan))
    encoding = sum(problem.values[v].code.encode_seconds for v in plan.coded)
    assert outcome.seconds == pytest.approx(seconds + encoding)
    # These problems give the forward pass no bytes of its own, so only encoding can peak there.
    assert outcome.peak >= peak if plan.coded else outcome.peak == peak


@settings(max_examples=200)
@given(st.data())
def test_any_order_is_served_from_the_values_that_must_be_saved(data):
    problem = data.draw(problems())
    order = data.draw(st.permutations(range(len(problem.nodes))))
    whole, coded = must_be_saved(problem), set()
    needs = [value for node in problem.nodes for value in node.needs]
    lasting = irreplaceable(problem, needs, whole, coded)
    simulator, plan = Simulator(problem), data.draw(plans(problem))
    for _ in range(2):  # as with a retained graph
        follow(problem, simulator.schedule(plan, whole, coded, order, lasting), whole, coded)
        assert whole == lasting


def test_a_missing_value_that_must_be_saved_is_reported():
    problem = chain(3)
    problem = replace(problem, ops=(Op((), (), 1.0), *problem.ops[1:]))
    assert Simulator(problem).schedule(Plan(), (), (), [0]) is None


@pytest.mark.parametrize(("drops", "replays"), [(0, 6), (1, 11), (9, 21)])
def test_dropping_again_trades_replays_for_memory(drops, replays):
    simulator = Simulator(chain(6))
    outcome = simulator.run(simulator.choice_of(Plan(drops=dict.fromkeys(range(6), drops))))
    assert outcome.seconds == replays
    assert outcome.peak == {0: 8000, 1: 7000, 9: 3000}[drops]
