"""Calls whose sizes vary reuse a plan, and mostly without measuring or refilling anything."""

import copy
import gc
import random
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
import workloads
from accelerators import DWARFED, skip_if_real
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
from memfit.analysis import bench
from memfit.plan.simulator import Simulator
from memfit.runner import runner
from memfit.runner.planning import cache
from memfit.runtime.forward import current_hooks

BYTES = 3 * 2**20


@pytest.fixture
def measured(monkeypatch):
    """An entry for each call that has had its kernels measured."""
    analyses, analysis = [], runner.Analysis
    monkeypatch.setattr(runner, "Analysis", lambda *args: analyses.append(1) or analysis(*args))
    return analyses


@pytest.mark.parametrize("budget", [BYTES, 0.5])
def test_new_sizes_reuse_a_plan_and_stay_within_the_budget(budget, measured):
    plain, model = tower(), memfit.optimize(tower(), budget=budget)
    for size in (700, 1024, 400, 700, 555, 1300, 901, 1024):
        x = torch.randn(size, 64)
        limit = budget if budget > 1 else budget * step_peak(plain, x)
        assert step_peak(model, x) <= limit + 64  # the loss is outside
    assert memfit.report(model).plans_made == 1
    assert len(measured) == 1


@pytest.mark.parametrize("budget", [BYTES, None, "min", "auto", 1.0])
def test_a_slightly_smaller_call_replays_no_more_than_the_planned_one(budget, measured):
    def replays(size):
        return op_counts(loss_of(model(torch.randn(size, WIDTH))).backward)["addmm"]

    model = memfit.optimize(tower(), budget=budget)
    replays(1024)
    planned = replays(1024)
    assert max(replays(size) for size in (1000, 830, 911)) <= planned
    assert len(measured) == 1


@pytest.mark.parametrize(
    "sizes", [(300, 1300), (1024, 250), (3, 1), (1024, *[1000] * (cache.SETTLED + 3))]
)
def test_far_and_lasting_sizes_get_a_plan_of_their_own(sizes, measured):
    model = memfit.optimize(tower(), budget=BYTES)
    for size in sizes[:-1]:
        backprop(model, torch.randn(size, WIDTH))
    assert step_peak(model, torch.randn(sizes[-1], WIDTH)) <= BYTES + 64
    assert len(measured) == 2


@pytest.mark.parametrize("budget", [BYTES, 0.5])
def test_a_new_size_replays_as_much_as_later_and_little_more_than_if_measured(budget):
    def replays(model, size):
        counts = op_counts(loss_of(model(torch.randn(size, WIDTH))).backward)
        return 3 * counts["addmm"] + counts["gelu"]  # about what they cost

    model = memfit.optimize(tower(), budget=budget)
    replays(model, 700), replays(model, 800)
    for size in (1300, 420, 1000):
        fresh = memfit.optimize(tower(), budget=budget)
        replays(fresh, size)
        assert replays(model, size) == replays(model, size) <= 1.25 * replays(fresh, size) + 3


@pytest.mark.parametrize("budget", [BYTES, 0.5, "min"])
def test_sizes_with_one_plan_share_its_schedule(budget, monkeypatch):
    model, trace, plans = memfit.optimize(tower(), budget=budget), Simulator._trace, []
    for size in (700, 800):  # these refill their plans, which takes another schedule
        backprop(model, torch.randn(size, WIDTH))
    monkeypatch.setattr(Simulator, "_trace", lambda *args: plans.append(args[1]) or trace(*args))
    for size in (size + shift for shift in (0, 2, 4) for size in (1200, 420, 1000, 650)):
        backprop(model, torch.randn(size, WIDTH))
    assert len(plans) <= 6
    assert all(plans.count(plan) == 1 for plan in plans)


