"""Calls that are recognized from earlier ones, and calls that differ from them in one detail."""

import pytest
import torch
import torch.nn.functional as F
from accelerators import skip_if_simulated
from oracle import assert_identical, outside_view, snapshot, tower

import memfit
from memfit.plan import Plan
from memfit.runner.following import TraceChoice

SIDE = 16


def keep_nothing(problem):
    return Plan()


@pytest.fixture(params=["follower", "recorder"])
def _either_way(request, monkeypatch):
    if request.param == "recorder":
        monkeypatch.setattr(TraceChoice, "for_next_call", lambda *_: None)


pytestmark = pytest.mark.usefixtures("_either_way")


def through_numpy(a, b):
    outside_view(a)[0] = 7
    return a * b


def without_grad(a, b):
    with torch.no_grad():
        scale = a * b
    return scale * a


def in_double(a, b):
    torch.set_default_dtype(torch.float64)
    try:
        return a * torch.full((SIDE,), 0.1).float()
    finally:
        torch.set_default_dtype(torch.float32)


def overwriting(a, b):
    a.data.mul_(2)
    return a * b


# The usual op, and one that is easily taken for it.
LOOKALIKES = {
    "another number": (lambda a, b: a * 2.0, lambda a, b: a * 3.0),
    "the sign of zero": (
        lambda a, b: a * torch.atan2(b.detach() * 0.0, -b.detach().abs()),
        lambda a, b: a * torch.atan2(b.detach() * -0.0, -b.detach().abs()),
    ),
    "an integer for a float": (
        lambda a, b: a * ((b * 0).long() + (2**24 + 1) - 2**24),
        lambda a, b: a * ((b * 0).long() + (2.0**24 + 1) - 2**24),
    ),
    "a tensor for a number": (lambda a, b: a * 2.0, lambda a, b: a * b[0, 0]),
    "a keyword": (lambda a, b: a.add(b, alpha=2), lambda a, b: a.add(b, alpha=3)),
    "a list of numbers": (lambda a, b: a.flip(0), lambda a, b: a.flip(1)),
    "swapped operands": (lambda a, b: a - b, lambda a, b: b - a),
    "the same operand twice": (lambda a, b: a * b, lambda a, b: a * a),
    "an offset": (lambda a, b: a * b[0], lambda a, b: a * b[1]),
    "strides": (lambda a, b: a * b, lambda a, b: a * b.t()),
    "a conjugate": (
        lambda a, b: (torch.complex(a, b) * torch.complex(b, a)).real * 1,
        lambda a, b: (torch.complex(a, b).conj() * torch.complex(b, a)).real * 1,
    ),
    "a longer list": (
        lambda a, b: torch.cat([a, b])[-SIDE:] * 1,
        lambda a, b: torch.cat([a, b, a])[-SIDE:] * 1,
    ),
    "a shifted None": (
        lambda a, b: a[torch.arange(SIDE).flip(0), :],
        lambda a, b: a[:, torch.arange(SIDE).flip(0)],
    ),
    "results of another size": (
        lambda a, b: a * b[b > 9].sum().exp(),
        lambda a, b: a * b[b > 0.9].sum().log(),
    ),
    "a sparse operand": (lambda a, b: b.detach() @ a, lambda a, b: b.detach().to_sparse() @ a),
    "a frozen operand": (lambda a, b: a @ b.detach(), lambda a, b: a @ b),
    "a write through NumPy": (lambda a, b: a * b, through_numpy),
    "a write through .data": (lambda a, b: a * b, overwriting),
    "grad mode": (lambda a, b: a * b * a, without_grad),
    "the default dtype": (lambda a, b: a * torch.full((SIDE,), 0.1).float(), in_double),
    "the limits of a gate": (lambda a, b: F.hardtanh(a, 0, 1), lambda a, b: F.hardtanh(a, 0, 0.5)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_not_taken_for_the_usual_op(name):
    usual, other = LOOKALIKES[name]
    if "sparse" in name:
        skip_if_simulated("sparse tensors")

    def program(op, x):
        return op(x * 1.5, x.cos()).sin().sin().sum()

    def history(function):
        torch.manual_seed(0)
        steps = []
        for op in (usual, usual, usual, other, other, other, usual):
            x = torch.randn(SIDE, SIDE, requires_grad=True)
            loss = function(op, x)
            steps.append([loss, torch.autograd.grad(loss, x)])
        return snapshot(steps)

    assert_identical(history(memfit.optimize(program, planner=keep_nothing)), history(program))


def test_a_recognized_op_still_notices_an_overwritten_weight():
    model = memfit.optimize(tower(), budget="min")
    for _ in range(3):
        model(torch.randn(1024, 64)).sum().backward()
    loss = model(torch.randn(1024, 64)).sum()
    with torch.no_grad():
        model[0].first.bias.add_(1)  # autograd has not saved it, but a replay reads it
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()
