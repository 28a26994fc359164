"""`torch.func` inside a call, and backward passes that run under `vmap`."""

import pytest
import torch
from oracle import SETTINGS, loss_of, same_as_plain, tower
from torch import nn


def energy(x):
    return (x.sin() * x).sum()


INNER = {
    "grad": torch.func.grad(energy),
    "vmap of grad": torch.func.vmap(torch.func.grad(energy)),
    "vjp": lambda x: torch.func.vjp(torch.tanh, x)[1](x.cos())[0],
    "jvp": lambda x: torch.func.jvp(torch.tanh, (x,), (x.cos(),))[1],
    "jacrev": lambda x: x * torch.func.jacrev(torch.tanh)(x.mean(0)).sum(0),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("setting", ["min", "lossless"])
@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_a_transform_inside_the_call(inner, setting):
    same_as_plain(setting, lambda: tower(lambda: inner, depth=3), saves=[], otherwise=1.2)


def test_other_hooks_still_refuse_a_transform():
    with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor"):
        INNER["grad"](torch.ones(3))


def batched_by_autograd(output, x):
    return torch.autograd.grad(output, x, torch.eye(4), is_grads_batched=True)


def batched_by_vmap(output, x):
    return torch.vmap(lambda row: torch.autograd.grad(output, x, row))(torch.eye(4))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("batched", [batched_by_autograd, batched_by_vmap])
def test_batched_gradients_with_dropout(batched, setting):
    def build():
        return tower(lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.2), nn.ReLU()), depth=3)

    def step(model, x):
        loss_of(model(x)).backward()
        return batched(model(x.requires_grad_()).sum(0), x)

    same_as_plain(setting, build, step, saves=[], otherwise=None)
