"""The host's memory, on the null card: memfit beside checkpoints, offloaded or not.

    python benchmarks/offload.py                  # all of `JOBS`, and the small card
    python benchmarks/offload.py small-card

The card and its link are modelled: see `real_size.py`. Pinned memory there takes no RAM.
"""

from __future__ import annotations

import statistics
import sys
from functools import partial
from typing import Annotated, Any

import nullcard
import peers
import torch
import typer
from real_size import CARD_GIB, GIB, Variant, build, llama
from workloads import Workload

import memfit

JOBS = "llama-8b-lora", "sdxl-lora", "vit-base", "unet-2048"
SMALL_CARD, SMALL_GIB = "small-card", 3.5
HOST_MEMORY = "12GiB"
"""Given, so that the figures don't depend on this machine's RAM."""


def activations(name: str, rounds: int) -> None:
    is_language = name.startswith("llama")
    peer = partial(peers.chunked_loss, rows=512) if is_language else peers.block_checkpoint
    variants = {"plain": Variant(build(name))}
    for label, wrap in (("checkpoints", lambda call: call), ("offloaded", peers.offloaded)):
        work = build(name)
        variants[label] = Variant(work, wrap(peer(work)))
        work, budget = build(name), variants[label].rise
        options = {"exact": not is_language, "offload": True, "host_memory": HOST_MEMORY}
        memfit.optimize(work.model, budget=budget, **options)
        try:
            variants[f"memfit in the memory of {label}"] = Variant(work, warm=3)
        except memfit.BudgetError as error:
            print(f"  memfit refuses {label}' memory: {error.minimum_bytes / GIB:.2f} GiB")
    table = [{label: each.step() for label, each in variants.items()} for _ in range(rounds)]
    for label in variants:
        rise, sent = max(row[label].rise for row in table), table[-1][label].downloaded
        ratio = statistics.median(row[label].seconds / row["plain"].seconds for row in table)
        print(f"  {label:36} {rise / GIB:6.2f} GiB at {ratio:.2f}, sends {sent / GIB:.1f} GiB")


def train(work: Workload, call: Any, rounds: int) -> tuple[int, float]:
    """The highest peak of all steps with AdamW, and the seconds of the later ones."""
    optimizer = torch.optim.AdamW([p for p in work.model.parameters() if p.requires_grad])

    def step() -> None:
        work.step(call)
        optimizer.step()
        optimizer.zero_grad()

    readings = [nullcard.measure(step) for _ in range(4 + rounds)]
    return max(r.peak for r in readings), statistics.median(r.seconds for r in readings[4:])


def weights(rounds: int) -> None:
    """Llama-3B with LoRA, whose weights alone take 6 GiB."""

    def new_job() -> Workload:
        with torch.device("cuda"):
            return llama("3b", 1, 4096)

    work = new_job()
    peak, usual = train(work, peers.chunked_loss(work, rows=512), rounds)
    print(f"  {'checkpoints, on a large card':36} {peak / GIB:6.2f} GiB at 1.00")
    for options in ({}, {"offload": True, "host_memory": HOST_MEMORY}):
        del work
        work = new_job()
        memfit.offload_weights(work.model, "cuda")
        with nullcard.card(SMALL_GIB):
            memfit.optimize(work.model, memory=f"{SMALL_GIB}GiB", exact=False, **options)
            peak, seconds = train(work, None, rounds)
        label = "offload_weights" + (", offload=True" if options else "")
        print(f"  {label:36} {peak / GIB:6.2f} GiB at {seconds / usual:.2f}")


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Jobs of real_size.py.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    if not nullcard.IS_ACTIVE:
        nullcard.restart_on_the_card(sys.argv)
    for name in names or (SMALL_CARD, *JOBS):
        print(name, flush=True)
        with nullcard.card(CARD_GIB):
            weights(rounds) if name == SMALL_CARD else activations(name, rounds)


if __name__ == "__main__":
    typer.run(main)
