"""Training loops with an optimizer, to compare with the plain loop and to measure as a whole."""

import gc

import pytest
import torch
from meter import peak_bytes, settle
from oracle import assert_identical, snapshot
from torch import nn

import memfit


def layers(width=12, depth=3):
    pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(nn.Sequential(*pair) for pair in pairs))


def batch_loss(model, rows=6, width=12):
    return model(torch.randn(rows, width)).square().mean()


def steps(model, optimizer, count=3, loss=batch_loss):
    for _ in range(count):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return on_host([model.state_dict(), optimizer.state_dict()])


def on_host(nested):
    return snapshot(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, nested))


def same_as_plain_step(loop, **options):
    """`loop` gets a function to pass its optimizers through."""
    torch.manual_seed(0)
    expected = snapshot(loop(lambda optimizer: optimizer))
    torch.manual_seed(0)
    actual = loop(lambda optimizer: memfit.optimize_step(optimizer, **options))
    assert_identical(snapshot(actual), expected)


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def already_held():
    """What an accelerator holds for others, which `memory` counts too."""
    device = torch.get_default_device()
    settle(device)
    gc.collect()
    return 0 if device.type == "cpu" else torch.accelerator.memory_allocated()


def whole_run(loop):
    """What `loop` returns, and its peak. It must make its model itself."""
    results = []
    torch.manual_seed(0)
    peak = peak_bytes(lambda: results.append(loop()))
    return on_host(results.pop()), peak


def refusal_of(run):
    with pytest.raises(memfit.BudgetError) as caught:
        run()
    return caught.value.with_traceback(None)
