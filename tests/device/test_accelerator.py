"""What only an accelerator shows: its allocator, its generator, its thread, and waiting for it.

As in most programs, models are made on the host and moved, and torch has no default device.
"""

import copy
import gc
import threading
from typing import NamedTuple

import pytest
import torch
from accelerators import capacity, replaced_kernel, simulation, waits_in
from meter import MIB, peak_bytes
from oracle import STEPS, assert_bytes, assert_identical, loss_of, snapshot
from torch import nn

import memfit

pytestmark = [pytest.mark.accelerator_only, pytest.mark.filterwarnings("error:memfit")]


@pytest.fixture(autouse=True)
def _nothing_cached():
    gc.collect()
    torch.accelerator.empty_cache()


class Net(nn.Module):
    """Returns a loss of `function(parts, *args)`, so that the budget covers the whole step."""

    def __init__(self, *parts, function=lambda parts, x: parts(x)):
        super().__init__()
        self.parts, self.function = nn.Sequential(*parts), function

    def forward(self, *args):
        return loss_of(self.function(self.parts, *args))


def mlp(depth=6, widths=((128, 128),)):
    return nn.Sequential(*(nn.Sequential(nn.Linear(*w), nn.Tanh()) for w in widths * depth))


def convnet(depth=6):
    def stage(channels):
        convolution = nn.Conv2d(channels, 16, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(16), nn.ReLU(inplace=True))

    return Net(*map(stage, [3] + depth * [16]), nn.AdaptiveAvgPool2d(1))


class Step(NamedTuple):
    peak: int
    seen: dict


def step(model, args, device):
    losses = []

    def run():
        losses.append(model(*args))
        losses[0].backward()

    model.zero_grad()
    peak = peak_bytes(run, device)
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    random_state = torch.get_device_module(device).get_rng_state()
    seen = losses.pop(), *gradients, *model.buffers(), random_state
    return Step(peak, snapshot([tensor.cpu() for tensor in seen]))


def steps(model, args, device, count=STEPS):
    torch.manual_seed(1)
    return [step(model, args, device) for _ in range(count)]


class Pair(NamedTuple):
    plain: nn.Module
    optimized: nn.Module
    args: list
    share: float
    """Of the plain peak, in the last step."""

    def waits(self):
        """In one more step of each."""
        return [
            waits_in(lambda model=model: model(*self.args).backward(), self.args[0].device)
            for model in (self.plain, self.optimized)
        ]


def trained_alike(device, model, *args, **options):
    """Each step must give plain PyTorch's bits, and keep to a budget that is given in bytes."""
    model, args = model.to(device), [arg.to(device) for arg in args]
    optimized = memfit.optimize(copy.deepcopy(model), **options)
    expected, actual = steps(model, args, device), steps(optimized, args, device)
    for number, (ours, plain) in enumerate(zip(actual, expected, strict=True), 1):
        assert_identical(ours.seen, plain.seen, f"step {number}")
        if isinstance(options.get("budget"), int):
            assert_bytes(ours.peak, options["budget"], f"the peak of step {number}")
    return Pair(model, optimized, args, actual[-1].peak / expected[-1].peak)


# Savings


def test_convolutions_save_memory_without_waiting(device):
    pair = trained_alike(device, convnet(), torch.randn(8, 3, 32, 32), budget="min")
    assert pair.share < 0.6
    plain, ours = pair.waits()
    assert ours == plain


def test_dropout_is_replayed(device):
    layers = [nn.TransformerEncoderLayer(64, 4, 256, 0.1, batch_first=True) for _ in range(4)]
    assert trained_alike(device, Net(*layers), torch.randn(8, 64, 64), budget="min").share < 0.25


def test_masks_save_memory_without_recomputation(device):
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1))

    model = Net(*map(stage, (3, 32, 32, 32, 32, 32))).requires_grad_(False)
    model.parts[0][0].requires_grad_()
    assert trained_alike(device, model, torch.randn(16, 3, 64, 64), recompute=False).share < 0.65


# Budgets


@pytest.mark.parametrize("rows", [2300, 3900])
def test_the_budget_covers_the_allocators_rounding(device, rows):
    """A block of over 1 MiB may be up to 1 MiB larger than was asked for."""
    model = Net(mlp(8, ((128, 192), (192, 160), (160, 128))))
    trained_alike(device, model, torch.randn(rows, 128), budget=20 * MIB)


