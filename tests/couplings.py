"""Reversible models for the tests, and their comparison with stored activations."""

import copy

import torch
from oracle import assert_identical, snapshot
from torch import nn

from memfit.nn import AdditiveCoupling, AffineAdapter, AffineCoupling, ReversibleSequential


def branch(width=4):
    return nn.Sequential(
        nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(width, width, 3, padding=1)
    )


def additive(depth=4, make=branch, **options):
    return ReversibleSequential(
        *(AdditiveCoupling(make(), make()) for _ in range(depth)), **options
    )


def affine(depth=4, limit=0.3, **options):
    def make():
        return AffineAdapter(branch(), limit=limit)

    return ReversibleSequential(*(AffineCoupling(make(), make()) for _ in range(depth)), **options)


def images():
    return torch.randn(4, 8, 8, 8)


def backprop(model, x):
    output = model(x)
    output.float().square().mean().backward()
    return output


def stored(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, ReversibleSequential):
            module.enabled = False
    return twin


def outcome(model, x, step=backprop, input_gradient=True):
    torch.manual_seed(1)
    x = x.clone().requires_grad_(input_gradient)
    result = step(model, x)
    gradients = {name: p.grad for name, p in model.named_parameters()}
    buffers = dict(model.named_buffers())
    return snapshot([result, x, x.grad, gradients, buffers, torch.get_rng_state()])


def same_as_stored(model, x=None, *args, **kwargs):
    x = images() if x is None else x
    expected = outcome(stored(model), x, *args, **kwargs)
    assert_identical(outcome(model, x, *args, **kwargs), expected)


def close_to_stored(model, x, step=backprop):
    """In float64, where the error of an inverse is far below that of a wrong gradient."""
    model, x = model.double(), x.double()
    expected = outcome(stored(model), x, step)
    torch.testing.assert_close(outcome(model, x, step), expected, rtol=1e-7, atol=1e-9)
