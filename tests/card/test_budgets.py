"""Budgets, by the count of CUDA's own allocator."""

import os
import subprocess
import sys
from functools import partial

import nullcard
import peers
import pytest
import real_size
import torch
import workloads
from compiling import backprop, compile_optimized
from nullcard import measure
from torch import nn

import memfit
from memfit.device import available_bytes, backend_of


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


def test_the_first_step_has_room_for_the_workspaces_of_cublas():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)))
        x = torch.ones(8192, 512)
    for mebibytes in range(160, 176, 5):
        torch._C._cuda_clearCublasWorkspaces()
        memfit.optimize(model, budget=mebibytes * 2**20).zero_grad()
        assert measure(lambda: model(x).sum().backward()).rise <= mebibytes * 2**20


def test_replays_take_no_further_workspace_for_good():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)))
        x = torch.ones(8192, 512)
    torch._C._cuda_clearCublasWorkspaces()
    backend_of(x.device).take_lasting_workspaces(x.device)
    held = torch.cuda.memory_allocated()
    memfit.optimize(model, budget="min")(x).sum().backward()
    assert any(row.form == "recomputed" for row in memfit.report(model).rows)
    memfit.restore(model).zero_grad()
    assert torch.cuda.memory_allocated() <= held


@pytest.mark.parametrize("gibibytes", [9, 10])
def test_larger_tiles_are_tried_only_if_there_is_room_to_measure_them(gibibytes, monkeypatch):
    monkeypatch.setattr("memfit.analysis.sweeps.PER_STEP", 8000)  # so that larger ones pay
    with torch.device("cuda"):
        model = workloads.llama(2048, 8192, 128256, layers=3).bfloat16()
        work = workloads.language_model(model, 4, 2048)
    budget = int(gibibytes * 2**30)
    memfit.optimize(model, budget=budget)
    for _ in range(4):
        work.clear()
        assert measure(work.step).rise <= budget


def test_a_compiled_model_is_planned_once():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))
        x = torch.ones(2**15, 64)
    compiled = compile_optimized(model, budget="60MiB")
    assert [backprop(compiled, x) for _ in range(4)] == [False, True, True, True]


def test_an_earlier_peak_changes_no_plan_and_stays():
    def least(length):
        with torch.device("cuda"):
            work = workloads.language_model(workloads.llama(256, 1024, 8000, layers=2), 2, length)
        memfit.optimize(work.model, budget="min", exact=False)
        work.step()
        return memfit.report(work.model).minimum_bytes

    usual = least(2048)
    torch.empty(2**33, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert least(2040) <= 1.05 * usual
    assert torch.cuda.max_memory_allocated() >= 2**33


@pytest.mark.parametrize("gibibytes", [1.25, 1.5])
def test_a_card_that_memory_fills_has_no_failed_allocation(gibibytes):
    with nullcard.card(gibibytes):
        with torch.device("cuda"):
            work = workloads.language_model(workloads.llama(512, 2048, 16000, layers=5), 2, 3000)
        memfit.optimize(work.model, memory=f"{gibibytes}GiB")
        optimizer, failures = torch.optim.AdamW(work.model.parameters()), 0
        for _ in range(5):
            work.clear()
            failures += measure(work.step).failures + measure(optimizer.step).failures
    assert failures == 0


def test_memory_covers_the_casts_that_trainer_puts_around_forward(tmp_path):
    transformers = pytest.importorskip("transformers")
    with torch.device("cuda"):
        model = memfit.optimize(workloads.llama(256, 1024, 16000, layers=3), memory="700MiB")
    tokens = torch.zeros(2048, dtype=torch.long)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=4, bf16=True, save_strategy="no"
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    assert (
        measure(transformers.Trainer(model, arguments, train_dataset=data).train).peak
        <= 700 * 2**20
    )


def test_what_checkpointing_takes_in_autocast_is_not_refused():
    """Its many copies of 2 MiB would each count as 3, if the allocator were at its worst."""
    with torch.device("cuda"):
        theirs, ours = (
            workloads.language_model(workloads.llama(1024, 1024, 512, layers=12), 4, 256)
            for _ in range(2)
        )
    theirs.context = ours.context = partial(torch.autocast, "cuda", torch.bfloat16)
    budget = steps(theirs, peers.block_checkpoint(theirs))[-1].rise
    memfit.optimize(ours.model, budget=budget)
    assert max(reading.rise for reading in steps(ours)) <= 1.01 * budget


def test_the_least_budget_holds_with_cuda_malloc_async():
    code = """if True:
        import memfit, nullcard, torch, workloads
        with torch.device("cuda"):
            work = workloads.language_model(workloads.llama(256, 1024, 8000, layers=2), 2, 2048)
        work.step()
        memfit.optimize(work.model, budget="1MiB")
        try:
            work.step()
        except memfit.BudgetError as error:
            least = error.minimum_bytes
        memfit.optimize(work.model, budget=least)
        for _ in range(3):
            work.clear()
            assert nullcard.measure(work.step).rise <= least
    """
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def test_a_program_that_ends_right_after_backward_exits_cleanly():
    """On one core the backward thread is late half the time, and plain PyTorch then aborts."""
    code = """if True:
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import memfit, torch
        layers = [each for _ in range(6) for each in (torch.nn.Linear(256, 256), torch.nn.GELU())]
        model = memfit.optimize(torch.nn.Sequential(*layers).cuda(), budget="min")
        x = torch.randn(4096, 256, device="cuda")
        for _ in range(4):
            model(x).sum().backward()
    """
    for _ in range(3):
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("job", ["llama-8b-lora", "llama-1b-full"])
def test_a_real_job_trains_with_all_of_a_card_as_its_memory(job):
    with nullcard.card(24):
        work = real_size.build(job)
        memfit.optimize(work.model, memory="24GiB")
        optimizer = torch.optim.AdamW([p for p in work.model.parameters() if p.requires_grad])
        readings = []
        for _ in range(10):
            work.clear()
            readings += measure(work.step), measure(optimizer.step)
    assert sum(reading.failures for reading in readings) == 0


def test_free_memory_is_read_for_a_device_with_no_index():
    assert available_bytes(torch.device("cuda")) == available_bytes(torch.device("cuda", 0)) > 0
