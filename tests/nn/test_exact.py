"""Additive couplings give what stored activations give, bit for bit, in constant memory."""

import copy
import random

import numpy as np
import pytest
import torch
from couplings import additive, backprop, branch, images, outcome, same_as_stored, stored
from hypothesis import given
from hypothesis import strategies as st
from meter import MIB
from oracle import assert_identical, fingerprint_bytes, held_bytes, measured, op_counts, snapshot
from torch import nn

import memfit
from memfit.nn import AdditiveCoupling, ReversibleSequential, SpaceToChannel, fixed_point, fused


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    output.float().square().mean().backward()
    return output


@pytest.mark.parametrize("step", [backprop, under_autocast])
@pytest.mark.parametrize("depth", [1, 8, 256])
def test_same_as_stored(depth, step):
    model = additive(depth)
    same_as_stored(model, images(), step)
    assert model.drift == 0


def test_the_peak_is_flat_in_depth():
    def peak(depth):
        model = additive(depth, lambda: branch(16))
        x = torch.randn(16, 32, 32, 32, requires_grad=True)
        return measured(backprop, model, x)[1] - sum(p.nbytes for p in model.parameters())

    shallow, deep = peak(4), peak(16)
    assert deep <= 1.01 * shallow <= 18 * MIB


def test_each_branch_runs_once_more():
    model, x = additive(5), images()
    assert op_counts(lambda: backprop(model, x))["convolution"] == 2 * 10
    assert model[0].f[0].num_batches_tracked == 1


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1, 1e15])
def test_it_is_as_close_to_float64_as_float32_is(scale):
    model = additive(16, lambda: nn.Conv2d(4, 4, 3, padding=1, bias=False))
    x, floating = images() * scale, nn.Sequential(*model)
    truth = copy.deepcopy(floating).double()(x.double())
    assert (model(x) - truth).norm() <= 1.1 * (floating(x) - truth).norm()


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(float(factor)))

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("factor", [1e3, 1e-12, 0, -1, 1e30, float("nan"), float("inf")])
def test_halves_that_grow_vanish_or_overflow(factor):
    model, x = additive(5, lambda: Times(factor)), images()
    same_as_stored(model, x)
    expected = nn.Sequential(*model)(x)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5 * scale, equal_nan=True)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_one_wild_sample_leaves_the_others_alone(value):
    model, x = additive(4, lambda: nn.Conv2d(4, 4, 1)), images()
    x[0, 0, 0, 0] = value
    same_as_stored(model, x)
    torch.testing.assert_close(model(x)[1:], nn.Sequential(*model)(x)[1:])


NUMBERS = st.lists(st.floats(width=32), min_size=3, max_size=3).map(torch.tensor)


@given(NUMBERS, st.lists(NUMBERS, min_size=1, max_size=4))
def test_what_claims_to_be_undoable_is(start, shifts):
    half, _ = fixed_point.add(start, torch.zeros(3))
    for shift in shifts:
        after, is_undoable = fixed_point.add(half, shift)
        if is_undoable:
            found = fixed_point.subtract(fixed_point.for_subtraction(after), shift).data
            torch.testing.assert_close(found, half.data, rtol=0, atol=0, equal_nan=True)
        half = after


