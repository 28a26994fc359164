"""Measuring on an accelerator, and running out of its memory."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from accelerators import capacity, is_real, replaced_kernel
from meter import MIB, peak_bytes
from oracle import assert_identical, backprop, loss_of, rows, snapshot, step_peak, tower, train
from torch import nn

import memfit

pytestmark = pytest.mark.accelerator_only
accelerator = torch.accelerator


@pytest.fixture
def device():
    gc.collect()
    accelerator.empty_cache()
    return torch.get_default_device()


def test_measuring_leaves_the_peak_statistic_as_it_was(device):
    model, x = memfit.optimize(tower(), budget="min"), torch.randn(999, 64)
    accelerator.reset_peak_memory_stats()
    torch.empty(50 * MIB + 512, dtype=torch.uint8)
    before = accelerator.max_memory_allocated()
    backprop(model, x)
    assert accelerator.max_memory_allocated() == before


@pytest.mark.parametrize("groups", [1, 4])
def test_the_least_budget_of_convolutions_is_near_their_real_peak(device, groups):
    layers = [(nn.Conv2d(16, 16, 3, padding=1, groups=groups), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(*sum(layers, ()), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(2, 16, 30, 30)
    step_peak(model, x)
    memfit.optimize(model, budget="min")
    peak = max(step_peak(model, x) for _ in range(3))
    assert peak - 4096 <= memfit.report(model).minimum_bytes <= 1.1 * peak


def test_a_share_holds_where_blocks_are_rounded_up(device):
    model, x = tower(depth=16), torch.randn(5000, 64)
    plain = step_peak(model, x)
    memfit.optimize(model, budget=0.5)
    assert max(step_peak(model, x) for _ in range(3)) <= 0.5 * plain


def bag(x):
    offsets = torch.arange(0, 65, 16) + 0
    return F.embedding_bag(torch.arange(64) + 1, x, offsets, include_last_offset=True)


CHECKED = {
    "_embedding_bag": (bag, lambda weight, indices, offsets, *_: offsets[-1] == len(indices)),
    "remainder.Tensor": (
        lambda x: x * (torch.arange(64) % (torch.arange(64) + 1)),
        lambda x, divisor: divisor.all(),
    ),
    "searchsorted.Tensor": (
        lambda x: x * torch.searchsorted(x[0], x[1], sorter=x[0].argsort()),
        lambda *_, sorter=None, **__: sorter.max() == 63,
    ),
}


@pytest.mark.parametrize("name", CHECKED)
def test_no_kernel_is_tried_on_whole_numbers_that_it_may_reject(device, name):
    (function, accepts), verdicts = CHECKED[name], []

    def checked(kernel, *args, **kwargs):
        verdicts.append(bool(accepts(*args, **kwargs)))
        return kernel(*args, **kwargs)

    model = tower(depth=2)
    step = memfit.optimize(lambda x: loss_of(function(model[:2](x))), budget="min")
    with replaced_kernel(name, checked, device):
        step(rows()).backward()
    assert set(verdicts) == {True}


@pytest.mark.parametrize("mebibytes", [160, 260])
def test_auto_uses_most_of_what_is_free(device, mebibytes):
    widths = 12 * [(64, 256), (256, 96), (96, 64)]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*w), nn.Tanh()) for w in widths))
    step, x = memfit.optimize(lambda x: loss_of(model(x)), budget="auto"), torch.randn(12000, 64)
    size = mebibytes * MIB + is_real() * accelerator.memory_allocated()  # cuBLAS holds up to 66 MiB
    with capacity(size, device):
        free = size - accelerator.memory_allocated()
        peaks = [peak_bytes(lambda: step(x).backward()) for _ in range(4)]
    assert peaks[-1] >= 0.6 * free


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("budget", ["auto", 0.5])
def test_only_auto_plans_lower_after_running_out(device, phase, budget, monkeypatch):
    monkeypatch.setattr("memfit.runner.limits.available_bytes", lambda _: 4 * MIB)
    countdown, planned = [], []

    def failing(kernel, *args, **kwargs):
        if countdown and countdown.pop():
            raise torch.OutOfMemoryError("out of memory")
        return kernel(*args, **kwargs)

    def step(model, x):
        fails = len(planned) == 1 and memfit.training.wrappers.runner_of(model)
        countdown[:] = [True, False, False] if fails and phase == "forward" else []
        loss = loss_of(model(x))
        countdown[:] = [True, False] if fails and phase == "backward" else []
        loss.backward()
        assert not countdown
        planned.append(memfit.report(model).planned_bytes)

    def build():
        return tower(lambda: nn.Sequential(nn.GELU(), nn.Dropout()))

    expected, _ = train(build, lambda model, x: loss_of(model(x)).backward())
    outcome = (
        contextlib.nullcontext() if budget == "auto" else pytest.raises(torch.OutOfMemoryError)
    )
    with replaced_kernel("gelu", failing, device), outcome:
        actual, _ = train(lambda: memfit.optimize(build(), budget=budget), step)
    if budget == "auto":
        assert_identical(snapshot(actual), snapshot(expected))
        assert planned[-1] < planned[0]
