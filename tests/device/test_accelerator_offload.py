"""Activations that wait on the host, under copies that run as late and as early as they may."""

import contextlib
import gc
import re

import pytest
import torch
from accelerators import copies_without_races, simulation
from oracle import assert_identical, forms, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit
from memfit.device import link
from memfit.device.link import HostLink, Transfer, link_of
from memfit.plan import Plan

pytestmark = pytest.mark.accelerator_only
ROWS, WIDTH = 1024, 128
VALUE = ROWS * WIDTH * 4  # bytes
SENDING_ALL = {"budget": "min", "max_slowdown": 100, "recompute": False, "offload": True}


@pytest.fixture(autouse=True)
def _new_link(monkeypatch):
    """Each test gets an empty pool, and a link as fast as the cheap kernels."""
    monkeypatch.setattr(link, "_links", {})
    rates = {True: 2e-10, False: 4e-10}
    monkeypatch.setattr(HostLink, "seconds_per_byte", lambda _, largest, pinned: rates[pinned])


@pytest.fixture
def sim():
    return simulation()


class Opaque(torch.autograd.Function):
    """Its result can't be recomputed."""

    @staticmethod
    def forward(ctx, x):
        result = x.clone()
        result.data_ptr()
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.middle = middle

    def forward(self, x):
        left, right = self.first(x).t().chunk(2)  # with strides and an offset
        return x + self.second(self.middle(torch.cat([left * right, right.sin()]).t()))


def tower(middle=torch.tanh):
    return nn.Sequential(*(Block(middle) for _ in range(6)), nn.Linear(WIDTH, 4))


def backprop(model, rows=ROWS):
    model(torch.randn(rows, WIDTH)).square().mean().backward()


def gradients(options, program=backprop, middle=torch.tanh):
    torch.manual_seed(0)
    model = tower(middle)
    if options:
        memfit.optimize(model, **options)
    seen = []
    for step in (backprop, backprop, program, backprop):
        model.zero_grad()
        step(model)
        seen.append(snapshot([p.grad for p in model.parameters()]))
    return snapshot(seen), model


def send_what_backward_reads(problem):
    return Plan(offloaded=frozenset(v for node in problem.nodes for v in node.needs))


def send_every_third(problem):
    """Among them values that autograd does not save. They are fetched again for each replay."""
    chosen = range(0, len(problem.values), 3)
    return Plan(offloaded=frozenset(chosen), drops=dict.fromkeys(chosen, 2))


def retain(model):
    loss = model(torch.randn(ROWS, WIDTH)).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()


def stop_halfway(model):
    model(torch.randn(ROWS, WIDTH)).sum().backward(inputs=[model[3].first.weight])


def two_calls(model):
    (model(torch.randn(ROWS, WIDTH)).sum() + model(torch.randn(ROWS, WIDTH)).sum()).backward()


def failing(is_in_backward):
    def fail(*_):
        raise KeyError

    def program(model):
        weight = model[3].first.weight
        hook = (
            weight.register_hook(fail) if is_in_backward else model[4].register_forward_hook(fail)
        )
        with hook, contextlib.suppress(KeyError):
            backprop(model)
        model.zero_grad()

    return program


def on_another_stream(model):
    current, other = torch.accelerator.current_stream(), torch.Stream()
    other.wait_stream(current)
    with other:
        backprop(model)
    current.wait_stream(other)


PROGRAMS = {
    "usual": backprop,
    "retain": retain,
    "stop halfway": stop_halfway,
    "two calls": two_calls,
    "abandon": lambda model: model(torch.randn(ROWS, WIDTH)),
    "fail in forward": failing(is_in_backward=False),
    "fail in backward": failing(is_in_backward=True),
    "other size": lambda model: backprop(model, ROWS - 100),
    "other stream": on_another_stream,
}
AHEAD = {"budget": 24 * VALUE, "offload": True, "max_slowdown": 100}


