"""Offloaded weights in the hands of transformers, peft and the quantizers."""

import pytest
import torch
from oracle import assert_identical, forms, snapshot

import memfit
from memfit.runtime.native.delegate import Delegate

pytestmark = [pytest.mark.accelerator_only, pytest.mark.filterwarnings("ignore")]
transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
WORDS = torch.arange(3, 35, device="cpu").view(2, 16)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)


def placed(model, device, offloads):
    if not offloads:
        return model.to(device)
    before = torch.accelerator.memory_allocated()
    memfit.offload_weights(model, device)
    on_device = torch.accelerator.memory_allocated() - before
    assert on_device < 0.4 * sum(weight.nbytes for weight in model.parameters())
    return memfit.optimize(model, budget="8MiB", max_slowdown=100)


def gradients_of(model, *args, **kwargs):
    seen = []
    for _ in range(3):
        model.zero_grad()
        output = model(*args, **kwargs)
        getattr(output, "loss", output).sum().backward()
        seen.append([p.grad.cpu() for p in model.parameters() if p.grad is not None])
    return seen


def test_training_generating_merging_and_saving(device, tmp_path):
    def run(offloads):
        torch.manual_seed(0)
        model, words = placed(llama(), device, offloads), WORDS.to(device)
        model.gradient_checkpointing_enable()
        seen = gradients_of(model.train(), input_ids=words, labels=words)
        seen.append(model.eval().generate(input_ids=words, max_new_tokens=3, do_sample=False).cpu())
        model.merge_and_unload().save_pretrained(folder := tmp_path / str(offloads))
        return snapshot([*seen, transformers.LlamaForCausalLM.from_pretrained(folder).state_dict()])

    assert_identical(run(True), run(False))


def quantized_by_bitsandbytes(device):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layers = [bitsandbytes.nn.Linear4bit(2048, 2048, device=device) for _ in range(3)]
    return torch.nn.Sequential(torch.nn.LayerNorm(2048), *layers)


@pytest.mark.needs_follower
def test_quantized_products_are_followed_with_no_python_and_under_each_calls_autocast(
    device, monkeypatch
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    delegated, run_custom_op = [], Delegate._run_custom_op
    monkeypatch.setattr(
        Delegate, "_run_custom_op", lambda *args: delegated.append(1) or run_custom_op(*args)
    )

    def run(optimizes):
        torch.manual_seed(0)
        layers = [
            bitsandbytes.nn.Linear4bit(256, 256, False, torch.float32, device=device)
            for _ in range(6)
        ]
        blocks = [torch.nn.Sequential(layer, torch.nn.GELU()) for layer in layers]
        model = torch.nn.Sequential(torch.nn.LayerNorm(256), *blocks).to(device)
        if optimizes:
            memfit.optimize(model, budget="min", max_slowdown=100)
        seen, counts = [], []
        for rows, casts in [(512, 0)] * 3 + [(500, 0)] + [(512, 1)] * 3 + [(512, 0)]:
            delegated.clear()
            with torch.autocast(device.type, torch.bfloat16, enabled=bool(casts)):
                output = model(torch.randn(rows, 256).to(device))
            seen.append(torch.autograd.grad(output.float().square().sum(), model[0].weight))
            counts.append(len(delegated))
        return snapshot(seen), counts, model

    (actual, counts, model), (expected, *_) = run(True), run(False)
    assert_identical(actual, expected)
    assert forms(model)["recomputed"] >= 3
    assert counts[2] == counts[3] == counts[6] == 0


def quantized_by_torchao(device):
    quantization = pytest.importorskip("torchao.quantization")
    layers = [torch.nn.Linear(2048, 2048).requires_grad_(False) for _ in range(3)]
    model = torch.nn.Sequential(torch.nn.LayerNorm(2048), *layers)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("build", [quantized_by_bitsandbytes, quantized_by_torchao])
def test_quantized_weights(build, device):
    def run(offloads):
        torch.manual_seed(0)
        before, model = torch.accelerator.memory_allocated(), build(device)
        model = memfit.offload_weights(model, device) if offloads else model.to(device)
        taken = torch.accelerator.memory_allocated() - before
        if offloads:
            memfit.optimize(model, budget="min", max_slowdown=100)
        kinds = [type(layer.weight).__name__ for layer in model]
        return snapshot([gradients_of(model, torch.randn(8, 2048).to(device)), kinds]), taken

    (actual, little), (expected, much) = run(True), run(False)
    assert_identical(actual, expected)
    assert little < 0.3 * much
