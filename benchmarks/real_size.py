"""Training steps at the sizes that fill a real card, run on the null card: memfit beside its peers.

    python benchmarks/real_size.py             # all of `JOBS`
    python benchmarks/real_size.py resnet50

Bytes are those of torch's CUDA allocator. The host's time is real and the card's is modelled, so
run it with nothing else running. Memory and time are over a plain step's.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import nullcard
import peers
import torch
import torch.nn.functional as F
import typer
import workloads
from nullcard import Reading
from workloads import Workload

import memfit

GIB = 2**30
CARD_GIB = 400
"""So that all variants of a job fit beside a plain step."""
LLAMAS = {
    "1b": {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
    },
    "3b": {
        "num_hidden_layers": 28,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
    },
    "8b": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}


def llama(size: str, batch: int, length: int, lora: bool = True, liger: bool = False) -> Workload:
    """Llama 3's shapes in bfloat16. With `liger`, Liger-Kernel's Triton kernels and fused loss."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_attention_heads=24 if size == "3b" else 32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=2**17,
        **LLAMAS[size],
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        # This also patches transformers, for the rest of the process.
        apply_liger_kernel_to_llama(model=model)
    if lora:
        adapters = LoraConfig(r=16, target_modules="all-linear")
        model = get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return workloads.language_model(model, batch, length)


def qlora(size: str, batch: int, length: int) -> Workload:
    """The same with bitsandbytes' 4-bit layers, from weights that are made up."""
    import bitsandbytes
    from peft import LoraConfig, get_peft_model

    model = llama(size, batch, length, lora=False).model
    for parent in list(model.model.layers.modules()):
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                shape = layer.in_features, layer.out_features
                packed = bitsandbytes.nn.Linear4bit(*shape, False, torch.bfloat16, quant_type="nf4")
                packed.weight.data = layer.weight.data
                setattr(parent, name, packed.to("cuda"))
    model.is_loaded_in_4bit = True
    adapters = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return workloads.language_model(model, batch, length)


def sdxl_lora(batch: int = 2) -> Workload:
    """Stable Diffusion XL's U-Net at 1024 pixels. Its many small ops keep the host busy."""
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    model = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    ).requires_grad_(False)
    model.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    latents = torch.randn(batch, 4, 128, 128)
    text = torch.randn(batch, 77, 2048)
    args = (latents.bfloat16(), torch.ones(batch), text.bfloat16())
    return Workload(model.bfloat16(), args, lambda out: F.mse_loss(out.sample.float(), latents))


def in_autocast(work: Workload) -> Workload:
    """Around the model alone, as Accelerate puts it."""
    work.model.forward = torch.autocast("cuda", torch.bfloat16)(work.model.forward)
    return work


def vit_base(batch: int = 256) -> Workload:
    import timm

    return in_autocast(workloads.classifier(timm.create_model("vit_base_patch16_224"), batch, 224))


def unet(side: int = 2048) -> Workload:
    model = workloads.UNet((64, 128, 256, 512, 1024))
    labels = torch.randint(2, (1, side, side))
    images = torch.randn(1, 3, side, side)
    return in_autocast(Workload(model, (images,), lambda out: F.cross_entropy(out.float(), labels)))


JOBS: dict[str, Callable[[], Workload]] = {
    "llama-8b-lora": partial(llama, "8b", 1, 4096),
    "llama-1b-full": partial(llama, "1b", 4, 2048, lora=False),
    "llama-1b-short": partial(llama, "1b", 2, 512),
    "sdxl-lora": sdxl_lora,
    "resnet50": lambda: in_autocast(workloads.vision("resnet50", 256)),
    "vit-base": vit_base,
    "unet-2048": unet,
}
ON_REQUEST: dict[str, Callable[[], Workload]] = {
    "llama-8b-long": partial(llama, "8b", 1, 16384),
    "llama-8b-liger": partial(llama, "8b", 1, 4096, liger=True),
    "llama-8b-qlora": partial(qlora, "8b", 1, 4096),
}


def build(name: str) -> Workload:
    with torch.device("cuda"):
        return (JOBS | ON_REQUEST)[name]()


class Variant:
    """One way to run a job, on a model of its own."""

    def __init__(
        self, work: Workload, call: Callable[..., Any] | None = None, warm: int = 1
    ) -> None:
        self._work, self._call = work, call
        self.first = self.step()
        self.rise = [self.step() for _ in range(warm)][-1].rise

    def step(self) -> Reading:
        self._work.clear()
        return nullcard.measure(partial(self._work.step, self._call))


def variants_of(name: str, quick: bool) -> dict[str, Variant]:
    variants = {"plain": Variant(build(name))}

    def add_peer(label: str, prepare: Callable[[Workload], Callable[..., Any]]) -> int:
        work = build(name)
        variants[label] = Variant(work, prepare(work))
        return variants[label].rise

    def add_memfit(label: str, **options: Any) -> None:
        work = build(name)
        memfit.optimize(work.model, **options)
        try:
            variants[label] = Variant(work, warm=3)
        except memfit.BudgetError as error:
            print(f"  {label:28} refused below {error.minimum_bytes / GIB:.2f} GiB", flush=True)

    checkpointed = add_peer("block checkpoint", peers.block_checkpoint)
    add_memfit("memfit")
    add_memfit("memfit in that memory", budget=checkpointed)
    if not quick:
        add_memfit("memfit at its least", budget="min")
    # Liger's loss is in chunks already.
    if name.startswith("llama") and "liger" not in name and not quick:
        chunked = add_peer("and a chunked loss", partial(peers.chunked_loss, rows=512))
        add_memfit("exact=False in that memory", budget=chunked, exact=False)
    return variants


def compare(name: str, rounds: int, quick: bool) -> None:
    """The variants take turns, so that changes in the host's pace cancel."""
    print(name, flush=True)
    variants = variants_of(name, quick)
    table = [{label: each.step() for label, each in variants.items()} for _ in range(rounds)]
    for label, variant in variants.items():
        rise, first = max(row[label].rise for row in table), variant.first
        share = rise / variants["plain"].rise
        ratio = statistics.median(row[label].seconds / row["plain"].seconds for row in table)
        print(
            f"  {label:28} {rise / GIB:6.2f} GiB, {share:.3f} at {ratio:.2f};",
            f"first step {first.seconds:5.1f} s, {first.rise / GIB:.2f} GiB,",
            f"{first.launches} launches",
            flush=True,
        )


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Jobs.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    quick: Annotated[
        bool, typer.Option(help="Only the default, and checkpointing's memory.")
    ] = False,
) -> None:
    known = JOBS | ON_REQUEST
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    if not nullcard.IS_ACTIVE:
        nullcard.restart_on_the_card(sys.argv)
    for name in names or JOBS:
        with nullcard.card(CARD_GIB):
            compare(name, rounds, quick)


if __name__ == "__main__":
    typer.run(main)
