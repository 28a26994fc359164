"""A problem that is rescaled is the one that a measurement gives, and sizes can be foreseen."""

import numpy as np
import pytest
import torch
from accelerators import is_real
from oracle import backprop, tower
from torch import nn

from memfit.plan.tables import tabulate
from memfit.profiling.step_analysis import DEFAULTS
from memfit.runner.planning.forecast import Forecast
from memfit.runner.runner import Runner


class Mixer(nn.Module):
    """Ties a weight, broadcasts, and has values that grow with the square of the rows."""

    def __init__(self):
        super().__init__()
        self.layers, self.scale = tower(nn.ReLU, depth=2)[:-1], nn.Parameter(torch.ones(64))

    def forward(self, x):
        x = self.layers(x) * self.scale
        return self.layers((x @ x.t()).softmax(-1) @ x) + x


def analysis_of(model, x):
    runner = Runner(DEFAULTS)
    backprop(lambda x: runner.run(model, model, (x,), {}), x)
    return runner.foresee().analysis


@pytest.mark.parametrize("rows", [100, 37, 390])
def test_a_rescaled_problem_bounds_the_measured_one_closely(rows):
    model = Mixer()
    first, second = (
        analysis_of(model, torch.randn(n, 64, requires_grad=True)) for n in (100, rows)
    )
    raw, shapes = first.own_bytes(second.value_bytes), [torch.Size([rows, 64])]
    slack = 0 if rows == 100 else 2**19
    for ledger, problem, sign in [
        (first.ledger, second.problem, 1),
        (first.plain_ledger, second.plain, -1),
    ]:
        estimate, truth = ledger.tables_at(raw, shapes), tabulate(problem)
        assert (estimate.values["bytes"] == truth.values["bytes"]).all()
        assert (estimate.ops["before"] == truth.ops["before"]).all()
        pairs = [(estimate.ops[name], truth.ops[name]) for name in ("during", "workspace")]
        pairs += [(estimate.nodes[n], truth.nodes[n]) for n in ("approach", "waiting", "running")]
        for guessed, true in pairs:
            error = sign * (guessed - true)
            assert error.min() >= 0
            # There a sum's workspace stops growing with its rows.
            assert error.max() <= slack or (rows > 100 and is_real())


def forecast_of(sizes_at, *seen):
    forecast = Forecast()
    for dims in seen:
        forecast.add(dims, np.array(sizes_at(*dims)))
    return forecast


def test_products_are_exact_after_one_call_for_each_dimension():
    def sizes_at(batch, length, labels):
        return [1024 * batch * length, 16 * batch * length**2, 8 * labels, 4, 0]

    forecast = forecast_of(sizes_at, (4, 256, 256), (4, 300, 300))
    assert [*map(list, forecast.bounds((4, 231, 231)))] == [sizes_at(4, 231, 231)] * 2
    assert forecast.bounds((5, 300, 300)) is forecast.bounds((4, 300, 256)) is None
    forecast.add((6, 280, 280), np.array(sizes_at(6, 280, 280)))
    assert [*map(list, forecast.bounds((5, 290, 290)))] == [sizes_at(5, 290, 290)] * 2


def test_rounded_sizes_get_a_margin():
    def sizes_at(side):
        return [(-(-side // 2**level)) ** 2 * 2**level for level in range(1, 6)]

    assert forecast_of(sizes_at, (224,), (220,)).bounds((96,)) is None
    forecast = forecast_of(sizes_at, *[(side,) for side in (224, 161, 250, 190, 131, 207, 176)])
    for side in (150, 199, 240):
        bounds = forecast.bounds((side,))
        assert bounds.contain(np.array(sizes_at(side)))
        assert bounds.upper.sum() < 1.2 * bounds.lower.sum()
