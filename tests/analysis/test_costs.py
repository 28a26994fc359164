"""What is measured of a kernel holds for the real data too."""

import pytest
import torch
from oracle import step_peak, tower

import memfit


def assigned(x, mask, values):
    y = x.clone()
    y[mask] = values
    return y


def assigned_in_a_view(x):
    y, part = x.clone(), x[1:]
    y[1:][part > -1] = part[part > -1].sin()
    return y


DATA_DEPENDENT = {
    "read": lambda x: x * x[x > -1].mean(),
    "read rows": lambda x: x * x[x[..., 0] > -1].mean(),
    "read with an index": lambda x: x * x[:, x[0, :, :, 0] > -1, torch.tensor([1])].mean(),
    "assign": lambda x: assigned(x, x > -1, x[x > -1].sin()),
    "assign a row": lambda x: assigned(x, x[..., 0] > -2, x.mean((0, 1, 2))),
    "assign in a view": assigned_in_a_view,
    "masked_select": lambda x: x * x.masked_select(x[0] > -1).mean(),
    "masked_scatter": lambda x: x.masked_scatter(x > -1, x.sin()),
    "masked_fill": lambda x: x.masked_fill(x > -1, x.mean()),
    "where": lambda x: x * x[torch.where(x > -1)].mean(),
    "prod": lambda x: x * x.relu().prod(-1, keepdim=True),
    "prod of all": lambda x: x + torch.cat([x.flatten().cos(), x.new_zeros(1)]).prod(),
    "cumprod": lambda x: x.tanh().relu().cumprod(-1),
}


@pytest.mark.parametrize("middle", DATA_DEPENDENT.values(), ids=DATA_DEPENDENT)
def test_kernels_whose_memory_depends_on_the_data(middle):
    if middle is assigned_in_a_view and torch.__version__ < "2.14":
        pytest.skip("older versions hide the node of an in-place op on a view")
    model, x = memfit.optimize(tower(lambda: middle, 2), budget="min"), torch.randn(4, 8, 16, 64)
    model(x).sum().backward()
    budget = int(1.02 * memfit.report(model).minimum_bytes)
    memfit.optimize(model, budget=budget)
    assert step_peak(model, x) <= budget
    assert step_peak(model, x) <= budget