@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
def test_the_fused_kernel_gives_the_bits_of_torchs(scale, monkeypatch):
    model = additive(3, lambda: nn.Conv2d(4, 4, 1, bias=False))
    x = torch.randn(8, 8, 32, 32) * scale
    x[0, 0, 0, :2] = torch.tensor([float("nan"), float("inf")])
    expected = outcome(copy.deepcopy(model), x)
    monkeypatch.setattr(fused, "applies", lambda *_: False)
    torch.testing.assert_close(outcome(model, x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes(dtype):
    same_as_stored(additive().to(dtype), images().to(dtype))


def twice(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()


def some_gradients(model, x):
    loss, weights = model(x).square().mean(), list(model.parameters())
    late = torch.autograd.grad(loss, weights[-1], retain_graph=True)
    return late, torch.autograd.grad(loss, [x, weights[2]])


def two_calls(model, x):
    (model(x).square().mean() + model(2 * x).mean()).backward()


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
    slope.square().sum().backward()


def writes_to_the_output(model, x):
    model(x).relu_().sum().backward()


def switches_to_eval(model, x):
    loss = model(x).square().mean()
    model.eval()
    loss.backward()
    return [module.training for module in model.modules()]


def channels_last(model, x):
    return backprop(model, x.contiguous(memory_format=torch.channels_last))


STEPS = twice, some_gradients, two_calls, penalty, writes_to_the_output, switches_to_eval


@pytest.mark.parametrize("step", [*STEPS, channels_last])
def test_ways_to_use_autograd(step):
    same_as_stored(additive(), images(), step)


@pytest.mark.parametrize("frozen", [0, 2, 4])
def test_frozen_inputs_and_blocks(frozen):
    model = additive(5)
    for block in list(model)[:frozen]:
        block.requires_grad_(False)
    same_as_stored(model, input_gradient=False)


def test_shared_weights():
    shared = branch()
    same_as_stored(ReversibleSequential(*[AdditiveCoupling(shared, shared)] * 5))


class Skips(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * (random.random() + np.random.rand())


BRANCHES = {
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1)),
    "identity": nn.Identity,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    "nested": lambda: additive(2, lambda: branch(2)),
    "optimized": lambda: memfit.optimize(branch()),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_kinds_of_branch(name):
    same_as_stored(additive(4, BRANCHES[name]))


def test_other_random_generators():
    def step(model, x):
        random.seed(0), np.random.seed(0)
        return backprop(model, x), random.random(), np.random.rand()

    same_as_stored(additive(4, lambda: Skips(4, 4, 1)), images(), step)


def test_downsampling_stays_exact():
    wide = additive(2, lambda: branch(16))
    model = ReversibleSequential(additive(2), SpaceToChannel(), *wide)
    same_as_stored(model)
    model.eval()
    torch.testing.assert_close(model.inverse(model(x := images())), x, rtol=0, atol=1e-5)


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask


def test_keywords_reach_the_branches_that_take_them():
    def step(model, x):
        mask = torch.rand(5, 4, requires_grad=True)
        model(x, mask=mask).square().sum().backward()
        return mask.grad

    blocks = [AdditiveCoupling(Masked(4, 4), nn.Linear(4, 4), dim=-1) for _ in range(3)]
    same_as_stored(ReversibleSequential(*blocks), torch.randn(2, 5, 8), step)


def test_an_empty_batch():
    same_as_stored(additive(2, lambda: nn.Conv2d(4, 4, 1)), images()[:0])


def test_no_grad_gives_the_same_outputs():
    model, x = additive().eval(), images()
    with torch.inference_mode():
        quiet = model(x)
    assert torch.equal(quiet, model(x))


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"recompute": False}], ids=str)
def test_inside_optimize(options):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GELU(), additive(), nn.GELU(), nn.Conv2d(8, 8, 1))
    twin, x = stored(model), images()
    memfit.optimize(model, **options)
    for _ in range(3):
        assert_identical(outcome(model, x), outcome(twin, x))


def test_inside_checkpoint():
    def step(model, x):
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).square().sum().backward()

    same_as_stored(additive(4, lambda: nn.Conv2d(4, 4, 1)), images(), step)


def test_inside_compile():
    same_as_stored(
        additive(), images(), lambda m, x: backprop(torch.compile(m, backend="eager"), x)
    )


@pytest.mark.parametrize("step", [backprop, lambda model, x: model(x)], ids=["step", "forward"])
def test_nothing_is_left_for_the_collector(step):
    model, x = additive(), images()
    backprop(model, x)
    assert abs(held_bytes(lambda: step(model, x))) <= fingerprint_bytes()


def test_a_saved_model_loads(tmp_path):
    model, x = additive().eval(), images()
    torch.save(model, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert_identical(snapshot(loaded(x)), snapshot(model(x)))
    assert list(model.state_dict()) == list(nn.Sequential(*model).state_dict())
