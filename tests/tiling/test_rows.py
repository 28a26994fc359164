"""Tiles wherever rows are independent."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_bytes, forms, measured
from row_steps import STEPS, Step, mlp, points
from torch import nn
from wide import LOGITS, LanguageModel, assert_near, compare, cross_entropy, optimized, text

import memfit
from memfit.tiling.sweep import Sweep


def gradients_of(step):
    step.zero_grad()
    step().backward()
    return torch.cat([weight.grad.flatten() for weight in step.parameters()])


def made(build):
    torch.manual_seed(0)
    return build()


@pytest.mark.parametrize("name", STEPS)
def test_nothing_wide_is_whole_and_the_error_is_plain_pytorchs(name):
    true = gradients_of(made(STEPS[name]).double())
    expected, plain_peak = measured(gradients_of, made(STEPS[name]))
    step = optimized(made(STEPS[name]), exact=False)
    for _ in range(3):
        actual, peak = measured(gradients_of, step)
        assert (actual - true).norm() <= 2 * (expected - true).norm()
        assert_bytes(peak, (0.2 if true.is_cpu else 0.6) * plain_peak, "the peak")
    assert peak <= 1.25 * memfit.report(step).planned_bytes


def sweeps_in(step, monkeypatch):
    for _ in range(3):
        gradients_of(step)
    sweeps, run = [], Sweep.run
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "run", lambda *args: sweeps.append(1) or run(*args))
        gradients_of(step)
    return len(sweeps)


def test_a_chain_takes_one_sweep_each_way(monkeypatch):
    assert sweeps_in(optimized(made(points), exact=False), monkeypatch) == 2


def test_a_hook_that_changes_a_gradient_inside_a_chain_is_obeyed():
    def build():
        def loss(s):
            hidden = s.first(s.x).relu()
            hidden.register_hook(lambda gradient: 3 * gradient)
            return s.second(hidden).square().sum()

        return Step(loss, first=mlp(16, 32, 32), second=mlp(32, 32, 1), x=torch.randn(16384, 16))

    step = optimized(made(build), exact=False)
    for _ in range(3):
        assert_near(gradients_of(step), gradients_of(made(build)))


def test_a_chain_whose_weights_are_updated_in_backward():
    def weights(is_lean):
        step = made(lambda: points(8192))
        optimizer = torch.optim.SGD(step.parameters(), lr=1e-5)
        if is_lean:
            optimized(step, exact=False)
            memfit.optimize_step(optimizer, in_backward=True)
        for _ in range(3):
            step().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([weight.detach().flatten() for weight in step.parameters()])

    assert_near(weights(True), weights(False), 1e-6)


SOME_ROWS = {
    "no row": lambda z, y: z[y > 10**6].sum() + cross_entropy(z, y),
    "few rows": lambda z, y: F.cross_entropy(z[y % 50 == 1], y[y % 50 == 1]),
    "whole sequences": lambda z, y: z[torch.tensor([True, False, True])].logsumexp(-1).mean(),
    "overlapping slices": lambda z, y: z[:2].logsumexp(-1).mean() + z[1:].tanh().mean(),
    "some by index": lambda z, y: z[0].tanh().mean() + z[2].logsumexp(-1).mean() + z.sin().mean(),
    "columns joined": lambda z, y: (
        torch.cat([z[..., 9:], z[..., :9].tanh()], -1).logsumexp(-1).sum()
    ),
}


@pytest.mark.parametrize("name", SOME_ROWS)
def test_parts_of_the_logits(name):
    compare(lambda: LanguageModel(SOME_ROWS[name]), exact=False, limit=0.8 * LOGITS)


def test_the_gradient_of_upcast_logits_is_as_close_as_plain_pytorchs():
    def build(dtype):
        model = made(lambda: LanguageModel(lambda z, y: cross_entropy(z[:, 1:].float(), y[:, 1:])))
        model.head.weight.data *= 30  # so that some probabilities are near 1
        return model.bfloat16().to(dtype)

    def error(model):
        model(tokens, labels).backward()
        return (model.head.weight.grad.float() - true.head.weight.grad).norm()

    tokens, true = text()[0], build(torch.float32)
    labels = true.head(true.body(true.embed(tokens)).tanh()).argmax(-1)
    true(tokens, labels).backward()
    assert error(optimized(build(torch.bfloat16), exact=False)) <= 2 * error(build(torch.bfloat16))


def beside_a_larger_peak():
    def loss(s):
        return s.net(s.x).sum() + s.convolution(s.images).square().sum()

    parts = {"net": mlp(32, 512, 8), "convolution": nn.Conv2d(1, 64, 1)}
    return Step(loss, **parts, x=torch.randn(1024, 32), images=torch.randn(4, 1, 128, 128))


def test_tiles_that_lower_no_peak_are_given_up():
    step = optimized(made(beside_a_larger_peak), exact=False)
    for _ in range(4):
        gradients_of(step)
    assert not forms(step)["tiled"]


@pytest.mark.cpu_only("the prices are those of the host's tiles")
def test_small_tiles_count_against_the_slowdown():
    reports = []
    for limit in (50, 1.4):  # the tiles' own recomputing takes more than that
        step = optimized(made(points), exact=False, max_slowdown=limit)
        for _ in range(4):
            gradients_of(step)
        reports.append(memfit.report(step))
    assert reports[1].slowdown <= limit
    assert reports[0].planned_bytes < reports[1].planned_bytes


@pytest.mark.parametrize(
    ("exact", "change", "reason"),
    [
        (True, torch.tanh, "tiles need exact=False"),
        (False, lambda z: z.cumprod(1), "cumprod needs it whole"),
    ],
)
def test_the_report_says_why_a_wide_tensor_is_whole(exact, change, reason):
    model = optimized(LanguageModel(lambda z, y: change(z).square().mean()), exact=exact)
    model(*text()).backward()
    assert any(reason in row.reason for row in memfit.report(model).rows)
