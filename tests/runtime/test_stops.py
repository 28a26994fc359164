"""Without a budget, a call whose ops are dear to listen to stops listening early."""

import copy

import pytest
import torch
from oracle import (
    assert_identical,
    backprop,
    loss_of,
    outside_view,
    rows,
    same_as_plain,
    snapshot,
    step_peak,
    tower,
)
from torch import nn

import memfit
from memfit import _torch
from memfit.analysis.bench import Bench

DEPTH = 16
OPTIONS = {"max_slowdown": 1.5}


@pytest.fixture(autouse=True)
def _dear_python(monkeypatch, prices):
    monkeypatch.setattr(Bench, "view_seconds", lambda _: 4e-6)


def deep(middle=nn.Tanh):
    return tower(lambda: nn.Sequential(nn.GELU(), middle()), DEPTH)


def listened_to(model):
    """For each block of the latest call."""
    seen = {}
    for index, block in enumerate(model[:DEPTH]):
        block.register_forward_pre_hook(
            lambda *_, index=index: seen.update({index: _torch.dispatch_mode_is_set()})
        )
    return seen


def test_the_first_part_saves_memory_and_the_rest_runs_plainly():
    model, x = deep(), rows()
    plain, seen = step_peak(model, x), listened_to(model)
    memfit.optimize(model, **OPTIONS)
    peaks = [step_peak(model, x) for _ in range(3)]
    assert list(seen.values()) == sorted(seen.values(), reverse=True)
    assert 2 < sum(seen.values()) < DEPTH - 2
    report = memfit.report(model)
    assert report.slowdown <= 1.5
    assert max(peaks) < 0.9 * plain
    assert peaks[-1] == pytest.approx(report.planned_bytes, rel=0.02)
    assert not _torch.saved_tensor_hooks_are_set()


def test_a_budget_is_guarded_to_the_end():
    model = memfit.optimize(deep(), budget=0.9)
    seen = listened_to(model)
    for _ in range(3):
        backprop(model, rows())
    assert all(seen.values())


def twice(model, x):
    loss = loss_of(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def at_other_sizes(model, x):
    return [backprop(model, x[:count]) for count in (1024, 900, 1024)]


@pytest.mark.parametrize("step", [backprop, twice, at_other_sizes])
@pytest.mark.parametrize("middle", [nn.Tanh, lambda: nn.ReLU(True), nn.Dropout, nn.ReLU6])
def test_the_numbers_are_plain_pytorchs(step, middle):
    def build():
        model = deep(lambda: nn.Sequential(middle(), nn.Sigmoid()))
        seen.append(listened_to(model))
        return model

    seen = []
    same_as_plain("default", build, step, options=OPTIONS, otherwise=1.1)
    assert set(seen[-1].values()) == {True, False}


LATE = {
    "write": lambda first, earlier, y: outside_view(earlier).fill(0.5),
    "op": lambda first, earlier, y: earlier.data.mul_(2),
    "backward": lambda first, earlier, y: torch.autograd.grad(y.sum(), first, retain_graph=True),
    "hint": lambda first, earlier, y: memfit.drop(y),
}


@pytest.mark.parametrize("name", LATE)
def test_a_surprise_just_after_the_stop(name):
    def history(model, start=None):
        """From the third call on, it comes in the first block that is not listened to."""
        torch.manual_seed(0)
        results, earlier, starts = [], [None], []
        for index, block in enumerate(model[:DEPTH]):

            def surprise(module, args, y, index=index):
                if not _torch.dispatch_mode_is_set() and len(results) == 1 and start is None:
                    starts.append(index)
                if len(results) >= 2 and index == (start or starts[0]) + 1:
                    LATE[name](model[0].first.weight, earlier[0], y)
                earlier[0] = y if index < DEPTH - 1 else None

            block.middle.register_forward_hook(surprise)
        for _ in range(4):
            results.append(torch.autograd.grad(loss_of(model(rows())), list(model.parameters())))
        return snapshot(results), start or starts[0]

    plain = deep()
    actual, start = history(memfit.optimize(copy.deepcopy(plain), **OPTIONS))
    assert 0 < start < DEPTH - 1
    assert_identical(actual, history(plain, start)[0])
