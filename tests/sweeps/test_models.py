"""Model families from torchvision, timm and transformers, at small sizes with random weights."""

import pytest
import torch
from oracle import NO_LARGER, assert_bytes, assert_identical, measured, same_as_no_grad, snapshot
from torch.utils._pytree import tree_leaves

import memfit

pytestmark = pytest.mark.filterwarnings("ignore")

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3:299
    maxvit_t:224 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32:224
    deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
DETECTORS = """
    fasterrcnn_mobilenet_v3_large_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn
    maskrcnn_resnet50_fpn retinanet_resnet50_fpn ssdlite320_mobilenet_v3_large
"""
TIMM = """
    cait_xxs24_224:224 coat_lite_tiny:224 convmixer_768_32 convnextv2_atto edgenext_xx_small
    efficientformer_l1:224 eva02_tiny_patch14_224:224 fastvit_t8 ghostnet_050 levit_128s:224
    mixer_s32_224:224 mobilevit_xxs nf_regnet_b0 poolformer_s12 pvt_v2_b0 repvgg_a0 resnest14d
    xcit_nano_12_p16_224
"""
ENCODERS = "albert bert deberta-v2 distilbert electra modernbert roberta"
DECODERS = "bloom falcon gemma2 gpt2 gpt_neox llama mamba mistral opt phi3 qwen3"
MIXTURES = "mixtral olmoe qwen2_moe qwen3_moe switch_transformers"
ENCODER_DECODERS = "bart marian pegasus t5"
SMALL = {
    128: "vocab_size decoder_vocab_size",
    64: "hidden_size d_model n_embd embedding_size word_embed_proj_dim pooler_hidden_size",
    96: "intermediate_size hidden_dim ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size",
    16: "head_dim d_kv",
    4: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts num_hidden_layers encoder_layers decoder_layers "
    "num_decoder_layers",
    2: "num_experts_per_tok num_sparse_encoder_layers num_sparse_decoder_layers",
    1: "pad_token_id bos_token_id eos_token_id",
}


def check(build, batch, record_property):
    """Three steps on new data each. All ends up equal, at no more than the plain peak."""

    def step(model, args, kwargs):
        output = model(*args, **kwargs)
        parts = [output.loss] if hasattr(output, "loss") else tree_leaves(output)
        loss = sum(part.square().mean() for part in parts)
        del output, parts
        loss.backward()
        return loss

    histories, peaks = [], []
    for wrap in (lambda model: model, memfit.optimize(budget="min")):
        torch.manual_seed(0)
        model = wrap(build().train())
        losses = [step(model, *batch()) for _ in range(2)]
        loss, peak = measured(step, model, *batch())
        gradients = [parameter.grad for parameter in model.parameters()]
        state = [*losses, loss, gradients, list(model.buffers()), torch.get_rng_state()]
        histories.append(snapshot(state))
        peaks.append(peak)
    record_property("share", peaks[1] / peaks[0])
    assert_identical(*reversed(histories))
    assert_bytes(peaks[1], NO_LARGER * peaks[0], "the peak")


def from_torchvision(case):
    from torchvision import models

    segments = case in models.list_models(models.segmentation)
    options = {"weights_backbone": None} if segments else {"num_classes": 10}
    return models.get_model(case.partition(":")[0], **options)


def from_timm(case):
    import timm

    return timm.create_model(case.partition(":")[0], num_classes=10)


@pytest.mark.sweep(TORCHVISION.split(), 1)
def test_torchvision(case, record_property):
    check(lambda: from_torchvision(case), lambda: images_for(case)(2), record_property)


@pytest.mark.sweep(DETECTORS.split(), 1)
@pytest.mark.slow
def test_detector(case, record_property):
    from torchvision import models

    def batch():
        corners = torch.rand(3, 2) * 40
        target = {
            "boxes": torch.cat([corners, corners + 40], dim=1),
            "labels": torch.ones(3, dtype=torch.int64),
            "masks": torch.randint(2, (3, 96, 96), dtype=torch.uint8),
            "keypoints": torch.cat([corners + 9, torch.ones(3, 1)], 1)[:, None].repeat(1, 17, 1),
        }
        return (list(torch.rand(2, 3, 96, 96)), [target] * 2), {}

    options = {"weights_backbone": None, "num_classes": 2}
    options |= {} if "ssd" in case else {"min_size": 96, "max_size": 96}
    options |= {"box_batch_size_per_image": 8} if "rcnn" in case else {}
    check(lambda: models.get_model(case, **options), batch, record_property)


@pytest.mark.sweep(TIMM.split(), 1)
def test_timm(case, record_property):
    check(lambda: from_timm(case), lambda: images_for(case)(2), record_property)


@pytest.mark.sweep(f"{ENCODERS} {DECODERS} {MIXTURES} {ENCODER_DECODERS}".split(), 4)
def test_transformer(case, record_property):
    def batch():
        arguments = padded_tokens(4)
        return (), arguments | {"labels": arguments["input_ids"]}

    check(lambda: transformer(case), batch, record_property)


def transformer(case):
    import transformers

    usual = transformers.AutoConfig.for_model(case)
    known = usual.to_dict().keys() | usual.attribute_map.keys()
    sizes = {name: size for size, names in SMALL.items() for name in names.split() if name in known}
    config = transformers.AutoConfig.for_model(case, **sizes, decoder_start_token_id=1)
    if config.is_encoder_decoder:
        head = transformers.AutoModelForSeq2SeqLM
    elif case in ENCODERS.split():
        head = transformers.AutoModelForMaskedLM
    else:
        head = transformers.AutoModelForCausalLM
    return head.from_config(config)


def padded_tokens(batch):
    mask = torch.arange(64) < torch.tensor([64, 50, 64, 33] * batch)[:batch, None]
    return {"input_ids": torch.randint(2, 128, (batch, 64)), "attention_mask": mask.long()}


def check_inference(model, batch, record_property):
    """Unsplit, the same bits in no more memory. Split as far as it goes, at two other sizes."""
    # Some start with a head of zeros, which would hide any error.
    for weight in model.eval().parameters():
        weight.data += 0.02 * torch.randn_like(weight) * (not weight.any())
    args, kwargs = batch(2)
    whole = memfit.optimize_inference(model, args, kwargs, split=False)
    plain, peak = same_as_no_grad(model, whole, *args, exactly=True, **kwargs)
    assert_bytes(peak, plain, "the unsplit peak")
    lean = memfit.optimize_inference(model, args, kwargs, budget="min")
    for size in (1, 5):
        args, kwargs = batch(size)
        plain, peak = same_as_no_grad(model, lean, *args, **kwargs)
        assert_bytes(peak, plain, "the peak")
    record_property("share", peak / plain)


def images_for(case):
    side = int(case.partition(":")[2] or 96)
    return lambda batch: ((torch.randn(batch, 3, side, side),), {})


@pytest.mark.sweep(TORCHVISION.split(), 1)
@pytest.mark.slow
def test_torchvision_inference(case, record_property):
    check_inference(from_torchvision(case), images_for(case), record_property)


@pytest.mark.sweep(TIMM.split(), 1)
@pytest.mark.slow
def test_timm_inference(case, record_property):
    check_inference(from_timm(case), images_for(case), record_property)


@pytest.mark.sweep(f"{ENCODERS} gpt2 llama".split(), 1)
def test_transformer_inference(case, record_property):
    options = {} if case in ENCODERS.split() else {"use_cache": False}
    check_inference(transformer(case), lambda n: ((), padded_tokens(n) | options), record_property)
