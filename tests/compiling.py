"""Training a model plainly and compiled under a budget, side by side."""

import copy
import shutil
import warnings
from functools import partial

import pytest
import torch
from oracle import loss_of, measured, rows
from torch import nn

import memfit

needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
aot = partial(torch.compile, backend="aot_eager")


def compile_optimized(model, backend="aot_eager", **options):
    return torch.compile(memfit.optimize(model, **options), backend=backend)


def backprop(model, x):
    loss = loss_of(model(x))
    ran_compiled = "CompiledFunctionBackward" in node_names(loss)
    loss.backward()
    return ran_compiled


def backward_twice(model, x):
    loss = loss_of(model(x))
    ran_compiled = "CompiledFunctionBackward" in node_names(loss)
    loss.backward(retain_graph=True)
    loss.backward()
    return ran_compiled


def node_names(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [successor for successor, _ in node.next_functions]
    return {type(node).__name__ for node in seen}


def run_step(model, call, x, step=backprop):
    """The step's result, its peak, and the gradients and buffers after it."""
    model.zero_grad()
    torch.manual_seed(1)
    result, peak = measured(step, call, x)
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    return result, peak, [t.clone() for t in (*gradients, *model.buffers())]


def assert_near(actual, expected, tolerance=1e-5):
    scale = max(float(each.double().norm()) for each in expected if each.is_floating_point())
    for mine, theirs in zip(actual, expected, strict=True):
        error, size = (mine.double() - theirs.double()).norm(), theirs.double().norm()
        assert error <= tolerance * max(size, scale * 1e-3)


def assert_keeps_budget(
    model,
    prepare=compile_optimized,
    share=0.5,
    x=None,
    step=backprop,
    tolerance=1e-5,
    compiles=True,
    warm_ups=1,
):
    """`prepare(model, budget=...)` gives what to call. Returns that, after the measured step."""
    x, twin = rows() if x is None else x, copy.deepcopy(model)
    plain = [run_step(twin, twin, x, step) for _ in range(warm_ups + 1)][-1]
    budget = int(share * plain[1])
    call = prepare(model, budget=budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "memfit")
        for _ in range(warm_ups):
            torch.manual_seed(1)
            step(call, x)
        ran_compiled, peak, state = run_step(model, call, x, step)
    assert ran_compiled == compiles
    assert_near(state, plain[2], tolerance)
    assert peak <= budget, f"the peak is {peak / budget:.3f} of the budget"
    return call


class Calls(nn.Module):
    """Runs `function(self, x)`, so that a test can write a forward pass in a line or two."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
