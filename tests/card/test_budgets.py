"""Budgets, by the count of CUDA's own allocator."""

from functools import partial

import nullcard
import peers
import pytest
import torch
import workloads
from nullcard import measure

import memfit


def language_model():
    with torch.device("cuda"):
        return workloads.language_model(workloads.llama(256, 1024, 512, layers=4), 4, 2048)


def resnet():
    with torch.device("cuda"):
        return workloads.vision("resnet18", 64)


def steps(work, call=None, count=3):
    readings = []
    for _ in range(count):
        work.clear()
        readings.append(measure(partial(work.step, call)))
    return readings


@pytest.mark.parametrize("make", [language_model, resnet])
def test_a_budget_holds_from_the_first_step(make):
    work = make()
    plain = steps(work)[-1]
    budget = int(0.7 * plain.rise)
    memfit.optimize(work.model, budget=budget)
    readings = steps(work)
    assert max(reading.rise for reading in readings) <= budget
    assert readings[-1].downloaded <= plain.downloaded + 1024


def test_the_least_is_no_more_than_checkpointing_takes():
    theirs, ours = language_model(), language_model()
    memfit.optimize(ours.model, budget="min")
    assert steps(ours)[-1].rise <= steps(theirs, peers.block_checkpoint(theirs))[-1].rise


def test_a_step_runs_on_a_card_that_is_too_small_for_plain_pytorch():
    work = language_model()
    plain = steps(work, count=1)[0]
    work.clear()
    with nullcard.card((plain.peak - 0.2 * plain.rise) / 2**30):
        with pytest.raises(torch.OutOfMemoryError):
            work.step()
        memfit.optimize(work.model, budget=0.5)
        steps(work)
    assert all(parameter.grad is not None for parameter in work.model.parameters())
