"""What is replayed on an accelerator, where, and what is left alone."""

import collections
import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from accelerators import replaced_kernel, simulation, waits_in
from oracle import ROWS, WIDTH, backprop, forms, loss_of, rows, same_as_plain, tower
from torch import nn

import memfit
from memfit.device.backends import Backend

pytestmark = pytest.mark.accelerator_only


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, depth=3):
    return tower(lambda: Function(function), depth)


def reasons(model):
    return " ".join(row.reason for row in memfit.report(model).rows)


def on_a_side_stream(function):
    device = torch.get_default_device()
    side = torch.Stream(device)

    def run(x):
        main = torch.accelerator.current_stream(device)
        side.wait_stream(main)
        with side:
            y = function(x)
        main.wait_stream(side)
        return y

    return run


def test_side_streams_give_plain_numbers():
    same_as_plain("min", lambda: around(on_a_side_stream(lambda x: x.sin().relu()), 10))


def test_an_op_is_replayed_on_its_stream_and_the_stream_is_put_back():
    device, seen = torch.get_default_device(), []
    main = torch.accelerator.current_stream(device)

    def noted(kernel, x):
        seen.append(torch.accelerator.current_stream(device))
        return kernel(x)

    side_work = on_a_side_stream(torch.erfinv)
    model = around(lambda x: side_work(x.tanh() / 2).exp())
    memfit.optimize(model, planner=lambda problem: memfit.plan.Plan())
    with replaced_kernel("erfinv", noted, device):
        for _ in range(4):
            loss = loss_of(model(rows()))
            seen.clear()
            loss.backward()
            assert len(seen) >= 3
            assert main not in seen
    assert torch.accelerator.current_stream(device) == main


WAITING = {
    "upload": lambda x: x * torch.ones(ROWS, WIDTH, device="cpu").to(x.device),
    "round trip": lambda x: x.cpu().sin().to(x.device),
    "copy": lambda x: x * torch.empty_like(x).copy_(torch.tensor(2.0, device="cpu")),
    "nonzero": lambda x: x * (x > 0).nonzero()[:WIDTH, 1].float(),
    "masked_select": lambda x: x * x.masked_select(x > 0)[:WIDTH],
}


@pytest.mark.parametrize("name", WAITING)
def test_a_planned_step_waits_no_more_than_a_plain_one(name):
    x, counts = rows(), []
    for planner in (None, lambda problem: memfit.plan.Plan()):
        model = around(WAITING[name])
        model = memfit.optimize(model, planner=planner) if planner else model
        for _ in range(3):
            backprop(model, x)
        counts.append(waits_in(lambda model=model: backprop(model, x), x.device))
    assert counts[0] == counts[1] > 0
    assert forms(model)["recomputed"]


RACING = {
    "convolution": lambda x: F.conv_transpose1d(x[:, None], torch.ones(1, 1, 1))[:, 0].sin(),
    "cumsum": lambda x: x.cumsum(1).sin(),
    "index_add": lambda x: x.index_add(0, torch.zeros(ROWS, dtype=torch.long), x).sin(),
}


@pytest.mark.parametrize("name", RACING)
@pytest.mark.parametrize(
    ("mode", "warn_only", "is_pinned"),
    [(False, False, True), (True, True, True), (True, False, False)],
)
def test_ops_that_may_not_repeat_are_saved(name, mode, warn_only, is_pinned, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    model = memfit.optimize(around(RACING[name], 1), planner=lambda problem: memfit.plan.Plan())
    torch.use_deterministic_algorithms(mode, warn_only=warn_only)
    try:
        backprop(model, rows())
    finally:
        torch.use_deterministic_algorithms(False)
    assert (f"{name} is not known to repeat" in reasons(model)) == is_pinned


def test_dropout_is_replayed_after_the_generator_is_seeded_again():
    def step(model, x):
        loss = loss_of(model(x))
        torch.manual_seed(5)
        loss.backward()

    same_as_plain("min", lambda: tower(nn.Dropout), step)


def test_a_device_without_a_generator_or_statistics_gets_one_warning(monkeypatch):
    monkeypatch.setattr(Backend, "default_generator", lambda *_: None)
    monkeypatch.setattr(Backend, "has_memory_stats", lambda *_: False)
    monkeypatch.setattr("memfit.analysis.bench._cache", collections.OrderedDict())
    with pytest.warns(UserWarning, match="no generator.*no memory statistics") as seen:
        same_as_plain("min", lambda: tower(nn.Dropout))
    assert len(seen) == 1


def test_a_mask_is_not_used_where_the_devices_kernel_takes_another_side(monkeypatch):
    def opens_at_zero(kernel, gradient, saved, threshold):
        return gradient * (saved >= threshold)

    memfit.rules.needs._sound_gate.cache_clear()
    try:
        with replaced_kernel("threshold_backward", opens_at_zero, torch.get_default_device()):
            model = memfit.optimize(around(lambda x: x.relu() + 1), recompute=False)
            backprop(model, rows())
    finally:
        memfit.rules.needs._sound_gate.cache_clear()
    assert not forms(model)["code"]
    backprop(model := memfit.optimize(model, recompute=False), rows())
    assert forms(model)["code"]


@contextlib.contextmanager
def pretended_capture():
    with pytest.MonkeyPatch.context() as patch:
        module = torch.get_device_module(torch.get_default_device())
        patch.setattr(module, "is_current_stream_capturing", lambda: True, raising=False)
        yield


def lean():
    return memfit.optimize_inference(tower().eval(), rows())


def reversible():
    return memfit.nn.ReversibleSequential(
        memfit.nn.AdditiveCoupling(nn.Linear(32, 32), nn.Linear(32, 32))
    )


@pytest.mark.parametrize(
    "build", [lambda: memfit.optimize(tower(), budget="min"), lean, reversible]
)
def test_nothing_waits_during_graph_capture(build):
    model, x = build(), rows()[:100]
    with pretended_capture(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        before = simulation().waits()
        model(x), model(x)
    assert simulation().waits() == before
    assert ["CUDA graph" in str(warning.message) for warning in seen] == [True]


def test_a_captured_graph_gives_plain_gradients():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA graphs")
    model, x = tower(), rows()
    expected = torch.autograd.grad(loss_of(model(x)), model.parameters())
    with pytest.warns(UserWarning, match="CUDA graph"):
        graphed = torch.cuda.make_graphed_callables(memfit.optimize(model, budget="min"), (x,))
    assert all(
        map(torch.equal, torch.autograd.grad(loss_of(graphed(x)), model.parameters()), expected)
    )
