"""QLoRA with bitsandbytes' real kernels: memfit beside gradient checkpointing.

    python benchmarks/qlora.py [--length 1024] [--name HuggingFaceTB/SmolLM2-135M-Instruct]

Exits with an error if any gradient differs from plain PyTorch's in a bit.
"""

from __future__ import annotations

import statistics
import time
from typing import Annotated, Any

import torch
import typer
from meter import MIB, peak_bytes
from torch import Tensor
from workloads import Workload

import memfit


def build(name: str, length: int, device: str, checkpointing: bool) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    torch.manual_seed(0)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=four_bits, device_map=device
    )
    if checkpointing:
        model.gradient_checkpointing_enable()
    adapters = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tokens = torch.randint(model.config.vocab_size, (1, length), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return Workload(get_peft_model(model, adapters).train(), (), lambda out: out.loss, inputs)


def gradients(work: Workload) -> list[Tensor]:
    return [weight.grad for weight in work.model.parameters() if weight.grad is not None]


def seconds(work: Workload) -> float:
    start = time.perf_counter()
    work.step().item()
    return time.perf_counter() - start


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    length: Annotated[int, typer.Option(min=2)] = 512,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    device: str = "cpu",
) -> None:
    torch.set_num_threads(1)
    variants: dict[str, Workload] = {}
    peaks: dict[str, int] = {}

    def add(label: str, checkpointing: bool, **options: Any) -> None:
        work = variants[label] = build(name, length, device, checkpointing)
        if options:
            memfit.optimize(work.model, **options)
        for _ in range(2 if options else 1):
            work.step()
        work.clear()
        peaks[label] = peak_bytes(work.step, device)

    add("plain", False)
    add("checkpointing", True)
    add("memfit in that memory, checkpointing on", True, budget=peaks["checkpointing"])
    add('"min", checkpointing on', True, budget="min")
    add('"min", checkpointing off', False, budget="min")
    table = [{label: seconds(work) for label, work in variants.items()} for _ in range(rounds)]
    expected, differing = gradients(variants["plain"]), []
    for label, work in variants.items():
        ratio = statistics.median(row[label] / row["plain"] for row in table)
        print(f"| {label} | {peaks[label] / MIB:.0f} | {ratio:.2f} |")
        if not all(torch.equal(*pair) for pair in zip(gradients(work), expected, strict=True)):
            differing.append(label)
    if differing:
        raise SystemExit(f"Other gradients than plain PyTorch's: {', '.join(differing)}")


if __name__ == "__main__":
    typer.run(main)
