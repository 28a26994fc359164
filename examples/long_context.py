"""Fine-tune a pretrained language model with LoRA on long sequences, without storing its logits.

    python examples/long_context.py --text book.txt --length 2048 --budget 300MiB

Without --text it reads the language reference that comes with Python. This needs transformers and
peft. SmolLM2 is by Hugging Face, under the Apache 2.0 licence.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
import typer

import memfit


def read(text: Path | None) -> str:
    try:
        return text.read_text(encoding="utf-8-sig") if text else "\n".join(topics.values())
    except UnicodeDecodeError:
        raise SystemExit(f"{text} is not UTF-8. Save it in that encoding.") from None


def main(
    text: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    length: Annotated[int, typer.Option(min=2, help="Tokens in a sequence.")] = 2048,
    budget: str = "min",
    exact: Annotated[bool, typer.Option(help="Keep every bit, and so the logits.")] = False,
    steps: Annotated[int, typer.Option(min=1)] = 10,
) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        optimize = memfit.optimize(budget=budget, exact=exact)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(read(text), verbose=False))
    if len(tokens) < length:
        raise SystemExit(f"The text has only {len(tokens)} tokens. Give a smaller --length.")

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8)).to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    optimize(model)  # all that memfit needs: the loop below is an ordinary one

    sequences = itertools.cycle(tokens.unfold(0, length, length).to(device).split(1))
    for step, sequence in zip(range(1, steps + 1), sequences, strict=False):
        try:
            loss = model(input_ids=sequence, labels=sequence, use_cache=False).loss
        except memfit.BudgetError as error:
            raise SystemExit(str(error)) from None
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    print(repr(memfit.report(model)))


if __name__ == "__main__":
    typer.run(main)