def test_only_a_measurement_refuses_a_budget(measured):
    model = memfit.optimize(tower(), budget=BYTES // 2)
    backprop(model, torch.randn(400, WIDTH))
    with pytest.raises(memfit.BudgetError) as caught:
        model(torch.randn(1500, WIDTH))
    assert len(measured) == 2
    memfit.optimize(model, budget=caught.value.minimum_bytes)
    for size in (400, 500, 1500, 1499):
        assert step_peak(model, torch.randn(size, WIDTH)) <= caught.value.minimum_bytes + 64


def test_a_planner_of_the_users_sees_each_size():
    problems = []
    model = memfit.optimize(tower(), planner=lambda p: problems.append(p) or memfit.plan.sqrt_n(p))
    for size in (1024, 1000, 1024):
        backprop(model, torch.randn(size, WIDTH))
    assert [max(v.nbytes for v in p.values) // (4 * WIDTH) for p in problems] == [1024, 1000]


def test_a_new_size_with_nothing_to_do_is_taped_once(measured):
    model, taped = memfit.optimize(tower(), budget=1.0), []
    model[0].register_forward_hook(lambda *_: taped.append(current_hooks()))
    for size in (1024, 100, 100, 1024):
        backprop(model, torch.randn(size, WIDTH))
        assert memfit.report(model).rows[0].shape == (size, WIDTH)
    assert [hooks is not None for hooks in taped] == [True, True, False, False]
    assert len(measured) == 1


class Attention(nn.Module):
    """Its scores go with the square of the length, which starts out equal to the width."""

    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        return x + F.dropout((query @ key.mT).softmax(-1), 0.1) @ value


def convolutions():
    def stage(stride):
        return nn.Conv2d(16, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)

    return nn.Sequential(*(layer for stride in (1, 1, 1, 2, 1, 2, 2) for layer in stage(stride)))


GROWING = {
    "squares": (
        lambda: nn.Sequential(*(Attention() for _ in range(6))),
        [(16, length, WIDTH) for length in (64, 40, 110, 33, 87)],
    ),
    "rounded": (convolutions, [(4, 16, side, side) for side in (48, 44, 57, 36, 41, 61)]),
    "batches": (convolutions, [(batch, 16, 24, 24) for batch in (20, 17, 40, 16, 31)]),
    "other kernels": (convolutions, [(batch, 16, 24, 24) for batch in (12, 20, 15, 17, 9)]),
}


@pytest.mark.cpu_only("an accelerator's padding leaves no room in budgets this small")
@pytest.mark.parametrize("is_share", [True, False])
@pytest.mark.parametrize("case", GROWING)
def test_budgets_hold_however_tensors_grow(case, is_share, measured):
    build, shapes = GROWING[case]
    plain, inputs = build(), [torch.randn(shape) for shape in shapes]
    peaks = [step_peak(plain, x) for x in inputs]
    budget = 0.7 if is_share else int(0.65 * max(peaks))
    model = memfit.optimize(copy.deepcopy(plain), budget=budget)
    for x, peak in zip(inputs, peaks, strict=True):
        torch.manual_seed(0)
        assert step_peak(model, x) <= (budget * peak if is_share else budget) + 64
        torch.manual_seed(0)
        step_peak(plain, x)
        assert_identical(*(snapshot([p.grad for p in m.parameters()]) for m in (model, plain)))
    assert len(measured) == 1 or case == "other kernels"


def test_a_caller_who_stops_holding_an_output_stays_within_the_budget():
    skip_if_real(DWARFED)

    def step(x, hold):
        model.zero_grad()
        outputs = [model(x)]
        (outputs[0] if hold else outputs.pop()).mean().backward()

    model = memfit.optimize(nn.Sequential(tower()[:-1], nn.Linear(64, 256)), budget=2 * BYTES)
    for size, hold in [(1024, True), (900, True), (1100, False), (1200, False), (1200, False)]:
        x = torch.randn(size, WIDTH)
        assert peak_bytes(lambda x=x, hold=hold: step(x, hold)) <= 2 * BYTES + 64


@pytest.mark.parametrize("options", [{"budget": 0.8}, {"planner": memfit.plan.sqrt_n}])
def test_ever_new_shapes_leave_memory_flat(options, monkeypatch):
    def held_bytes():
        """Python's and NumPy's, without the caches that are shared and have a fixed length."""
        for name, module in list(sys.modules.items()):
            for each in vars(module).values() if name.startswith("memfit") else ():
                if hasattr(type(each), "cache_info") and each.cache_info().maxsize:
                    each.cache_clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr(cache, "REMEMBERED", 4)
    monkeypatch.setattr(bench, "CACHE_SIZE", 50)
    monkeypatch.setattr(bench, "_cache", type(bench._cache)())
    model, readings = memfit.optimize(tower(depth=4), **options), []
    sizes = random.Random(0).sample(range(300, 900), 240 if "budget" in options else 60)
    backprop(model, torch.randn(500, WIDTH))
    tracemalloc.start()
    try:
        for third in range(3):
            for size in sizes[third::3]:
                backprop(model, torch.randn(size, WIDTH))
            readings.append(held_bytes())
    finally:
        tracemalloc.stop()
    # A leak shows in both. An older table that happens to be resized counts as new, but only once.
    assert min(readings[1] - readings[0], readings[2] - readings[1]) < 2**16, readings


def test_another_memory_format_inside_is_measured(measured):
    model = memfit.optimize(convolutions(), budget="1GiB")
    backprop(model, torch.randn(4, 16, 16, 16))
    backprop(model.to(memory_format=torch.channels_last), torch.randn(4, 16, 15, 15))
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
    work.clear()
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
