"""Plans are checked against the device, so that no budget is missed in silence."""

import copy
import logging
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerators import DWARFED, skip_if_real
from compiling import Calls
from meter import MIB, peak_bytes
from oracle import (
    ACTIVATION,
    assert_bytes,
    assert_identical,
    backprop,
    rows,
    snapshot,
    step_peak,
    tower,
)
from outside import staying
from stepping import already_held, refusal_of, weight_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit

pytestmark = [pytest.mark.needs_follower, pytest.mark.filterwarnings("error:memfit. a step took")]


def with_scratch(sizes):
    """A layer whose backward takes so many activations for a moment, as the list's head says."""

    class Scratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            x.new_empty(sizes[0], *x.shape)
            return gradient * x.cos()

    return Calls(lambda _, x: Scratch.apply(x))


def tower_with(layer, depth=24):
    return tower(depth=depth).insert(depth - 2, layer)


def assert_holds(model, budget, count=3):
    for number in range(count):
        assert_bytes(step_peak(model, rows()), budget + 2048, f"the peak of step {number}")


@pytest.mark.parametrize("budget", [None, "min", 0.5, 5 * MIB])
def test_the_report_has_the_measured_peak(budget):
    model, x = memfit.optimize(tower(), budget=budget), rows()
    model(x)
    assert memfit.report(model).measured_bytes is None
    for _ in range(4):
        peak = step_peak(model, x)
        report = memfit.report(model)
    assert report.measured_bytes == pytest.approx(peak, abs=0.01 * peak)
    assert "measured" in repr(report)
    assert report.to_dict()["measured_bytes"] == report.measured_bytes


def test_a_kernel_that_takes_more_is_planned_for_in_the_next_step(caplog):
    model, budget = tower_with(with_scratch([24])), 40 * ACTIVATION
    twin, x = copy.deepcopy(model), rows()
    memfit.optimize(model, budget=budget)
    with pytest.warns(UserWarning, match="over its budget"), caplog.at_level(logging.INFO):
        backprop(model, x)
    assert "corrected" in caplog.text
    assert_holds(model, budget)
    for each in model, twin:
        each.zero_grad()
        backprop(each, x)
    assert_identical(*(snapshot([p.grad for p in each.parameters()]) for each in (model, twin)))


@pytest.mark.parametrize("length", [1024, 700])
def test_a_kernel_that_cannot_fit_is_refused_with_a_size_that_holds(length):
    model = memfit.optimize(tower_with(with_scratch([40])), budget=20 * ACTIVATION)
    with pytest.warns(UserWarning, match="over its budget"):
        backprop(model, rows())
    model.zero_grad()
    error = refusal_of(lambda: backprop(model, rows()[:length]))
    assert all(p.grad is None for p in model.parameters())
    assert error.minimum_bytes <= 52 * ACTIVATION
    memfit.optimize(model, budget=error.minimum_bytes)
    for _ in range(2):
        assert step_peak(model, rows()[:length]) <= error.minimum_bytes + 2048


def test_without_strict_it_goes_on_with_the_smallest_plan():
    model = tower_with(with_scratch([40]))
    memfit.optimize(model, budget=20 * ACTIVATION, strict=False)
    with pytest.warns(UserWarning, match="over its budget"):
        first = step_peak(model, rows())
    with pytest.warns(UserWarning, match="No plan fits"):
        assert step_peak(model, rows()) <= first


@pytest.mark.accelerator_only
def test_a_step_that_grows_late_in_a_run_is_noticed():
    sizes, budget = [1], 40 * ACTIVATION
    model = memfit.optimize(tower_with(with_scratch(sizes)), budget=budget)
    assert_holds(model, budget, count=6)
    sizes[0] = 20
    with pytest.warns(UserWarning, match="over its budget"):
        step_peak(model, rows())
    step_peak(model, rows())
    assert_holds(model, budget)


@pytest.mark.accelerator_only
def test_the_users_peak_statistic_stays():
    model, x = memfit.optimize(tower_with(with_scratch([2])), budget=0.5), rows()
    torch.accelerator.reset_peak_memory_stats()
    torch.empty(40 * MIB, dtype=torch.uint8)
    earlier = torch.accelerator.max_memory_allocated()
    for _ in range(4):
        output = model(x)
        assert earlier <= torch.accelerator.max_memory_allocated() <= earlier + 4096
        output.sum().backward()
        assert earlier <= torch.accelerator.max_memory_allocated() <= earlier + 4096
    assert 0 < memfit.report(model).measured_bytes < 20 * MIB


