"""Affine couplings and users' blocks, which are inverted in floating point."""

import re

import flow
import pytest
import torch
from couplings import additive, affine, backprop, close_to_stored, images, same_as_stored
from oracle import assert_identical, measured, snapshot
from torch import nn

from memfit.nn import (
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


def test_large_drift_warns_and_keeping_bounds_it():
    model, x = affine(24, limit=2), images()
    with pytest.warns(UserWarning, match="keep_every"):
        backprop(model, x)
    assert model.drift > 1e-3
    model = affine(24, limit=0.5, keep_every=2)
    backprop(model, x)
    assert 0 < model.drift < 1e-4


def test_keeping_every_input_is_exact():
    same_as_stored(affine(keep_every=1))


class Wrong(Mix):
    def inverse(self, y):
        return y @ self.weight


class Overflows(Mix):
    def inverse(self, y):
        return y * float("nan")


@pytest.mark.parametrize("kind", [Wrong, Overflows])
def test_a_wrong_inverse_is_found(kind):
    assert not is_invertible(kind(), images())
    with pytest.warns(UserWarning, match="is_invertible"):
        backprop(ReversibleSequential(kind(), kind()), images())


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