@pytest.mark.parametrize("timing", ["late", "early"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_numbers_are_the_same(name, timing):
    expected, _ = gradients(None, PROGRAMS[name])
    for planner in (send_what_backward_reads, send_every_third):
        with copies_without_races(timing):
            actual, model = gradients(AHEAD | {"planner": planner}, PROGRAMS[name])
        assert_identical(actual, expected)
        assert memfit.report(model).host_bytes >= 6 * VALUE


@pytest.mark.parametrize(
    ("wait", "timing", "program"),
    [
        ("_wait_to_start", "early", backprop),
        ("_wait_to_land", "late", backprop),
        ("_landing_at_death", "late", PROGRAMS["fail in backward"]),
    ],
)
def test_each_wait_is_needed(wait, timing, program, sim, monkeypatch):
    monkeypatch.setattr(Transfer, wait, lambda *_: None)
    races = sim.races()
    with sim.copies(timing):
        gradients(AHEAD | {"planner": send_what_backward_reads}, program)
        gc.collect()
    assert sim.races() > races


@pytest.mark.parametrize("catches_up", [True, False])
def test_a_block_that_is_reused_on_another_stream_waits_for_its_last_copy(
    catches_up, sim, monkeypatch
):
    if not catches_up:
        monkeypatch.setattr(HostLink, "follow_current_stream", lambda _: None)
    own, first, second = link_of(sim.DEVICE), torch.ones(2**16), torch.zeros(2**16)
    with sim.copies("late"):
        block = own.take(first.nbytes)
        block.start_sending(first.untyped_storage()).land()
        arrived = block.start_fetching().land()
        del block
        with torch.Stream():
            own.take(second.nbytes).start_sending(second.untyped_storage()).land()
            second.neg()
    assert torch.equal(torch.empty(0).set_(arrived), first) == catches_up


def rise_of(model):
    model.zero_grad()
    x = torch.randn(ROWS, WIDTH)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    model(x).sum().backward()
    return torch.accelerator.max_memory_allocated() - before


@pytest.mark.parametrize("middle", [lambda x: Opaque.apply(x).tanh(), lambda x: Opaque.apply(x)])
def test_what_can_not_be_recomputed_leaves_from_the_first_step_on(middle):
    with pytest.raises(memfit.BudgetError) as refusal:
        backprop(memfit.optimize(tower(middle), budget=1024, recompute=False))
    assert "offload=True would need" in str(refusal.value)
    budget = refusal.value.minimum_bytes // 2
    model = memfit.optimize(tower(middle), **SENDING_ALL | {"budget": budget})
    assert max(rise_of(model) for _ in range(4)) <= budget
    with copies_without_races("late"):
        actual, _ = gradients(SENDING_ALL | {"recompute": True}, middle=middle)
    assert_identical(actual, gradients(None, middle=middle)[0])


def test_a_checkpointed_model_sends_its_regions_inputs():
    def middle(x):
        return checkpoint(torch.tanh, Opaque.apply(x), use_reentrant=False)

    actual, model = gradients(SENDING_ALL | {"recompute": True}, middle=middle)
    assert_identical(actual, gradients(None, middle=middle)[0])
    assert memfit.report(model).host_bytes >= 5 * VALUE


def test_dear_values_are_sent_and_cheap_ones_replayed(prices, sim):
    prices.update(dear=4e-9, cheap=1e-11)
    model = memfit.optimize(tower(), budget=12 * VALUE, offload=True)
    peaks = [rise_of(model) for _ in range(3)]
    sent, waits = sim.copied_bytes(to_the_host=True), sim.waits()
    peaks.append(rise_of(model))
    assert max(peaks) <= 12 * VALUE
    assert sim.waits() == waits
    assert sim.copied_bytes(to_the_host=True) - sent == memfit.report(model).host_bytes
    assert {"offloaded", "recomputed"} <= forms(model).keys()
    assert "on the host" in repr(memfit.report(model))


def test_the_profile_shows_what_is_on_the_host():
    profile = memfit.profile(memfit.optimize(tower(), **SENDING_ALL), torch.randn(ROWS, WIDTH))
    assert profile.optimized.host_bytes >= 12 * VALUE
    assert "offloaded" in {row.form for row in profile.saved}
    assert "host's memory" in str(profile)


def test_nothing_is_left_behind(sim):
    _, model = gradients(SENDING_ALL, stop_halfway)
    assert link_of(sim.DEVICE).pool.bytes_in_use() == 0
    memfit.restore(model)
    assert link_of(sim.DEVICE).pool.nbytes == 0


def test_host_memory_bounds_the_pool_and_a_refusal_names_enough(sim):
    options = SENDING_ALL | {"budget": 12 * VALUE, "host_memory": 4 * VALUE}
    with pytest.raises(memfit.BudgetError) as refusal:
        backprop(memfit.optimize(tower(), **options))
    assert link_of(sim.DEVICE).pool.nbytes <= 4 * VALUE
    enough = re.search('host_memory="(.*?)"', str(refusal.value))[1]
    model = memfit.optimize(tower(), **options | {"host_memory": enough})
    assert max(rise_of(model) for _ in range(3)) <= 12 * VALUE


def test_pageable_memory_serves_where_little_can_be_pinned(sim):
    with sim.pinnable(2 * VALUE), sim.copies("late"):
        actual, model = gradients(SENDING_ALL)
    assert_identical(actual, gradients(None)[0])
    assert memfit.report(model).host_bytes >= 12 * VALUE


def test_an_optimizers_state_is_pinned_with_little_waste(sim):
    model = nn.Sequential(*(nn.Linear(380, 380) for _ in range(8)))
    optimizer = memfit.optimize_step(torch.optim.AdamW(model.parameters()), offload=True)
    before = sim.pinned_bytes()
    model(torch.randn(8, 380)).sum().backward()
    optimizer.step()
    state = 2 * sum(p.nbytes for p in model.parameters())
    assert state <= sim.pinned_bytes() - before <= 1.25 * state
