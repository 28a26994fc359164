"""A gate that is served from its op's result."""

import pytest
import torch
from oracle import (
    ACTIVATION,
    assert_identical,
    fingerprint_bytes,
    held_bytes,
    measured,
    rows,
    snapshot,
    tower,
)
from torch import nn

import memfit
from memfit.plan import Plan

GATES = {
    "relu6": lambda: nn.ReLU6(),
    "relu6 in place": lambda: nn.ReLU6(inplace=True),
    "hardtanh": lambda: nn.Hardtanh(-0.1, 0.3),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "leaky, slope 0": lambda: nn.LeakyReLU(0.0),
    "leaky, negative slope": lambda: nn.LeakyReLU(-0.5),
}
AWKWARD = [0.0, -0.0, 1e-45, -1e-45, 6.0, -0.1, 0.3, torch.inf, -torch.inf, torch.nan]


def keep_all(problem):
    return Plan(frozenset(range(len(problem.values))))


@pytest.mark.parametrize("planner", [keep_all, lambda _: Plan()])
@pytest.mark.parametrize("afterwards", ["nothing", "overwritten", "returned and overwritten"])
@pytest.mark.parametrize("gate", GATES)
def test_same_gradients(gate, afterwards, planner):
    def program(x, weight, side_branches):
        y = GATES[gate]()(x * 1)
        loss = (y * 2).sum()
        side_branches.append(y * weight)
        if afterwards == "overwritten":
            y.data.neg_()
        return loss, y if afterwards.startswith("returned") else None

    def gradients(function):
        found, side_branches = [], []
        for _ in range(3):
            x = torch.tensor(AWKWARD * 10 + [2.0, -3.0, 9.0], requires_grad=True)
            loss, y = function(x, torch.ones((), requires_grad=True), side_branches)
            if y is not None:
                y.data.neg_()
            found += torch.autograd.grad(loss, x)
        return snapshot(found)

    assert_identical(gradients(memfit.optimize(program, planner=planner)), gradients(program))


@pytest.mark.parametrize("gate", ["relu6 in place", "leaky"])
def test_one_tensor_a_block_less_with_nothing_replayed_or_coded(gate):
    def held(model):
        x, outputs = rows(), []
        model(x).sum().backward()
        return held_bytes(lambda: outputs.append(model(x)))

    model = memfit.optimize(tower(GATES[gate]), planner=keep_all)
    fingerprints = 42 * fingerprint_bytes() + fingerprint_bytes(ACTIVATION)
    saved = held(tower(GATES[gate])) - held(model)
    assert 10 * ACTIVATION - fingerprints <= saved <= 10 * ACTIVATION
    plain, x = tower(GATES[gate]), rows()
    _, plain_peak = measured(lambda: plain(x).sum().backward())
    assert memfit.report(model).plain_bytes == pytest.approx(plain_peak, rel=0.01)
