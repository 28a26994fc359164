"""Hints, planners and rules of the user's own."""

import copy
import pickle

import pytest
import torch.nn.functional as F
from oracle import backprop, forms, op_counts, rows, same_as_plain, tower
from torch import nn

import memfit
from memfit.plan import Plan, sqrt_n
from memfit.rules import needs


def replays(model):
    """Of a first call and of a later one."""
    return [op_counts(model(rows()).sum().backward) for _ in range(2)]


def test_kept_tensors_are_never_rebuilt():
    def build():
        return tower(lambda: lambda x: memfit.keep(x.erf()).relu_())

    for counts in replays(memfit.optimize(build(), budget="min")):
        assert counts["erf"] == counts["relu_"] == 0 < counts["addmm"]
    same_as_plain("min", build)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_dropped_modules_outputs_are_always_rebuilt(duplicate):
    model = tower()
    for block in model[:3]:
        assert memfit.drop(memfit.keep(block.middle)) is block.middle
    model = duplicate(memfit.optimize(model, budget=1.0))
    assert [counts["gelu"] for counts in replays(model)][1] == 3
    assert forms(model)["recomputed"] == 3


def test_hints_do_nothing_outside_a_call():
    x = rows()
    assert memfit.keep(x) is memfit.drop(x) is x
    with pytest.raises(TypeError, match="tensor or a module"):
        memfit.keep([x])


def test_sqrt_n_replays_each_op_at_most_once():
    model = memfit.optimize(tower(depth=27), planner=sqrt_n)
    assert 0 < replays(model)[1]["gelu"] < 27
    report = memfit.report(model)
    assert report.planned_bytes < 0.3 * report.plain_bytes
    same_as_plain("min", tower, options={"planner": sqrt_n})


def test_a_planner_sees_the_budget_and_is_held_to_it():
    seen = []

    def keep_all(problem):
        seen.append(problem.budget)
        return Plan(kept=frozenset(range(len(problem.values))))

    with pytest.raises(memfit.BudgetError, match="another planner"):
        memfit.optimize(tower(), budget=2**20, planner=keep_all)(rows())
    assert seen == [2**20]


def test_a_plan_may_replay_without_end():
    def forgetful(problem):
        return Plan(drops=dict.fromkeys(range(len(problem.values)), 1000))

    same_as_plain("min", lambda: tower(depth=14), options={"planner": forgetful})


@pytest.mark.parametrize(
    ("planner", "error"),
    [
        ("sqrt", TypeError),
        (lambda _: None, TypeError),
        (lambda _: Plan(frozenset([-1])), ValueError),
    ],
)
def test_bad_planners(planner, error):
    with pytest.raises(error, match=r"[Pp]lan"):
        backprop(memfit.optimize(tower(), planner=planner), rows())


@pytest.fixture
def own_rules(monkeypatch):
    monkeypatch.setattr(needs, "_names", dict(needs._names))
    monkeypatch.setattr(needs, "_slot_rules", copy.deepcopy(needs._slot_rules))


@pytest.mark.usefixtures("own_rules")
def test_a_registered_rule_gives_a_mask_for_each_setting():
    def shrink(node):
        limit = node._saved_lambd
        return lambda x: ~(x.abs() <= limit), 0.0, 2 * limit + 1

    def two_limits(x):
        return F.hardshrink(x, 0.1) + F.hardshrink(x, 0.4)

    model = memfit.optimize(tower(nn.Hardshrink), recompute=False)
    memfit.register_rule("shrink", "HardshrinkBackward0", "self", shrink)
    replays(model)
    assert (forms(model)["code"], memfit.report(model).plans_made) == (10, 1)
    options = {"recompute": False, "rules": ["shrink"]}
    same_as_plain("lossless", lambda: tower(nn.Hardshrink), options=options, saves=["lossless"])
    same_as_plain("lossless", lambda: tower(lambda: two_limits))


@pytest.mark.usefixtures("own_rules")
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("hardshrink", "self", "shape"), "grad_fn"),
        (("HardshrinkBackward0", "input", "shape"), "'self'"),
        (("HardshrinkBackward0", "self", "mask"), "such as"),
        (("HardshrinkBackward0", "self", (lambda x: x > 0, 1, 0)), "False for 1"),
    ],
)
def test_bad_rules_are_refused(arguments, advice):
    with pytest.raises(ValueError, match=advice):
        memfit.register_rule("mine", *arguments)
    assert "mine" not in needs.rule_names()
