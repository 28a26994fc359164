"""Affine couplings and users' blocks, which are inverted in floating point."""

import re

import flow
import pytest
import torch
from couplings import additive, affine, backprop, close_to_stored, images, same_as_stored, stored
from oracle import assert_identical, measured, op_counts, snapshot
from torch import nn

from memfit.nn import (
    AdditiveCoupling,
    AffineAdapter,
    AffineCoupling,
    ReversibleSequential,
    SpaceToChannel,
    is_invertible,
)

pytestmark = pytest.mark.filterwarnings("error:memfit")


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linalg.qr(torch.randn(8, 8))[0])

    def forward(self, x):
        return x @ self.weight

    def inverse(self, y):
        return y @ self.weight.inverse()


class Leapfrog(nn.Linear):
    def forward(self, x, v):
        v = v + super().forward(x).tanh()
        return x + v, v

    def inverse(self, x, v):
        return x - v, v - super().forward(x - v).tanh()


MODELS = {
    "affine": affine,
    "inexact": lambda: additive(exact=False),
    "kept": lambda: affine(5, keep_every=2),
    "own blocks": lambda: ReversibleSequential(Mix(), Mix(), Mix()),
    "mixed": lambda: ReversibleSequential(
        *additive(1), Mix(), *additive(4), *affine(1), *additive(2), SpaceToChannel()
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_close_to_stored(name):
    model = MODELS[name]()
    close_to_stored(model, images())
    assert model.drift < 1e-9
    assert is_invertible(model, images().double(), atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_a_second_backward_pass(name):
    def step(model, x):
        loss = model(x).square().mean()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()

    close_to_stored(MODELS[name](), images(), step)


def test_blocks_of_several_tensors():
    def step(model, x):
        x, v = model(x, x.cos())
        (x * v).sum().backward()
        return x, v

    model = ReversibleSequential(*(Leapfrog(8, 8) for _ in range(4)))
    assert is_invertible(model, (images(), images()))
    close_to_stored(model, images(), step)


def test_the_log_determinant_is_the_jacobians():
    def make(outputs):
        return AffineAdapter(nn.Linear(3, outputs))

    blocks = [AffineCoupling(make(6), make(3)) for _ in range(3)]
    x = torch.randn(1, 6, dtype=torch.float64)
    for model in (blocks[0].double(), ReversibleSequential(*blocks).double()):
        jacobian = torch.autograd.functional.jacobian(model, x).reshape(6, 6)
        torch.testing.assert_close(model.forward_with_log_det(x)[1][0], jacobian.slogdet()[1])


def test_gradients_of_the_log_determinant():
    def step(model, x):
        y, log_det = model.forward_with_log_det(x)
        (y.square().sum() - log_det.sum()).backward()

    close_to_stored(ReversibleSequential(*affine(), *additive(), SpaceToChannel()), images(), step)


def test_memory_is_flat_in_depth():
    x = torch.randn(16, 8, 32, 32)
    shallow, deep = (measured(backprop, affine(depth, 0.1), x)[1] for depth in (2, 12))
    assert deep <= 1.05 * shallow


def flow_of(depth, **options):
    """Smooth, so that gradients are as close as the activations. Its inverse drifts fast."""

    def make():
        return AffineAdapter(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16)))

    return ReversibleSequential(*(AffineCoupling(make(), make()) for _ in range(depth)), **options)


def assert_gradients_of_stored(model, x, step=backprop, tolerance=5e-4):
    twin = stored(model)
    for each in (model, twin):
        torch.manual_seed(1)
        step(each, x.clone().requires_grad_())
    found, expected = (
        torch.cat([weight.grad.double().flatten() for weight in each.parameters()])
        for each in (model, twin)
    )
    assert (found - expected).norm() <= tolerance * expected.norm()


def likelihood(model, x):
    y, log_det = model.forward_with_log_det(x)
    (y.abs().add(1).log().sum() - log_det.sum()).backward()


def twice(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("step", [backprop, twice])
@pytest.mark.parametrize("keep_every", [None, 20])
def test_a_flow_whose_inverse_drifts(step, keep_every):
    model, x = flow_of(40, keep_every=keep_every), torch.randn(16, 16)
    assert not is_invertible(model, x, atol=1e-3)
    assert_gradients_of_stored(model, x, step)
    assert 0 < model.drift < 3e-5


def test_one_wild_sample_hides_no_drift_of_the_others():
    x = torch.randn(16, 16)
    x[0] *= 1e12
    assert_gradients_of_stored(flow_of(24), x, likelihood)


def test_drift_in_half_precision():
    assert_gradients_of_stored(
        flow_of(12).bfloat16(), torch.randn(16, 16).bfloat16(), tolerance=0.01
    )


def test_drift_between_exact_runs():
    def run():
        return [AdditiveCoupling(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)]

    model = ReversibleSequential(*run(), *flow_of(16), *run(), *flow_of(16), *run())
    assert_gradients_of_stored(model, torch.randn(16, 16), twice, tolerance=1e-3)


def test_an_inverse_that_holds_runs_each_branch_once_more():
    model, x = affine(8, 0.1), images()
    assert op_counts(lambda: backprop(model, x))["convolution"] == 2 * 16


def test_an_inverse_that_never_holds_costs_a_logarithm_of_the_depth():
    x = torch.randn(16384, 8)  # large beside the blocks that an accelerator takes for each layer

    def costs(depth):
        model = ReversibleSequential(*(Wrong() for _ in range(depth)))
        return measured(backprop, model, x)[1], op_counts(lambda: backprop(model, x))["mm"]

    (shallow, _), (deep, products) = costs(16), costs(64)
    assert deep <= shallow + 2.5 * x.nbytes
    assert products <= 64 * 11


def test_keeping_every_input_is_exact():
    same_as_stored(affine(keep_every=1))


class Wrong(Mix):
    def inverse(self, y):
        return y @ self.weight


class Overflows(Mix):
    def inverse(self, y):
        return y * float("nan")


class Inherits(AdditiveCoupling):
    """Its inverse is that of another function."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x):
        return super().forward(x).flip(0) / 2


class WrongInOnePlace(Mix):
    def inverse(self, y):
        x = super().inverse(y)
        x.view(-1)[1] += 0.1
        return x


@pytest.mark.parametrize("kind", [Wrong, Overflows, Inherits, WrongInOnePlace])
def test_a_wrong_inverse_changes_no_gradient(kind):
    assert not is_invertible(kind(), images())
    same_as_stored(ReversibleSequential(kind(), kind(), kind()))


def test_blocks_of_complex_and_whole_numbers():
    class Turns(nn.Module):
        def __init__(self):
            super().__init__()
            self.angle = nn.Parameter(torch.rand(8))

        def forward(self, z, count):
            return z * torch.polar(torch.ones_like(self.angle), self.angle), count + 1

        def inverse(self, z, count):
            return z * torch.polar(torch.ones_like(self.angle), -self.angle), count - 1

    def step(model, x):
        model(torch.complex(x, x.cos()), torch.arange(3))[0].real.sum().backward()

    model = ReversibleSequential(Turns(), Turns(), Turns())
    close_to_stored(model, images(), step)
    assert model.drift > 0


def test_is_invertible_changes_nothing():
    model, x = affine(), images()
    before = snapshot([x, model.state_dict(), torch.get_rng_state()])
    assert is_invertible(model, x)
    assert model.training
    assert_identical(snapshot([x, model.state_dict(), torch.get_rng_state()]), before)


def test_the_example_learns(capsys):
    flow.main(depth=3, steps=60)
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.5
