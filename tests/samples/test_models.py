"""Whole models agree with a loop over single samples."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from one_by_one import close, looped, run, same_as_loop
from peft import LoraConfig, get_peft_model

import memfit

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, **SMALL)
    return transformers.GPT2LMHeadModel(config)


def lora():
    config = transformers.LlamaConfig(
        vocab_size=50, intermediate_size=24, num_key_value_heads=1, **SMALL
    )
    adapters = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(transformers.LlamaForCausalLM(config), adapters)


def bert():
    config = transformers.BertConfig(
        vocab_size=50, intermediate_size=24, max_position_embeddings=8, **SMALL
    )
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("make", [gpt2, lora, bert, t5])
def test_language_models(make):
    def loss(model, ids, mask):
        more = {"decoder_input_ids": ids} if make is t5 else {}
        return F.cross_entropy(model(input_ids=ids, attention_mask=mask, **more).logits.mT, ids)

    mask = torch.ones(4, 4, dtype=torch.long)
    mask[1, -1] = 0
    same_as_loop(make().eval(), torch.randint(50, (4, 4)), mask, loss=loss)


def test_tokens_that_are_sorted_by_expert():
    def loss(model, ids):
        return model(input_ids=ids, labels=ids).loss

    config = transformers.MixtralConfig(
        vocab_size=50, intermediate_size=8, num_key_value_heads=1, num_local_experts=3, **SMALL
    )
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(50, (3, 3))
    close(dict(run(model, [ids], "grad", loss=loss).grad), looped(model, [ids], loss), 1e-3)


VISION = {
    "vit": lambda: torchvision.models.VisionTransformer(16, 8, 2, 2, 16, 24, num_classes=3),
    "swin": lambda: torchvision.models.SwinTransformer(
        [2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=3
    ),
    "densenet": lambda: memfit.models.DenseNet(10, growth_rate=4),
    "lstm": lambda: memfit.models.UnrolledLSTM(48, 8),
}


@pytest.mark.parametrize("name", VISION)
def test_image_models(name):
    model = VISION[name]().eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    same_as_loop(model, torch.randn(3, 3, 16, 16))
