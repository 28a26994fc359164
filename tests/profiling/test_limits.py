"""`frontier` and `max_batch_size`."""

import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from oracle import (
    WIDTH,
    assert_identical,
    device_type,
    loss_bytes,
    rows,
    snapshot,
    step_peak,
    tower,
)
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import memfit
from memfit.profiling.page import line_for

BUDGET = 2**20


def batch(n):
    return torch.randn(n, WIDTH)


def test_each_point_of_the_frontier_can_be_had():
    model, x = tower(depth=6), rows()
    points = []
    peak = peak_bytes(lambda: points.extend(memfit.frontier(model, x)))
    sizes, slowdowns = zip(*points, strict=True)
    assert len(points) >= 4
    assert (sorted(set(sizes)), sorted(set(slowdowns))[::-1]) == (list(sizes), list(slowdowns))
    assert points[-1] == (pytest.approx(step_peak(model, x), rel=0.01), 1.0)
    assert peak <= sizes[0]
    for point in points[:-1]:
        eval(line_for(point), {"memfit": memfit, "model": model})
        assert step_peak(model, x) <= 1.01 * point.bytes
        assert memfit.report(model).slowdown == pytest.approx(point.slowdown, abs=0.05)


def test_a_frontier_needs_a_backward_pass():
    with torch.no_grad(), pytest.raises(memfit.MemfitError, match="gradients enabled"):
        memfit.frontier(tower(), rows())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(list(self), 2, x, use_reentrant=False)


class Quadratic(nn.Linear):
    def forward(self, x):
        return (super().forward(x) @ x.T).softmax(1) @ x


MODELS = {
    "plain": lambda: tower(depth=4),
    "batch norm": lambda: tower(lambda: nn.BatchNorm1d(WIDTH), depth=2),
    "mostly weights": lambda: nn.Sequential(nn.Linear(WIDTH, 440), nn.Linear(440, 440)),
    "checkpointed": lambda: Checkpointed(*tower(depth=4)),
    "quadratic": lambda: Quadratic(WIDTH, WIDTH),
    "default": lambda: memfit.optimize(tower(depth=4)),
    "min": lambda: memfit.optimize(tower(depth=4), budget="min"),
    "share": lambda: memfit.optimize(tower(depth=4), budget=0.6),
    "lenient": lambda: memfit.optimize(tower(depth=4), budget=BUDGET, strict=False),
}


@pytest.mark.filterwarnings("ignore:memfit. No plan fits")
@pytest.mark.parametrize("name", MODELS)
def test_the_largest_batch_fits_and_a_larger_does_not(name, monkeypatch):
    model, peaks = MODELS[name](), []
    measure = memfit.profiling.batch_size.peak_bytes

    def watched(run, device):
        peaks.append(measure(run, device))
        return peaks[-1]

    monkeypatch.setattr("memfit.profiling.batch_size.peak_bytes", watched)
    before = snapshot([model.state_dict(), torch.get_rng_state()])
    n = memfit.max_batch_size(model, batch, "1MiB")
    assert_identical(snapshot([model.state_dict(), torch.get_rng_state()]), before)
    assert max(peaks) <= BUDGET
    assert step_peak(model, batch(n)) <= BUDGET < step_peak(model, batch(int(1.1 * n) + 1))


def test_a_models_own_budget_is_a_limit_too():
    model = memfit.optimize(tower(depth=4), budget=BUDGET)
    n = memfit.max_batch_size(model, batch, 4 * BUDGET)
    assert step_peak(model, batch(n)) <= BUDGET + loss_bytes()
    with pytest.raises(memfit.BudgetError):
        step_peak(model, batch(int(1.1 * n)))


def test_keywords_a_loss_and_a_running_profiler():
    model, found = nn.Linear(WIDTH, 256), []

    def loss(y):
        return F.cross_entropy(y, torch.zeros(len(y), dtype=torch.long))

    def search():
        found.append(memfit.max_batch_size(model, lambda n: {"input": batch(n)}, BUDGET, loss=loss))

    assert peak_bytes(search) < 1.02 * BUDGET + batch(found[0]).nbytes
    inputs = batch(found[0]), batch(found[0] + 3)
    peaks = [(model.zero_grad(), peak_bytes(lambda x=x: loss(model(x)).backward())) for x in inputs]
    assert peaks[0][1] <= BUDGET < peaks[1][1]


@torch.no_grad()
def test_inference():
    model = tower(depth=2)
    n = memfit.max_batch_size(model, batch, BUDGET)
    x, larger = batch(n), batch(n + (1 if device_type() == "cpu" else 4))  # sizes round up
    assert peak_bytes(lambda: model(x)) <= BUDGET < peak_bytes(lambda: model(larger))


def test_bad_input():
    model = tower(depth=1)
    for error, text, make_args, budget in [
        (ValueError, "depends on the batch size", batch, 0.5),
        (ValueError, "depends on the batch size", batch, "min"),
        (ValueError, "neither a size", batch, "lots"),
        (TypeError, "function of the batch size", batch(2), BUDGET),
        (ValueError, "a batch of the size", lambda n: batch(4), BUDGET),
        (memfit.BudgetError, "one of 1 needs", batch, "2KiB"),
    ]:
        with pytest.raises(error, match=text):
            memfit.max_batch_size(model, make_args, budget)
