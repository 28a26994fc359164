"""The host's memory, by the counts of CUDA's own allocators."""

import nullcard
import pytest
import torch
import workloads
from nullcard import measure
from torch import nn

import memfit

MIB = 2**20


def frozen_language_model():
    with torch.device("cuda"):
        work = workloads.language_model(workloads.llama(1024, 4096, 16384, layers=8), 1, 1024)
    for name, weight in work.model.named_parameters():
        weight.requires_grad_("norm" in name)
    return work


def test_a_model_trains_on_a_card_that_is_smaller_than_its_weights():
    work = frozen_language_model()
    weights = sum(weight.nbytes for weight in work.model.parameters())
    memfit.offload_weights(work.model, "cuda")
    memory = torch.cuda.memory_allocated() + int(0.7 * weights)
    with nullcard.card((memory + 64 * MIB) / 2**30):
        memfit.optimize(work.model, memory=memory, exact=False, max_slowdown=100)
        readings = [measure(work.step) for _ in range(4)]
    assert max(reading.peak for reading in readings) <= memory
    assert readings[-1].downloaded < MIB < readings[-1].uploaded < 2 * weights


def test_the_least_budget_sends_large_tensors_when_nothing_may_be_recomputed():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)))
        x = torch.ones(2**15, 512)
    plain = measure(lambda: model(x).sum().backward())
    memfit.optimize(model, budget="min", offload=True, recompute=False, max_slowdown=20)
    readings = [measure(lambda: model(x).sum().backward()) for _ in range(3)]
    assert readings[-1].rise <= 0.4 * plain.rise


def test_a_budget_holds_and_the_host_never_waits_for_a_copy():
    with torch.device("cuda"):
        work = workloads.vision("resnet18", 64)
    plain = measure(work.step)
    work.clear()
    memfit.optimize(work.model, budget=int(0.6 * plain.rise), offload=True, recompute=False)
    readings = [(work.clear(), measure(work.step))[1] for _ in range(4)]
    assert max(reading.rise for reading in readings) <= 0.6 * plain.rise
    assert readings[-1].waits == plain.waits
    assert readings[-1].downloaded == memfit.report(work.model).host_bytes > 0


@pytest.mark.parametrize("pinnable_gib", [64, 0.02])
def test_an_optimizers_state_pins_about_its_size_or_what_it_can(pinnable_gib):
    with nullcard.card(24, pinnable_gib):
        model = nn.Sequential(*(nn.Linear(1500, 1500, device="cuda") for _ in range(8)))
        optimizer = memfit.optimize_step(torch.optim.AdamW(model.parameters()), offload=True)
        before = nullcard.count("pinned_bytes")
        model(torch.randn(8, 1500, device="cuda")).sum().backward()
        optimizer.step()
    assert nullcard.count("pinned_bytes") - before <= 2.5 * sum(
        p.nbytes for p in model.parameters()
    )
    assert not any(state["exp_avg"].is_cuda for state in optimizer.state.values())
