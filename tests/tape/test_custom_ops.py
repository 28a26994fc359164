"""Ops from outside ATen, tensor subclasses, and buffers that weights are unpacked into."""

import itertools
import random

import pytest
import torch
from oracle import (
    SETTINGS,
    backprop,
    device_type,
    loss_of,
    rows,
    same_as_plain,
    step_peak,
    tower,
)
from outside import Apply, departures, pinned, raw
from torch import Tensor, nn

import memfit

_numbers = itertools.count()


def custom(function, tags=()):
    """A new op of one tensor, with the gradient of the identity."""

    def kernel(x: Tensor) -> Tensor:
        return function(x)

    op = torch.library.custom_op(f"tests::op{next(_numbers)}", kernel, mutates_args=(), tags=tags)
    op.register_autograd(lambda ctx, gradient: gradient)
    return op


def tower_of(op, depth=10):
    def build():
        random.seed(0)
        return tower(lambda: Apply(lambda layer, x: op(x).tanh()), depth)

    return build


def through_pointers(x):
    out = torch.empty_like(x)
    raw(out)[:] = 2 * raw(x)
    return out


@pytest.mark.parametrize(
    "kernel",
    [through_pointers, lambda x: x * torch.rand_like(x), lambda x: x * random.random()],
    ids=["pointers", "torch's generator", "Python's generator"],
)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_functional_op_is_replayed(kernel, setting):
    def step(model, x):
        return backprop(model, x), random.random()

    same_as_plain(setting, tower_of(custom(kernel)), step)


def test_the_ops_inside_it_get_autocast():
    def step(model, x):
        with torch.autocast(device_type(), torch.bfloat16):
            output = model(x)
        loss_of(output).backward()
        return output

    mixing = torch.rand(64, 64)
    same_as_plain("min", tower_of(custom(lambda x: (x.float() @ mixing).float())), step)


@pytest.mark.parametrize("declares", ["effect", "tag"])
def test_one_that_declares_it_is_not_replayed(declares):
    runs = []
    tags = [torch.Tag.nondeterministic_bitwise] * (declares == "tag")
    op = custom(lambda x: x + len(runs.append(None) or runs), tags)
    if declares == "effect":
        op.register_effect(torch._library.effects.EffectType.ORDERED)
    model = memfit.optimize(tower_of(op)(), budget="min")
    for _ in range(2):
        backprop(model, rows())
    assert len(runs) == 20


def test_one_that_does_not_repeat_itself_is_found_out_before_backward():
    noise = random.Random(0)
    model = memfit.optimize(tower_of(custom(lambda x: x + noise.random()))(), budget="min")
    for _ in range(2):
        backprop(model, rows())
    assert len(pinned(model)) >= 10


def test_its_workspace_is_in_the_budget():
    def wasteful(x):
        return x.repeat(12, 1)[: len(x)].clone()

    model = tower_of(custom(wasteful))()
    memfit.optimize(model, budget="64KiB")
    with pytest.raises(memfit.BudgetError) as refusal:
        model(rows())
    least = refusal.value.minimum_bytes
    memfit.optimize(model, budget=least)
    x = rows()
    assert all(12 * x.nbytes < step_peak(model, x) <= 1.02 * least for _ in range(3))


def test_it_is_measured_on_the_offsets_that_it_was_given():
    seen = set()

    @torch.library.custom_op("tests::ragged", mutates_args=())
    def ragged(x: Tensor, offsets: Tensor) -> Tensor:
        seen.add(tuple(offsets.tolist()))
        return x * 2

    ragged.register_autograd(lambda ctx, gradient: (2 * gradient, None))
    same_as_plain("min", tower_of(lambda x: ragged(x, torch.arange(3) * 512)))
    assert seen == {(0, 512, 1024)}


@pytest.mark.needs_follower
def test_it_stays_on_the_follower(caplog):
    model = memfit.optimize(tower_of(custom(through_pointers))(), budget="min")
    left = departures(caplog)
    for _ in range(4):
        backprop(model, rows())
    assert not left()
    assert not pinned(model)


