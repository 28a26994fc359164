"""Language models with the kernels that people fine-tune with, and checkpointing on or off."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from meter import peak_bytes
from oracle import assert_bytes, assert_identical, random_state, snapshot
from outside import departures, pinned

import memfit
from memfit.ops import trust

pytestmark = pytest.mark.cpu_only("the libraries don't know other devices than their own")
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 6}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


def steps(model, length=256, count=3):
    torch.manual_seed(1)
    history = []
    for _ in range(count):
        tokens = torch.randint(256, (1, length))
        model.zero_grad()
        peak = peak_bytes(lambda x=tokens: model(input_ids=x, labels=x).loss.backward())
        history.append(snapshot([[p.grad for p in model.parameters()], random_state()]))
    return snapshot(history), peak


def with_checkpointing(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)

    def build(reentrant, bits=4):
        torch.manual_seed(0)
        options = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
        config = transformers.BitsAndBytesConfig(**options if bits == 4 else {"load_in_8bit": True})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
        adapters = peft.LoraConfig(
            target_modules="all-linear", lora_dropout=0.05, init_lora_weights=False
        )
        return peft.get_peft_model(with_checkpointing(model, reentrant), adapters).train()

    return build


@pytest.mark.parametrize("reentrant", [None, False, pytest.param(True, marks=pytest.mark.slow)])
def test_qlora_takes_less_than_checkpointing(quantized, reentrant, caplog):
    expected, checkpointed = steps(quantized(bool(reentrant)))
    model, left = memfit.optimize(quantized(reentrant), budget="min"), departures(caplog)
    actual, peak = steps(model)
    assert_identical(actual, expected)
    assert_bytes(peak, 0.9 * checkpointed, "the peak")
    assert not pinned(model)
    assert not [reason for reason in left() if "dispatch mode" not in reason]


@pytest.mark.slow
def test_eight_bits_take_no_more_than_checkpointing(quantized):
    expected, checkpointed = steps(quantized(False, bits=8), count=4)
    actual, peak = steps(memfit.optimize(quantized(False, bits=8), budget="min"), count=4)
    assert_identical(actual, expected)
    assert_bytes(peak, 1.02 * checkpointed, "the peak")


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "qwen3_moe", "gpt2", "t5"])
def test_checkpointed_families(family, reentrant):
    sizes = {
        "gpt2": {"vocab_size": 256, "n_embd": 64, "n_layer": 6, "n_head": 4},
        "t5": {"vocab_size": 256, "d_model": 64, "d_ff": 192, "d_kv": 16, "num_layers": 3},
        "qwen3_moe": SIZES | {"moe_intermediate_size": 48, "num_experts": 8, "head_dim": 16},
    }.get(family, SIZES | {"head_dim": 16})
    auto = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )

    def build():
        torch.manual_seed(0)
        ids = {"decoder_start_token_id": 0, "pad_token_id": 0, "use_cache": False}
        config = transformers.AutoConfig.for_model(family, **sizes | ids)
        return with_checkpointing(auto.from_config(config), reentrant)

    expected, checkpointed = steps(build())
    actual, peak = steps(memfit.optimize(build(), budget="min"))
    assert_identical(actual, expected)
    assert_bytes(peak, checkpointed, "the peak")


def test_ligers_listed_functions_exist_and_its_losses_are_not_among_them():
    ops = pytest.importorskip("liger_kernel.ops")
    names = [
        "RMSNorm",
        "LayerNorm",
        "GroupNorm",
        "SiLUMul",
        "GELUMul",
        "Rope",
        "Qwen2VLMRope",
        "FusedAddRMSNorm",
    ]
    assert all(trust.is_listed(getattr(ops, f"Liger{name}Function")) for name in names)
    assert not trust.is_listed(ops.LigerFusedLinearCrossEntropyFunction)


@pytest.mark.slow
def test_ligers_kernels_give_the_same_bits_under_tritons_interpreter():
    pytest.importorskip("liger_kernel")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", "import test_libraries as t; t.compare_with_liger()"]
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "benchmarks")]
    environment["PYTHONPATH"] = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def compare_with_liger():
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from triton.runtime import interpreter

    def convert(arg, as_usual=interpreter._implicit_cvt):
        if type(arg) is not float:
            return as_usual(arg)
        return tl.tensor(interpreter.TensorHandle(np.float32([arg]), tl.float32), tl.float32)

    # The interpreter has no libdevice, and leaves a kernel's floats as Python's.
    rms_norm.rsqrt, interpreter._implicit_cvt = lambda x: 1 / tl.sqrt(x), convert
    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)

    def build():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 3})
        return transformers.LlamaForCausalLM(config).train()

    expected, _ = steps(build(), length=16)
    model = memfit.optimize(build(), planner=lambda problem: memfit.plan.Plan())
    assert_identical(steps(model, length=16)[0], expected)
    forms = {row.form for row in memfit.report(model).rows if row.op.startswith("Liger")}
    assert "recomputed" in forms
    assert not pinned(model)
