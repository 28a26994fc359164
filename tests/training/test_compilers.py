"""Export, tracing, and compiled parts that memfit does not plan. tests/compiler has the rest."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from accelerators import skip_if_simulated
from oracle import SETTINGS, assert_identical, backprop, rows, same_as_plain, snapshot, tower
from torch import nn

import memfit

needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_compiled_part_stays_compiled(setting):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    def build():
        model = tower()
        model[4].compile(backend=backend)
        return model

    same_as_plain(setting, build)
    assert (len(graphs), len(runs)) == (1, 6)


@needs_inductor
@pytest.mark.parametrize("frozen", [False, True])
def test_inductors_kernels_write_unseen(frozen):
    """It applies the ReLU in place. With nothing to differentiate, no `Function` surrounds that."""
    skip_if_simulated("Inductor backend")

    def build():
        model = tower()
        weight = nn.Parameter(torch.randn(64, 64) / 8, requires_grad=not frozen)
        stem = nn.Module()
        stem.weight, stem.forward = weight, torch.compile(lambda x: F.relu(x @ weight))
        return model.insert(0, stem)

    same_as_plain("min", build)


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("part", ["whole", "block"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_plain_model(tracer, part):
    model, x = tower(depth=2), rows()
    expected = snapshot(backprop(model, x))
    memfit.optimize(model if part == "whole" else model[1], budget="min")
    backprop(model, x)
    assert_identical(snapshot(backprop(TRACERS[tracer](model, x), x)), expected)


def test_an_op_that_takes_functions():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    def build():
        model = tower()
        model[4].middle = nn.Module()
        model[4].middle.forward = branch
        return model

    same_as_plain("min", build)
