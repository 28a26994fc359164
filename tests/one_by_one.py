"""`per_sample` beside a loop over single samples."""

import copy

import pytest
import torch
from torch import nn

import memfit

EVERYTHING = "grad", "norm", "second_moment", "variance"


class Net(nn.Module):
    """Runs `function(self, *inputs)`. A shape among the parts is a bare parameter."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def wavy_loss(model, *inputs):
    """The mean over samples, if each has as many outputs."""
    return (model(*inputs) + 0.3).sin().mean()


def looped(model, inputs, loss=wavy_loss, dim=0):
    """Inputs of another length than the first are shared."""
    model, size = copy.deepcopy(model), inputs[0].shape[dim]
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for place in range(size):
        one = [x.narrow(dim, place, 1) if x.shape[dim] == size else x for x in inputs]
        found = torch.autograd.grad(loss(model, *one), [*named.values()], materialize_grads=True)
        rows.append([gradient.to_dense() for gradient in found])
    return dict(zip(named, map(torch.stack, zip(*rows, strict=True)), strict=True))


def norm_of(gradients):
    return torch.cat([g.reshape(len(g), -1) for g in gradients.values()], 1).norm(dim=1)


def gradients_of(model):
    named = (each for each in model.named_parameters() if each[1].requires_grad)
    return {n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for n, p in named}


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 100)


def run(model, inputs, *wanted, loss=wavy_loss, **options):
    model.zero_grad()
    with memfit.per_sample(model, *wanted, **options) as samples:
        loss(model, *inputs).backward()
    return samples


def same_as_loop(model, *inputs, loss=wavy_loss, expected=None, **options):
    """Everything at once, gradients alone, norms alone, and clipping: each has its own path."""
    model = model.double()
    inputs = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    expected = expected or looped(model, inputs, loss, options.get("batch_dim", 0))
    norm = norm_of(expected)
    samples = run(model, inputs, *EVERYTHING, loss=loss, **options)
    close(dict(samples.grad), expected)
    close(samples.norm, norm)
    close(dict(samples.second_moment), {n: g.abs().square().mean(0) for n, g in expected.items()})
    close(dict(samples.variance), {n: g.var(0, correction=0) for n, g in expected.items()})
    close(gradients_of(model), {name: g.mean(0) for name, g in expected.items()})

    close(dict(run(model, inputs, "grad", loss=loss, **options).grad), expected)

    norms = run(model, inputs, "norm", loss=loss, **options).norms
    # A Gram matrix gives the square to rounding, which shows in the root of a zero.
    squares = {name: norm_of({name: g}) ** 2 for name, g in expected.items()}
    close({name: each**2 for name, each in norms.items()}, squares)

    _assert_clipped(model, inputs, loss, expected, **options)


def assert_clips_as_loop(model, inputs, loss, own_loss=None, tolerance=1e-9):
    """`own_loss` is that of one sample, if `loss` does not work for one."""
    _assert_clipped(model, inputs, loss, looped(model, inputs, own_loss or loss), tolerance)


def _assert_clipped(model, inputs, loss, expected, tolerance=1e-9, **options):
    """Some samples are over the clip, and some under it."""
    norm = norm_of(expected)
    limit = norm.mean().item() or 1
    run(model, inputs, loss=loss, clip=limit, **options)
    weights = (limit / norm).clamp_max(1) / len(norm)
    clipped = {n: torch.tensordot(weights.to(g.dtype), g, 1) for n, g in expected.items()}
    close(gradients_of(model), clipped, tolerance)


def assert_refused(model, inputs, match="mixes", **options):
    """Under a clip, and with the model left as it was."""
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(memfit.MemfitError, match=match):
        run(model, inputs, clip=1, **options)
    assert all(parameter.grad is None for parameter in model.parameters())
    close(model.state_dict(), before, 0)