class Unpacking(torch.autograd.Function):
    """A frozen weight is in place only while its layer runs."""

    @staticmethod
    def forward(ctx, x, codes, slot):
        ctx.codes, ctx.slot = codes, slot
        return x @ slot.copy_(codes).mul_(0.01)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.slot.copy_(ctx.codes).mul_(0.01).t(), None, None


def streamed():
    slot = torch.empty(64, 64)

    def layer():
        codes = torch.randint(-9, 9, (64, 64), dtype=torch.int8)
        return Apply(lambda layer, x: Unpacking.apply(x, codes, slot).tanh())

    return nn.Sequential(nn.Linear(64, 64), *(layer() for _ in range(24)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_buffer_that_is_overwritten_whole_pins_nothing(setting):
    same_as_plain(setting, streamed)


@pytest.mark.needs_follower
def test_such_a_buffer_stays_on_the_follower(caplog):
    model, left = memfit.optimize(streamed(), budget="min"), departures(caplog)
    for _ in range(4):
        backprop(model, rows())
    assert not left()
    assert not pinned(model)


def test_a_buffer_that_is_overwritten_in_part_keeps_its_old_rows():
    def build():
        slot = torch.ones(1024, 64)

        def fill(layer, x):
            slot[:512].copy_(x[:512].detach())
            slot[512:].mul_(0.5)
            return (x + slot).tanh()

        return tower(lambda: Apply(fill))

    same_as_plain("min", build, saves=(), otherwise=None)


class WithAdapter(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.scale = linear, nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.linear(x * self.scale).tanh()


@pytest.mark.cpu_only("torchao's kernels")
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_torchaos_subclasses_are_recorded_by_their_inner_ops(kind):
    torchao = pytest.importorskip("torchao")
    if torch.__version__ < "2.12":
        pytest.skip("there the follower's key lies above subclasses")

    def quantized():
        if kind == "nf4":
            weight = torchao.quantization.to_nf4(torch.randn(64, 64) / 8, 16, 16)
            return Apply(lambda layer, x: torch.nn.functional.linear(x, weight))
        from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight as Int8

        weight = Int8.from_float(torch.randn(64, 64) / 8)
        return Apply(lambda layer, x: torch.nn.functional.linear(x, weight))

    same_as_plain("min", lambda: nn.Sequential(*(WithAdapter(quantized()) for _ in range(24))))


def test_a_generator_among_its_arguments_is_set_back():
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("noise(Tensor x, *, Generator? generator) -> Tensor")

    def noise(x, *, generator):
        return torch.rand(x.shape, generator=generator, device="cpu").to(x.device)

    library.impl("noise", noise, "CompositeExplicitAutograd")

    def build():
        generator = torch.Generator().manual_seed(0)
        return tower_of(lambda x: x * torch.ops.tests.noise(x.detach(), generator=generator))()

    same_as_plain("min", build)


@pytest.mark.parametrize("state", ["a generator", "a tensor"])
def test_one_with_state_of_its_own_runs_once(state):
    def build():
        generator, count = torch.Generator().manual_seed(0), torch.zeros(())

        def kernel(x):
            if state == "a tensor":
                return x / count.add_(1)
            return x * torch.rand((), generator=generator, device="cpu").item()

        return tower_of(custom(kernel))()

    same_as_plain("min", build, saves=(), otherwise=None)


@pytest.mark.cpu_only("gloo")
def test_one_that_runs_a_collective_runs_once():
    runs = []

    def summed(x):
        runs.append(None)
        torch.distributed.all_reduce(x := x.clone())
        return x

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = memfit.optimize(tower_of(custom(summed))(), budget="min")
        for _ in range(2):
            backprop(model, rows())
    finally:
        torch.distributed.destroy_process_group()
    assert len(runs) == 20
