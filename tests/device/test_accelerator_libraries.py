"""Offloaded weights in the hands of transformers, peft and the quantizers."""

import pytest
import torch
from oracle import assert_identical, snapshot

import memfit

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
