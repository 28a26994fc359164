"""A model whose frozen weights are on the host acts as one that is on the device."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from accelerators import copies_without_races, simulation
from oracle import assert_identical, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit
from memfit.device import host_memory, link

pytestmark = pytest.mark.accelerator_only
ROWS, WIDTH, DEPTH = 64, 512, 5
WEIGHT = WIDTH * WIDTH * 4  # bytes


@pytest.fixture(autouse=True)
def _empty_pool(monkeypatch):
    monkeypatch.setattr(link, "_links", {})


@pytest.fixture
def sim():
    return simulation()


class OnContext(torch.autograd.Function):
    """It holds its weight as bitsandbytes does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return torch.cat([part @ weight.t() for part in x.chunk(4)])

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


class Block(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.scale, self.product = nn.Parameter(torch.ones(WIDTH)), product

    def forward(self, x):
        return x + self.product(x * self.scale, self.frozen.weight).tanh()


class Net(nn.Module):
    """Its first and last weights are tied."""

    def __init__(self, product=F.linear):
        super().__init__()
        self.words = nn.Embedding(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.Sequential(*(Block(product) for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.words.weight

    def forward(self, words):
        return self.head(self.blocks(self.words(words))).square().mean()


def words_for(model):
    return torch.randint(WIDTH, (ROWS,)).to(model.head.weight.device)


def backprop(model):
    model.zero_grad()
    model(words_for(model)).backward()
    return [p.grad.cpu() for p in model.parameters() if p.grad is not None]


def values_of(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def evaluate(model):
    with torch.inference_mode():
        weight = model.blocks[0].frozen.weight
        views = weight.t().contiguous(), weight[3:9].to(torch.half), weight.reshape(-1)[::7]
        return model(words_for(model)).cpu(), [view.cpu() for view in views], weight[0].tolist()


def merge(model):
    weights = [block.frozen.weight for block in model.blocks]
    weights[0].data += 0.01
    weights[1].data = weights[1].data * 0.5
    with torch.no_grad():
        weights[2][:5].copy_(weights[2][5:10])
        torch.mul(weights[0], 2, out=weights[3])
    nn.init.zeros_(weights[4])
    return values_of(model)


def unfreeze(model):
    weight = model.blocks[1].frozen.weight
    optimizer = torch.optim.SGD([weight, model.head.weight], 0.1)
    weight.requires_grad = True
    model.head.requires_grad_()
    backprop(model)
    optimizer.step()
    return values_of(model), type(weight) is nn.Parameter, model.head.weight is model.words.weight


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def convert(model):
    device = model.head.weight.device
    model.double()
    doubled = backprop(model), values_of(model)
    model.float().cpu()
    on_cpu = backprop(model)
    model.to(device)
    return doubled, on_cpu


PROGRAMS = {each.__name__: each for each in (evaluate, merge, unfreeze, convert)}
PROGRAMS["load"] = lambda m: len(m.load_state_dict({k: v / 2 for k, v in values_of(m).items()}))
PROGRAMS["save"] = lambda m: through_a_file(m.state_dict(), map_location="cpu", weights_only=True)
PROGRAMS["pickle"] = lambda model: backprop(through_a_file(model, weights_only=False))
PROGRAMS["copy"] = lambda model: merge(copy.deepcopy(model))
PROGRAMS["move again"] = lambda model: backprop(model.to(model.head.weight.device))
PRODUCTS = {
    "on the context": OnContext.apply,
    "a view": lambda x, weight: torch.cat([x @ half.t() for half in weight.chunk(2)], 1),
    "converted": lambda x, weight: (x.double() @ weight.double()).float(),
    "no layer": lambda x, weight: torch.inner(x, weight),
    "checkpointed": lambda x, weight: checkpoint(F.linear, x, weight, use_reentrant=False),
}


def history(device, program, options, product=F.linear):
    """`options` is None for a plain model, and empty for one that is only offloaded."""
    torch.manual_seed(0)
    model = Net(product)
    model = model.to(device) if options is None else memfit.offload_weights(model, device)
    model.head.weight = model.words.weight  # `to` unties them on a device from outside torch
    if options:
        memfit.optimize(model, **options)
    return snapshot([backprop(model), backprop(model), program(model), backprop(model)])


HALF_RESIDENT = {"budget": 10 * WEIGHT, "max_slowdown": 100}


@pytest.mark.parametrize("options", [{}, HALF_RESIDENT], ids=["alone", "optimized"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_acts_as_one_on_the_device(name, options, device):
    options = options and options | {"strict": False}
    actual, expected = (history(device, PROGRAMS[name], each) for each in (options, None))
    assert_identical(actual, expected)


@pytest.mark.parametrize("timing", ["late", "early"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_way_to_read_a_weight(name, timing, device):
    with copies_without_races(timing):
        actual = history(device, merge, HALF_RESIDENT | {"offload": True}, PRODUCTS[name])
    assert_identical(actual, history(device, merge, None, PRODUCTS[name]))


def uploads(model, sim):
    """In weights, of a later step."""
    for _ in range(3):
        model(words_for(model)).backward()
    before = sim.copied_bytes(), sim.copied_bytes(to_the_host=True)
    model(words_for(model)).backward()
    assert sim.copied_bytes(to_the_host=True) - before[1] < WEIGHT  # none is ever copied back
    return (sim.copied_bytes() - before[0]) // WEIGHT


@pytest.mark.parametrize("product", [F.linear, OnContext.apply])
def test_as_many_stay_as_the_memory_allows(product, device, sim):
    counts = []
    for weights in (5, 8, 16):
        memory = torch.accelerator.memory_allocated() + weights * WEIGHT
        model = memfit.offload_weights(Net(product), device)
        memfit.optimize(model, memory=memory, max_slowdown=100)
        torch.accelerator.reset_peak_memory_stats()
        counts.append(uploads(model, sim))
        assert torch.accelerator.max_memory_allocated() <= memory
        held = torch.accelerator.memory_allocated()
        memfit.restore(model)
        assert held - torch.accelerator.memory_allocated() >= (DEPTH + 1 - counts[-1]) * WEIGHT
    assert 2 * (DEPTH + 1) >= counts[0] > counts[1] > counts[2] == 0


def test_only_the_experts_that_are_read_are_fetched(device, sim):
    module = nn.ParameterList([nn.Parameter(torch.randn(8, WIDTH, WIDTH), requires_grad=False)])
    x, expected = torch.randn(4, WIDTH).to(device), module[0][3].to(device)
    memfit.offload_weights(module, device)
    before = sim.copied_bytes()
    assert torch.equal(x @ module[0][3], x @ expected)
    assert sim.copied_bytes() - before == WEIGHT


def test_a_weight_that_changes_before_backward_is_an_error(device):
    model = memfit.optimize(memfit.offload_weights(Net(), device), budget="min")
    loss = model(words_for(model))
    model.blocks[2].frozen.weight.data += 1
    with pytest.raises(RuntimeError, match="offloaded weight that has been modified"):
        loss.backward()


def test_a_refusal_names_it(device):
    model = memfit.optimize(Net().to(device), memory=3 * WEIGHT)
    with pytest.raises(memfit.BudgetError, match=r"offload_weights\(model, device\) would need"):
        backprop(model)


def test_too_little_host_memory_is_refused_before_anything_moves(device, monkeypatch):
    model = Net().to(device)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 3 * WEIGHT)
    with pytest.raises(memfit.MemfitError, match="Nothing has been moved"):
        memfit.offload_weights(model, device)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_host_memory_has_to_cover_the_weights(device):
    model = memfit.offload_weights(Net(), device)
    memfit.optimize(model, offload=True, host_memory=2 * WEIGHT)
    with pytest.raises(memfit.MemfitError, match="already take"):
        backprop(model)


def test_weights_lie_in_pageable_memory_where_little_can_be_pinned(device, sim):
    with sim.pinnable(2 * WEIGHT), sim.copies("late"):
        actual = history(device, merge, HALF_RESIDENT)
    assert_identical(actual, history(device, merge, None))
