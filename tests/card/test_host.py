"""What a step costs the host, in uploads, launches and waits."""

import contextlib

import pytest
import torch
import workloads
from nullcard import measure
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import memfit
from memfit.runtime.native.extension import extension


def llama(words=32000, layers=3):
    with torch.device("cuda"):
        model = workloads.llama(512, 2048, words, layers=layers).bfloat16()
        return workloads.language_model(model, 4, 4096)


def steps(work, count=1):
    readings = []
    for _ in range(count):
        work.clear()
        readings.append(measure(work.step))
    return readings[-1]


def test_measuring_uploads_next_to_nothing():
    memfit.optimize((work := llama()).model, budget=0.5)
    assert steps(work).uploaded < 2**20


def test_a_first_step_in_tiles_is_not_all_launches():
    plain = steps(work := llama())
    memfit.optimize(work.model, budget=int(0.2 * plain.rise), exact=False)
    assert steps(work).launches <= 15 * plain.launches


def test_a_steady_step_takes_no_checksum_of_a_weight():
    if not (extension() and extension().has_pointer_hook):
        pytest.skip("it needs the native follower and torch 2.14")

    def added_launches(depth):
        """By a plan that keeps all, and so replays nothing."""
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(depth))).cuda()
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 256, device="cuda")

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        plain = [measure(step) for _ in range(2)][-1]
        memfit.optimize(model, budget="1GiB")
        ours = [measure(step) for _ in range(3)][-1]
        assert ours.waits == plain.waits
        return ours.launches - plain.launches

    assert added_launches(32) == added_launches(4)


@contextlib.contextmanager
def four_ranks():
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_under_fsdp_the_host_waits_no_more_and_the_least_beats_checkpointing():
    def sharded():
        work = llama(256, layers=8)
        for module in (*work.model.model.layers, work.model):
            fully_shard(module)
        return work

    with four_ranks():
        theirs, ours = sharded(), sharded()
        theirs.model.gradient_checkpointing_enable()
        memfit.optimize(ours.model, budget="min")
        expected, found = steps(theirs, 3), steps(ours, 3)
    assert found.waits <= expected.waits
    assert found.rise <= expected.rise
