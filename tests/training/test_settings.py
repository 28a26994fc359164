import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import memfit
from memfit.budgets import parse_budget


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (1024, 1024),
        (np.int64(5000), 5000),
        (0.25, 0.25),
        (np.float32(0.5), 0.5),
        (1.0, 1.0),
        ("25%", 0.25),
        ("12.5 %", 0.125),
        ("6gib", 6 * 2**30),
        ("MIN", "min"),
        (" auto", "auto"),
    ],
)
def test_budgets(budget, expected):
    parsed = parse_budget(budget)
    assert (parsed, type(parsed)) == (expected, type(expected))


@pytest.mark.parametrize(
    "budget",
    [
        0,
        -1,
        1,
        8,
        8.0,
        0.0,
        6e9,
        True,
        "6 bananas",
        "",
        "8",
        "0%",
        "150%",
        "12B",
        np.nan,
        np.inf,
        [1],
    ],
    ids=repr,
)
def test_a_bad_budget_is_quoted_with_an_example_and_changes_nothing(budget):
    model = nn.Linear(2, 2)
    before = dict(vars(model))
    with pytest.raises((ValueError, TypeError), match="6GiB") as caught:
        memfit.optimize(model, budget=budget)
    assert repr(budget) in str(caught.value)
    assert vars(model) == before


@given(st.one_of(st.text(), st.floats(), st.integers()))
def test_any_budget_is_sound_or_refused(budget):
    try:
        parsed = parse_budget(budget)
    except ValueError:
        return
    assert parsed in ("min", "auto") or (parsed >= 1024 if type(parsed) is int else 0 < parsed <= 1)


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"max_slowdown": 0.1}, ValueError, "at least 1.0"),
        ({"max_slowdown": np.nan}, ValueError, "at least 1.0"),
        ({"max_slowdown": "10%"}, TypeError, "such as 1.2"),
        ({"rules": ["relu", "rleu"]}, ValueError, "'rleu'.*max_pool"),
        ({"rules": 3}, TypeError, "for example"),
        ({"recompute": "no"}, TypeError, "True or False"),
        ({"strict": None}, TypeError, "True or False"),
    ],
    ids=str,
)
def test_other_bad_arguments_are_refused_at_once(options, error, advice):
    with pytest.raises(error, match=advice):
        memfit.optimize(**options)


@pytest.mark.parametrize("target", ["6GiB", 0.5, nn.Linear])
def test_a_target_must_be_a_module_or_function(target):
    with pytest.raises(TypeError, match="module or a function"):
        memfit.optimize(target)
