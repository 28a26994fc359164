"""Inductor's own code keeps to the plan. Each case takes a C++ compiler many seconds."""

import copy
from functools import partial

import pytest
import torch
from compiling import (
    assert_keeps_budget,
    assert_near,
    backprop,
    backward_twice,
    compile_optimized,
    needs_inductor,
    run_step,
)
from oracle import WIDTH, rows, tower
from torch import nn

import memfit

pytestmark = [needs_inductor, pytest.mark.filterwarnings("error:memfit")]


def test_the_budget_holds_and_the_graph_can_be_retained():
    model, x = tower(nn.Tanh, depth=4), rows()
    expected = run_step(model, model, x, backward_twice)[2]
    compiled = assert_keeps_budget(model, partial(compile_optimized, backend="inductor"), 0.6, x)
    with pytest.warns(UserWarning, match="over its budget"):  # a retained graph frees nothing
        assert_near(run_step(model, compiled, x, backward_twice)[2], expected, 1e-4)


@pytest.mark.slow
def test_masks_and_statistics_are_those_of_plain_compiled_code():
    def middle():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.SiLU(inplace=True), nn.Dropout(0.3))

    model, x = tower(middle, depth=3), rows()
    twin = copy.deepcopy(model)
    plain = torch.compile(twin)
    backprop(plain, x)
    budget = int(0.75 * run_step(twin, plain, x)[1])
    compiled = compile_optimized(model, "inductor", budget=budget)
    backprop(compiled, x)
    assert run_step(model, compiled, x)[1] <= budget
    assert any(row.form == "recomputed" for row in memfit.report(compiled).rows)

    model.load_state_dict(twin.state_dict())
    # Plain compiled code overwrites what it has saved, and so refuses a second backward pass.
    expected = run_step(twin, plain, x)[2]
    with pytest.warns(UserWarning, match="over its budget"):
        ran_compiled, _, actual = run_step(model, compiled, x, backward_twice)
    count = len([*model.parameters()])
    assert ran_compiled
    assert_near([each / 2 for each in actual[:count]] + actual[count:], expected, 1e-3)


@pytest.mark.slow
def test_one_compilation_serves_all_smaller_batches():
    def block():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU())

    model = nn.Sequential(*(block() for _ in range(6)), nn.AvgPool2d(16))
    x = torch.randn(40, 8, 32, 32)  # Dynamo would tie a batch of 32 to the height
    twin = copy.deepcopy(model)
    budget = run_step(twin, twin, x)[1] // 2
    compiled = torch.compile(memfit.optimize(model, budget=budget), dynamic=True)
    backprop(compiled, x)
    plans_made = memfit.report(compiled).plans_made
    for batch in 40, 18, 27:
        ran_compiled, peak, state = run_step(model, compiled, x[:batch].clone())
        assert ran_compiled
        assert peak <= budget
        assert_near(state, run_step(twin, twin, x[:batch])[2], 1e-3)
    assert memfit.report(compiled).plans_made == plans_made
