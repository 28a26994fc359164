"""Inductor's own code keeps to the plan. Each case takes a C++ compiler many seconds."""

import copy
from functools import partial

import pytest
import torch
from accelerators import is_real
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
    prepare = partial(compile_optimized, backend="inductor")
    # On a card, Inductor tunes its kernels in the second step.
    compiled = assert_keeps_budget(model, prepare, 0.6, x, warm_ups=1 + is_real())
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


class Masked(nn.Module):
    """Masks that are saved, viewed, reduced, given to a library's kernel, and returned."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        x = nn.functional.dropout(self.layers[0](x), 0.3)
        is_large = (x := self.layers[1](x).relu()) > 0.2
        x = torch.where(is_large.t(), x.t(), -x.t()).t() * is_large.any(1, keepdim=True)
        is_positive = (x := self.layers[2](x)) > 0
        places = is_positive.cumsum(1, dtype=x.dtype)
        return x.masked_fill(x > 0.1, 0.1) * places, x < 0


@pytest.mark.cpu_only("only the CPU's code is slow with masks")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_masks_are_saved_as_bytes_and_stay_masks_for_the_caller(dynamic):
    twin, x = copy.deepcopy(model := Masked()), rows()
    compiled = torch.compile(memfit.optimize(model, budget="1GiB"), dynamic=dynamic)
    compiled(x)[0].sum().backward()
    found = []
    for owner, call in (twin, torch.compile(twin, dynamic=dynamic)), (model, compiled):
        owner.zero_grad()
        torch.manual_seed(1)
        output, mask = call(x)
        saved = [tensor.dtype for tensor in output.grad_fn.saved_tensors]
        output.sum().backward()
        found.append([output, mask.float(), *(p.grad for p in owner.parameters())])
        assert mask.dtype == torch.bool
    assert torch.uint8 in saved
    assert_near(*found, 1e-4)
