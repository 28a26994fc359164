"""Random programs with views, writes in place and random ops, each under a random plan."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_identical, random_state, snapshot
from programs import STEPS, random_planner, run

import memfit

SIDE = 16


def train(function, program, backward):
    torch.manual_seed(0)
    history = []
    for _ in range(3):
        x = torch.randn(SIDE, SIDE, requires_grad=True)
        try:
            last, middle = function(program, x)
            if backward == "together":
                (last + middle).backward()
            elif backward == "middle alone":
                middle.backward()
            else:
                middle.backward(retain_graph=True)
                last.backward()
        except RuntimeError as error:
            return "overwritten" if "modified by an inplace" in str(error) else str(error)
        history.append([last, middle, x.grad, random_state()])
    return snapshot(history)


@settings(max_examples=400)
@given(
    st.lists(STEPS, min_size=2, max_size=14),
    st.sampled_from(["together", "middle alone", "in turn"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_program_under_any_plan_is_the_same_as_plain(program, backward, recompute, seed):
    optimized = memfit.optimize(run, recompute=recompute, planner=random_planner(seed))
    actual = train(optimized, program, backward)
    assert_identical(actual, train(run, program, backward))
