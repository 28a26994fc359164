"""Calls whose sizes vary reuse a plan, and mostly without measuring or refilling anything."""

import pytest
import torch
import torch.nn.functional as F
import workloads
from meter import peak_bytes
from oracle import (
    WIDTH,
    assert_identical,
    assert_planned,
    backprop,
    loss_of,
    op_counts,
    snapshot,
    step_peak,
    tower,
)
from torch import nn

import memfit
from memfit.training import runner

BYTES = 3 * 2**20


@pytest.fixture
def measured(monkeypatch):
    """An entry for each call that has had its kernels measured."""
    analyses, analysis = [], runner.Analysis
    monkeypatch.setattr(runner, "Analysis", lambda *args: analyses.append(1) or analysis(*args))
    return analyses


@pytest.mark.parametrize("budget", [3 * 2**20, 0.5])
def test_new_sizes_reuse_a_plan_and_stay_within_the_budget(budget):
    plain, model = tower(), memfit.optimize(tower(), budget=budget)
    for size in (700, 1024, 300, 700, 555, 1300, 901, 1024):
        x = torch.randn(size, 64)
        limit = budget if budget > 1 else budget * step_peak(plain, x)
        assert step_peak(model, x) <= 1.005 * limit
    assert memfit.report(model).plans_made == 1


@pytest.mark.parametrize("budget", [BYTES, None, "min", "auto", 1.0])
def test_a_slightly_smaller_call_replays_no_more_than_the_planned_one(budget, measured):
    def replays(size):
        return op_counts(loss_of(model(torch.randn(size, WIDTH))).backward)["addmm"]

    model = memfit.optimize(tower(), budget=budget)
    replays(1024)
    planned = replays(1024)
    assert [replays(size) for size in (1000, 830, 911)] == [planned] * 3
    assert len(measured) == 1


@pytest.mark.parametrize("sizes", [(1024, 1025), (1024, 700), (1024, 1000, 900, 1000, 1000)])
def test_larger_far_smaller_and_recurring_sizes_get_a_plan_of_their_own(sizes, measured):
    model = memfit.optimize(tower(), budget=BYTES)
    assert max(step_peak(model, torch.randn(size, WIDTH)) for size in sizes) <= 1.005 * BYTES
    assert len(measured) == 2


def test_other_strides_are_measured(measured):
    model = memfit.optimize(tower(), budget=BYTES)
    backprop(model, torch.randn(1024, WIDTH))
    backprop(model, torch.randn(WIDTH, 1000).t())
    assert len(measured) == 2


def test_the_report_of_a_resized_call_is_its_own(measured):
    model = memfit.optimize(workloads.gpt2().model, budget="80MiB")
    plain = workloads.gpt2().model
    for length in (240, 197):
        work = workloads.language_model(model, 1, length)
        work.clear()
        peak = peak_bytes(work.step)
    report = memfit.report(model)
    assert len(measured) == 1
    assert_planned(report.planned_bytes, peak, rel=0.03)
    assert report.plain_bytes == pytest.approx(peak_bytes(lambda: work.step(plain)), rel=0.03)
    assert any(197 in row.shape for row in report.rows)
    assert not any(240 in row.shape for row in report.rows)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(tower(depth=2)[:-1] for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(chosen == number)
            y = y.index_add(0, tokens, F.dropout(expert(x[tokens])) * weights[tokens, None])
        return y


def pictures():
    def stage():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(3, 1, 1)

    return nn.Sequential(*stage(), nn.Dropout(), *stage(), *stage(), nn.AdaptiveMaxPool2d(2))


VARYING = {
    "experts": (
        lambda: nn.Sequential(Experts(), Experts(), nn.Linear(WIDTH, 4)),
        [(999, WIDTH)] * 5,
    ),
    "images": (pictures, [(8, 8, 32, 32), (8, 8, 31, 29), (7, 8, 32, 32), (8, 8, 30, 32)]),
}


@pytest.mark.parametrize("options", [{"budget": "min"}, {"recompute": False}, {"budget": "1GiB"}])
@pytest.mark.parametrize("case", VARYING)
def test_a_reused_plan_gives_the_same_bits(case, options, measured):
    build, shapes = VARYING[case]
    histories = []
    for wrap in (lambda model: memfit.optimize(model, **options), lambda model: model):
        torch.manual_seed(0)
        model = wrap(build())
        outputs = [backprop(model, torch.randn(shape))[0] for shape in shapes]
        gradients = [parameter.grad for parameter in model.parameters()]
        histories.append(snapshot([outputs, gradients, list(model.buffers())]))
    assert_identical(*histories)
    assert len(measured) == 1


def test_expert_loads_stay_within_a_tight_budget():
    model, shapes = VARYING["experts"]
    model = memfit.optimize(model(), budget=BYTES)
    assert max(step_peak(model, torch.randn(shape)) for shape in shapes) <= 1.005 * BYTES
    assert memfit.report(model).plans_made == 1