@pytest.mark.parametrize("mebibytes", [140, 200, 300])
def test_auto_survives_fragmentation(device, mebibytes):
    lasting = torch.accelerator.memory_allocated()  # such as cuBLAS's workspaces
    model = Net(mlp(10, ((64, 256), (256, 96), (96, 64)))).to(device)
    args = [torch.randn(12000, 64).to(device)]
    (plain,) = steps(model, args, device, count=1)
    with capacity(lasting + mebibytes * MIB, device):
        for ours in steps(memfit.optimize(model, budget="auto"), args, device):
            assert_identical(ours.seen, plain.seen)


def test_a_backward_pass_inside_the_call(device):
    """Its nodes are made on the device's thread, which counts sequence numbers by itself."""

    def with_penalty(parts, x):
        y = parts(x := x.detach().requires_grad_())
        return y.mean() + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()

    model, x = Net(mlp(), function=with_penalty), torch.randn(2048, 128)
    try:
        trained_alike(device, model, x, budget=14 * MIB)
    except memfit.BudgetError as error:
        trained_alike(device, model, x, budget=error.minimum_bytes)


def test_host_memory_is_outside_the_budget(device):
    def with_host_work(parts, x):
        torch.ones(16 * MIB).sum()
        return parts(x)

    model = Net(mlp(), function=with_host_work)
    trained_alike(device, model, torch.randn(2048, 128), budget=12 * MIB)


def test_a_tuning_workspace_is_not_taken_for_a_lasting_one(device, monkeypatch):
    """Under `cudnn.benchmark` each thread tunes each new shape once, with a large workspace."""
    local = threading.local()

    def tuning(convolve, x, weight, *rest):
        tuned = vars(local).setdefault("shapes", set())
        if (x.shape, weight.shape) not in tuned:
            tuned.add((x.shape, weight.shape))
            torch.empty(64 * MIB, dtype=torch.uint8, device=device)
        return convolve(x, weight, *rest)

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with replaced_kernel("convolution", tuning, device):
        assert trained_alike(device, convnet(), torch.randn(8, 3, 36, 36), budget=0.6).share < 0.62


# Side effects


def test_replays_do_not_make_the_host_wait(device):
    def with_uploads(parts, x):
        for part in parts:
            x = part(x) * torch.ones(128).to(device)
        return x

    model = Net(*mlp(), function=with_uploads)
    plain, ours = trained_alike(device, model, torch.randn(2048, 128), budget="min").waits()
    assert ours == plain > 0


def test_kernels_get_only_inputs_that_they_accept(device):
    """On CUDA a wrong total is a device assert, and the process can't use the GPU again."""
    refused = []

    def checking(repeat, repeats, output_size=None):
        if output_size not in (None, int(repeats.sum())):
            refused.append(output_size)
            raise RuntimeError("the repeats do not add up to output_size")
        return repeat(repeats, output_size=output_size)

    def repeating(parts, x, extra):
        return parts[1](parts[0](x).repeat_interleave(extra + 1, 0, output_size=2 * len(x)))

    model, extra = Net(mlp(2), mlp(2), function=repeating), torch.ones(256, dtype=torch.long)
    with replaced_kernel("repeat_interleave.Tensor", checking, device):
        trained_alike(device, model, torch.randn(256, 128), extra, budget="min")
    assert not refused


def test_the_generator_is_never_set(device):
    """After `set_state`, cuDNN's RNNs seed their dropout again and so draw other numbers."""
    model = memfit.optimize(Net(mlp(), nn.Dropout(), mlp()).to(device), budget="min")
    x = torch.randn(256, 128).to(device)
    simulation().generator_was_set()
    for _ in range(STEPS):
        model(x).backward()
    assert not simulation().generator_was_set()


def test_an_lstm_with_dropout_beside_a_replayed_dropout(device):
    """What the test above guards, on a device with cuDNN."""

    def recurrent(parts, x):
        return parts[1](parts[0](x))[0]

    lstm = nn.LSTM(128, 16, num_layers=2, dropout=0.5)
    model = Net(nn.Sequential(mlp(), nn.Dropout(), mlp()), lstm, function=recurrent)
    assert trained_alike(device, model, torch.randn(4, 256, 128), budget="min").share < 0.8
