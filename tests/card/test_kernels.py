"""Liger's and bitsandbytes' real kernels, in bytes, launches and waits."""

import peers
import pytest
import torch
import transformers
import workloads
from nullcard import measure
from outside import departures

import memfit


def steps(work, count):
    readings = []
    for _ in range(count):
        work.clear()
        readings.append(measure(work.step))
    return readings


@pytest.fixture
def with_liger(monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    source = transformers.models.llama.modeling_llama
    for name in ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb"):
        monkeypatch.setattr(source, name, getattr(source, name))
    monkeypatch.setattr(source.LlamaForCausalLM, "forward", source.LlamaForCausalLM.forward)
    liger.apply_liger_kernel_to_llama()

    def build():
        with torch.device("cuda"):
            model = workloads.llama(1024, 4096, 32000, layers=8).bfloat16().requires_grad_(False)
            model.model.layers[0].input_layernorm.requires_grad_()
            return workloads.language_model(model, 2, 4096)

    return build


@pytest.mark.slow
@pytest.mark.parametrize("is_left_on", [False, True])
def test_liger_fits_checkpointings_memory_and_waits_no_more(with_liger, is_left_on, caplog):
    peers.block_checkpoint(theirs := with_liger())
    checkpointed = steps(theirs, 2)[-1]
    work, left = with_liger(), departures(caplog)
    if is_left_on:
        peers.block_checkpoint(work)
    memfit.optimize(work.model, budget=checkpointed.rise)
    readings = steps(work, 5)
    assert max(reading.rise for reading in readings) <= checkpointed.rise
    assert readings[-1].waits == checkpointed.waits
    assert readings[-1].launches <= 1.05 * checkpointed.launches  # so it takes no checksums
    assert not left()


def test_the_check_of_a_vouched_function_can_be_launched():
    """It asserts on the device from the second step on, and CUDA takes only a short message."""

    @memfit.replayable
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (result := torch.empty_like(x)).data_ptr()  # as a Triton kernel takes it
            return result

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    @memfit.optimize(budget="min")
    def loss(x):
        for _ in range(16):
            x = Doubled.apply(x).sin()
        return x.sum()

    x = torch.ones(2**22, device="cuda", requires_grad=True)
    readings = [measure(lambda: loss(x).backward()) for _ in range(4)]
    assert any(row.form == "recomputed" for row in memfit.report(loss).rows)
    assert readings[-1].waits == 0