def test_a_kernel_that_takes_less_than_guessed_is_not_refused():
    class GradientInForward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores):
            loss = scores.sum()
            ctx.save_for_backward(scores.detach().fill_(1))
            return loss

        @staticmethod
        def backward(ctx, _):
            return ctx.saved_tensors[0]

    model = Calls(lambda net, x: GradientInForward.apply(net.head(x)), head=nn.Linear(64, 2048))
    budget = int(1.05 * step_peak(model, rows()))
    memfit.optimize(model, budget=budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "memfit: measuring")
        model(rows()).backward()
    assert_holds(model, budget)
    assert memfit.report(model).plain_bytes <= budget


def test_measuring_beside_pinned_tensors_says_if_it_goes_over():
    model, x = nn.Sequential(nn.Linear(64, 1531), nn.ReLU(inplace=True), nn.Linear(1531, 1)), rows()
    model[0].requires_grad_(False)
    budget = step_peak(model, x) + 2 * MIB
    memfit.optimize(model, budget=budget, recompute=False)
    with pytest.warns(UserWarning, match="measuring"):
        model(x).sum().backward()
    assert_holds(model, budget)


def test_the_memory_of_other_models_and_of_the_loss_is_not_the_calls():
    before, after, x = tower(depth=20), tower(depth=20), rows()
    model = memfit.optimize(tower(depth=8)[:-1], budget=0.5)
    before[-1] = with_scratch([100])
    for _ in range(4):
        (after(model(before(x))).sum() + with_scratch([100])(model(x)).sum()).backward()
    report = memfit.report(model)
    assert report.measured_bytes <= 0.51 * report.plain_bytes


@pytest.mark.parametrize("activations", [100, 130])
def test_a_dear_loss_outside_the_call_is_learnt_under_memory(activations):
    def run():
        logits = model(x)
        hard = (1 - logits.softmax(1)).square() * logits.log_softmax(1)
        del logits
        (hard.exp().sin().cos().sin().cos().tanh() * hard).sum().backward()

    def step():
        model.zero_grad()
        return peak_bytes(run) + weight_bytes(model) + x.nbytes

    held, model, x = already_held(), tower(depth=30), rows()
    model[-1] = nn.Linear(64, 512)
    memfit.optimize(model, memory=activations * ACTIVATION + held)
    if activations == 100:  # the loss alone takes more
        with pytest.warns(UserWarning, match="over its memory"):
            step()
        error = refusal_of(step)
        assert "loss outside the call" in str(error)
        memfit.optimize(model, memory=error.minimum_bytes)
        activations = (error.minimum_bytes - held) / ACTIVATION
    assert max(step() for _ in range(3)) <= activations * ACTIVATION


def test_a_hook_that_takes_more_whatever_the_plan_is_soon_refused_with_its_size():
    model = memfit.optimize(tower(depth=24), budget=40 * ACTIVATION)

    def take(gradient):
        gradient.new_empty(41, *gradient.shape)

    model[0].register_forward_hook(lambda _, __, y: y.register_hook(take) and None)
    with pytest.warns(UserWarning, match="over its budget"):
        error = refusal_of(lambda: [step_peak(model, rows()) for _ in range(4)])
    memfit.optimize(model, budget=error.minimum_bytes)
    assert_holds(model, error.minimum_bytes)


def test_derivatives_that_are_taken_outside_the_call_are_refused_under_memory():
    skip_if_real(DWARFED)

    def step():
        x = rows().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    model = tower(nn.Tanh)
    memfit.optimize(model, memory=16 * ACTIVATION + already_held())
    with pytest.warns(UserWarning, match="over its memory"):
        step()
    assert "outside the call" in str(refusal_of(step))


def test_more_calls_than_the_last_step_had_hold_the_memory():
    skip_if_real(DWARFED)

    def step(count):
        model.zero_grad()
        return peak_bytes(lambda: sum(model(x).sum() for _ in range(count)).backward())

    held, model, x = already_held(), tower(depth=16), rows()
    memfit.optimize(model, memory=36 * ACTIVATION + held)
    assert max(map(step, [1, 1, 4, 4, 2])) <= 36 * ACTIVATION - weight_bytes(model)


