"""Tiles wherever rows are independent: the steps of `row_steps.py`, and an MLP beside chunks.

    python benchmarks/rows.py
    python benchmarks/rows.py CLIP chunks

The error is that of all gradients against float64, over plain PyTorch's.
"""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

import torch
import typer
from meter import MIB, peak_bytes, steady_heap, time_ratios
from row_steps import STEPS, Step, points
from torch.utils.checkpoint import checkpoint

import memfit

WARM_UP = 3
CHUNKS = 16


def made(build: Any, **options: Any) -> Step:
    torch.manual_seed(0)
    return memfit.optimize(build(), **options) if options else build()


def backprop(step: Step) -> torch.Tensor:
    step.zero_grad()
    step().backward()
    return torch.cat([weight.grad.flatten() for weight in step.parameters()])


def steady_peak(step: Step) -> int:
    for _ in range(WARM_UP):
        backprop(step)
    step.zero_grad()
    return peak_bytes(lambda: step().backward())


def print_row(name: str, rounds: int) -> None:
    options = {}, {"budget": "min"}, {"budget": "min", "exact": False}
    steps = [made(STEPS[name], **each) for each in options]
    peaks = [*map(steady_peak, steps)]
    times = time_ratios({str(i): partial(backprop, s) for i, s in enumerate(steps)}, rounds)
    cells = [
        f"{peak / MIB:.1f} at {time:.2f}" for peak, time in zip(peaks, times.values(), strict=True)
    ]
    true = backprop(made(STEPS[name]).double())
    plain, tiled = ((backprop(step) - true).norm() for step in (steps[0], steps[2]))
    print(f"| {name} | {' | '.join(cells)} | {tiled / plain:.2f} |", flush=True)


def print_chunks(rounds: int) -> None:
    def loss_of_part(step: Step, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(lambda x: step.net(x).square().sum(), x, use_reentrant=False)

    by_hand = made(points)
    by_hand.loss = lambda s: sum(loss_of_part(s, x) for x in s.x.chunk(CHUNKS))
    ours = made(points, budget=(budget := steady_peak(by_hand)), exact=False)
    peak = steady_peak(ours)
    ratios = time_ratios(
        {"hand": partial(backprop, by_hand), "ours": partial(backprop, ours)}, rounds
    )
    print(
        f"\nThe MLP in {CHUNKS} checkpointed chunks takes {budget / MIB:.1f} MiB. In that, memfit",
        f"takes {peak / MIB:.1f} MiB and {ratios['ours']:.2f} of their time.",
    )


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
) -> None:
    torch.set_num_threads(1)
    steady_heap()
    print("| step | plain | min | min, `exact=False` | error |\n" + "| --- " * 5 + "|")
    for name in names or (*STEPS, "chunks"):
        print_chunks(3 * rounds) if name == "chunks" else print_row(name, rounds)


if __name__ == "__main__":
    typer.run(main)
