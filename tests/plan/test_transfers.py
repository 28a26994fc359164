"""Plans with a link to the host."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import chain, plans, problems, with_link

from memfit.plan import Plan, schedule
from memfit.plan.search import search
from memfit.plan.simulator import Simulator


def peak_of_backward(problem, groups, whole, coded, away):
    """Carry out actions on sets. A fetch counts from its start, and has to be waited for."""
    values, peak, coming, lent = problem.values, 0, set(), set()
    for group in groups:
        node = problem.nodes[group[-1].subject]
        for action in group:
            kind, subject, extra = action.kind, action.subject, node.waiting
            if kind == schedule.FETCH:
                assert subject in away - coming
                coming.add(subject)
                continue
            if kind == schedule.REPLAY:
                op = problem.ops[subject]
                assert whole >= set(op.inputs)
                whole -= set(op.overwrites) & set(action.frees)
                extra += op.workspace + sum(values[v].nbytes for v in action.discards)
                whole |= set(op.outputs) - set(action.discards)
            elif kind in (schedule.DECODE, schedule.DECODE_FOR_NODE):
                assert subject in away | coded
                coming.discard(subject)
                (whole if kind == schedule.DECODE else lent).add(subject)
            else:
                assert kind == schedule.APPROACH or whole | lent >= set(node.needs)
                extra = node.running if kind == schedule.RUN else node.approach
            held = sum(values[v].nbytes for v in [*whole, *lent, *coming])
            peak = max(peak, held + sum(values[v].code.nbytes for v in coded) + extra)
            lent = set() if kind == schedule.RUN else lent
            whole -= set(action.frees)
            coded, away = coded - set(action.code_frees), away - set(action.code_frees)
    assert not whole | coded | away | coming
    return peak


@settings(max_examples=200)
@given(st.data())
def test_copies_that_are_under_way_stay_within_the_predicted_peak(data):
    problem = with_link(data.draw(problems()), data.draw(st.sampled_from([0.001, 0.02])))
    offloaded = data.draw(st.frozensets(st.integers(0, len(problem.values) - 1)))
    ceiling, tight = data.draw(st.integers(0, 4000)), Simulator(problem)
    choice = tight.choice_of(replace(data.draw(plans(problem)), offloaded=offloaded)).copy()
    plan = tight.with_ceiling(ceiling).plan_of(choice)
    groups = tight.schedule(
        plan, plan.kept, plan.coded, range(len(problem.nodes)), away=plan.offloaded
    )
    peak = peak_of_backward(problem, groups, set(plan.kept), set(plan.coded), set(plan.offloaded))
    assert peak <= tight.peak_of(plan) <= max(ceiling, tight.run(choice).peak)


def test_room_hides_the_copies():
    simulator = Simulator(with_link(chain(20), 0.0009))
    choice = simulator.choice_of(Plan(offloaded=frozenset(range(18)), kept=frozenset({18, 19})))
    tight, roomy = (simulator.with_ceiling(n).run(choice.copy()) for n in (0, 6000))
    assert choice.leads.sum() == 0
    assert simulator.run(choice).seconds == pytest.approx(2 * 18 * 0.9, rel=0.02)
    assert roomy.seconds < 0.5
    assert tight.peak < roomy.peak <= 6000


@pytest.mark.parametrize(("seconds_per_byte", "sends"), [(0.0005, True), (0.5, False)])
def test_the_search_uses_the_link_where_that_is_faster(seconds_per_byte, sends):
    alone, linked = Simulator(chain(40)), Simulator(with_link(chain(40), seconds_per_byte))
    outcomes = [each.run(each.choice_of(search(each, 12_000, 10))) for each in (alone, linked)]
    assert outcomes[1].peak <= 12_000
    assert outcomes[1].seconds <= outcomes[0].seconds * (0.1 if sends else 1.1)


def test_no_more_is_sent_than_the_host_takes():
    simulator = Simulator(with_link(chain(40), 0.0005, host_bytes=10_000))
    plan = search(simulator, 12_000, 10)
    assert 0 < len(plan.offloaded) <= 10
    assert simulator.peak_of(plan, first_call=True) <= 12_000