def test_a_short_path_that_keeps_coming_holds_its_share():
    linears = [nn.Linear(64, 64) for _ in range(12)]
    rest = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh(), nn.Tanh())]
    model = Calls(lambda net, x: net.layers[: net.stop](x), layers=nn.Sequential(*linears, *rest))
    memfit.optimize(model, budget=0.6)
    for number, model.stop in enumerate([None, 12] * 4):
        with warnings.catch_warnings(action="ignore" if number == 1 else "error"):
            peak = step_peak(model, rows())
        assert number == 1 or peak <= 0.6 * memfit.report(model).plain_bytes + 2048


def test_a_batch_that_is_a_slice_of_the_data_set_does_not_copy_that():
    model, x, labels = tower(), rows(), torch.randint(4, (2_000_000,))
    loss = memfit.optimize(lambda x, y: F.cross_entropy(model(x), y), budget=12 * ACTIVATION)
    for _ in range(3):
        loss(x, labels[:1024].clone()).backward()
    model.zero_grad()
    assert peak_bytes(lambda: loss(x, labels[5:1029]).backward()) <= 12 * ACTIVATION + 2048


# Checkpoint regions


def in_regions(size, reentrant):
    def forward(net, x):
        x = net.first(x)
        for start in range(0, len(net.blocks), size):
            x = checkpoint(staying(net.blocks[start : start + size]), x, use_reentrant=reentrant)
        return x

    return Calls(forward, first=nn.Linear(64, 64), blocks=tower(depth=12)[:-1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("size", [1, 4, 12])
def test_checkpoint_regions_count_from_the_first_step(size, reentrant):
    model = in_regions(size, reentrant)
    plain = step_peak(model, rows())
    error = refusal_of(partial(memfit.optimize(model, budget=plain // 5), rows()))
    assert error.minimum_bytes <= 1.25 * plain
    assert size == 1 or "checkpoint region" in str(error)
    # A plan has room for the output and a dense gradient of it, which a mere sum does without.
    for budget in error.minimum_bytes, plain + 2 * ACTIVATION + 2**16:
        assert_holds(memfit.optimize(model, budget=budget), budget)


def test_memory_counts_the_state_of_weights_inside_a_reentrant_region():
    model = in_regions(4, reentrant=True)
    optimizer = torch.optim.Adam(model.parameters())
    error = refusal_of(partial(memfit.optimize(model, memory="64KiB"), rows()))
    assert error.parts["optimizer_state"] >= 2 * weight_bytes(model)
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:memfit. no plan applies")
def test_a_call_inside_checkpoint_is_refused_only_if_it_cannot_fit():
    def step():
        model.zero_grad()
        return peak_bytes(lambda: checkpoint(model, x, use_reentrant=False).sum().backward())

    model, x = tower(depth=12), rows()
    plain = step()
    memfit.optimize(model, budget=plain // 2)
    error = refusal_of(step)
    assert "inside checkpoint" in str(error)
    assert plain <= error.minimum_bytes <= 1.25 * plain
    memfit.optimize(model, budget=plain)
    assert step() <= plain


def test_per_sample_gradients_are_outside_the_budget():
    model, x = memfit.optimize(tower(depth=6), budget=0.7), rows().view(64, 16, 64)
    for _ in range(3):
        with memfit.per_sample(model, "grad") as samples:
            model(x).square().mean().backward()
    assert sum(each.nbytes for each in samples.grad.values()) > memfit.report(model).plain_bytes


def test_gradients_that_are_made_whole_to_be_added_are_foreseen():
    def contrastive(net, x):
        scores, labels = net.left(x) @ net.right(x).T, torch.arange(len(x))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    model = Calls(contrastive, left=nn.Linear(64, 16), right=nn.Linear(64, 16))
    memfit.optimize(model, budget="64KiB", exact=False)
    least = refusal_of(lambda: model(rows())).minimum_bytes
    assert least <= 1.3 * step_peak(memfit.restore(model), rows())
    memfit.optimize(model, budget=least, exact=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "memfit: measuring")  # an accelerator's larger tiles
        for _ in range(2):
            model(rows()).backward()
    assert_holds(model, least)
