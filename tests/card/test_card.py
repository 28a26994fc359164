"""The card itself, under plain PyTorch."""

import resource

import nullcard
import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from nullcard import count, measure

MIB, GIB = 2**20, 2**30


def allocate(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def test_tensors_take_the_cards_memory_and_none_of_the_hosts():
    resident_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    reading = measure(lambda: allocate(8 * GIB).fill_(1) + 1)
    assert reading.rise == 16 * GIB
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident_kib < GIB // 1024


def test_a_full_card_refuses_and_then_goes_on():
    with nullcard.card(1):
        failures = count("failures")
        with pytest.raises(torch.OutOfMemoryError):
            allocate(2 * GIB)
        assert count("failures") > failures
        assert measure(lambda: allocate(GIB // 2)).failures == 0
    assert torch.cuda.mem_get_info()[1] == 24 * GIB


def test_launches_waits_and_copies_are_counted():
    x, host = torch.ones(1024, device="cuda"), torch.ones(1024)
    queued = measure(lambda: (x + 1).relu())
    assert (queued.launches, queued.waits) == (2, 0)
    read = measure(x.cpu)
    assert (read.waits, read.downloaded, read.uploaded) == (1, x.nbytes, 0)
    assert measure(host.cuda).uploaded == host.nbytes


def test_values_are_zeros_and_tests_are_true():
    x = torch.ones(4, device="cuda")
    assert x.tolist() == [0, 0, 0, 0]
    assert torch.equal(x, x + 1)


def test_pinned_memory_is_counted_and_limited():
    before = count("pinned_bytes")
    assert torch.empty(16 * MIB, dtype=torch.uint8, pin_memory=True).is_pinned()
    assert count("pinned_bytes") - before == 16 * MIB
    with nullcard.card(24, pinnable_gib=0.01), pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(GIB, dtype=torch.uint8, pin_memory=True)


def test_a_reset_of_the_peak_hides_nothing():
    def run():
        allocate(GIB)
        torch.accelerator.reset_peak_memory_stats()

    assert measure(run).rise == GIB


def test_cudnn_cublas_and_fused_attention_run_and_the_meters_agree():
    stem = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64)).cuda()
    images = torch.randn(8, 3, 66, 66, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            x = stem(images)
            attended = F.scaled_dot_product_attention(x, x, x @ x)
        assert "Attention" in attended.grad_fn.name()
        attended.sum().backward()
        stem.zero_grad()

    step()
    assert measure(step).rise == peak_bytes(step, "cuda") > 0


def test_a_product_keeps_its_stream_busy_for_the_modelled_time():
    """The bound is the model's, and no load on the host can undercut it."""
    size, flops_per_millisecond = 2**13, 50e9
    x = torch.empty(size, size, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        x @ x
        end.record()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) >= 2 * size**3 / flops_per_millisecond
