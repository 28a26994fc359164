"""Budgets where the peak is hard to foresee."""

import contextlib

import pytest
import torch
from meter import peak_bytes
from oracle import same_as_no_grad
from torch import nn

import memfit
from memfit import optimize_inference

BUDGET = 2**20


class Selecting(nn.Module):
    def __init__(self, select):
        super().__init__()
        self.select, self.wide = select, nn.Linear(4, 1024)
        self.eval()

    def forward(self, x):
        return self.wide(self.select(x)).tanh().sum(0)


def with_positive_rows(count):
    x = torch.rand(512, 4) + 1
    x[count:] *= -1
    return x


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[x[:, 0] > 0],
        lambda x: x[torch.where(x[:, 0] > 0)[0]],
        lambda x: x.repeat_interleave((x[:, 0] > 0).long(), dim=0),
        lambda x: x.new_ones((x[:, 0] > 0).sum().item(), 4),
    ],
)
def test_a_size_that_depends_on_the_data(select):
    model = Selecting(select)
    lean = optimize_inference(model, with_positive_rows(4), budget=BUDGET)
    for count in (0, 64):
        assert same_as_no_grad(model, lean, with_positive_rows(count))[1] <= BUDGET

    def refused():
        with contextlib.suppress(memfit.BudgetError):
            lean(full)

    full = with_positive_rows(512)
    assert peak_bytes(refused) <= BUDGET
    with pytest.raises(memfit.BudgetError, match="depends on the data") as refusal:
        lean(full)
    enough = refusal.value.minimum_bytes
    lean = optimize_inference(model, with_positive_rows(4), budget=enough)
    assert same_as_no_grad(model, lean, full)[1] <= enough


def test_a_size_that_a_region_hides_is_refused():
    def select(x):
        with torch.autocast("cpu", enabled=False):
            return x[x[:, 0] > 0].sum(0, keepdim=True)

    with pytest.raises(memfit.MemfitError, match="size depends on the data"):
        optimize_inference(Selecting(select), with_positive_rows(4), budget=BUDGET)


@pytest.mark.cpu_only("it tests the workspaces of the CPU's kernels")
@pytest.mark.parametrize(
    ("groups", "dtype"), [(1, torch.float32), (4, torch.float32), (1, torch.float64)]
)
def test_a_share_holds_on_transposed_convolutions(groups, dtype):
    down = nn.Conv2d(4, 32, 3, 2, 1)
    up = nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=groups)
    model = nn.Sequential(down, up, nn.ConvTranspose2d(32, 2, 3, 2, 1, 1)).to(dtype).eval()
    lean = optimize_inference(model, torch.randn(1, 4, 127, 48, dtype=dtype), budget=0.55)
    for height in (127, 101):
        plain, peak = same_as_no_grad(model, lean, torch.randn(1, 4, height, 48, dtype=dtype))
        assert peak <= 0.55 * plain
