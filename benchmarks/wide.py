"""Steps whose peak is a few wide tensors: memfit's tiles beside a loss that is chunked by hand.

    python benchmarks/wide.py                  # the four wide workloads
    python benchmarks/wide.py smollm2-lora     # a pretrained model, which is downloaded
    python benchmarks/wide.py vocab-lora --words 320000 --only exact=False --rounds 0

Times are over a plain step's, and taken in turns. Run it with nothing else running. The error is
that of all gradients against a plain step in float64, over their norm.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import peers
import torch
import typer
from meter import MIB, peak_bytes, steady_heap, time_ratios
from workloads import PRETRAINED, WIDE, Workload, build

import memfit

WARM_UP = 3
"""The first call finds what is wide, the second tries larger tiles, the third generates code."""
Variant = Callable[[Workload], Callable[..., Any]]


def optimized(**options: Any) -> Variant:
    return lambda work: memfit.optimize(work.model, **options)


def gradients_of(work: Workload) -> torch.Tensor:
    found = [weight.grad for weight in work.model.parameters() if weight.grad is not None]
    return torch.cat([gradient.flatten().cpu().double() for gradient in found])


def true_gradients(work: Workload) -> torch.Tensor:
    work.model.double()
    work.step(peers.block_checkpoint(work))
    return gradients_of(work)


def print_rows(
    name: str, make: Callable[[], Workload], only: str, rounds: int, device: str
) -> None:
    peaks: dict[str, int] = {}
    variants: dict[str, Variant] = {
        "plain": lambda work: work.model,
        "block checkpoint": peers.block_checkpoint,
        "and chunked loss": peers.chunked_loss,
        "in that memory": lambda w: optimized(budget=peaks["and chunked loss"], exact=False)(w),
        "min": optimized(budget="min"),
        "exact=False": optimized(budget="min", exact=False),
    }
    true, steps, errors = None if only else true_gradients(make()), {}, {}
    for label in [only] if only else variants:
        work = make()
        steps[label] = step = partial(work.step, variants[label](work))
        for _ in range(WARM_UP if label not in list(variants)[:3] else 0):
            step()
        work.clear()
        peaks[label] = peak_bytes(step, device)
        if true is not None:
            errors[label] = f"{(gradients_of(work) - true).norm() / true.norm():.1e}"
    ratios = time_ratios(steps, rounds, device, warm=True) if rounds else {}
    for label in steps:
        time = f"{ratios[label]:.2f}" if ratios else ""
        print(f"| {name} | {label} | {peaks[label] / MIB:.0f} | {time} | {errors.get(label, '')} |")


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    words: Annotated[int | None, typer.Option(help="The vocabulary of vocab-lora.")] = None,
    only: Annotated[str, typer.Option(help="One of the rows, without its error.")] = "",
    rounds: Annotated[int, typer.Option(min=0, help="Timed steps. 0 takes no times.")] = 3,
    device: str = "cpu",
) -> None:
    if unknown := set(names or ()) - WIDE.keys() - PRETRAINED.keys():
        raise typer.BadParameter(
            f"{', '.join(unknown)}: choose from {', '.join(WIDE | PRETRAINED)}"
        )
    torch.set_num_threads(1)
    steady_heap()
    print("| workload | step | peak, MiB | time | error |")
    print("| --- " * 5 + "|")
    for name in names or WIDE:
        make = partial(build, name, device, **({"words": words} if words else {}))
        print_rows(name, make, only, rounds, device)


if __name__ == "__main__":
    typer.run(main)
