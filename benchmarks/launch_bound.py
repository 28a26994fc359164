"""Steps that are all Python and dispatch: block checkpointing, and memfit within its peak.

    python benchmarks/launch_bound.py              # all four
    python benchmarks/launch_bound.py tiny-gpt2

Times are over a plain step's, and taken in turns. Run it with nothing else running.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated

import peers
import torch
import typer
from meter import peak_bytes, time_ratios
from workloads import LAUNCH_BOUND, Workload, build

import memfit

WARM_STEPS = 4


def warm_peak(work: Workload, step: Callable[[], object], device: str) -> int:
    for _ in range(WARM_STEPS):
        step()
    work.clear()
    return peak_bytes(step, device)


def row(name: str, device: str, rounds: int) -> str:
    plain, block, ours = (build(name, device) for _ in range(3))
    checkpointed = partial(block.step, peers.block_checkpoint(block))
    peaks = [warm_peak(plain, plain.step, device), warm_peak(block, checkpointed, device)]
    memfit.optimize(ours.model, budget=peaks[1], strict=False)
    peaks.append(warm_peak(ours, ours.step, device))
    steps = {"plain": plain.step, "block": checkpointed, "memfit": ours.step}
    ratios = time_ratios(steps, rounds, device, warm=True)
    cells = [f"{peak / 1024:.0f}" for peak in peaks]
    cells += [f"{ratios['block']:.2f}", f"{ratios['memfit']:.2f}"]
    return f"| {name} | {' | '.join(cells)} | {memfit.report(ours.model).slowdown:.2f} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads. Default: all.")] = None,
    device: str = "cpu",
    rounds: Annotated[int, typer.Option(min=1)] = 21,
) -> None:
    if unknown := set(names or ()) - set(LAUNCH_BOUND):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(LAUNCH_BOUND)}")
    torch.set_num_threads(1)
    print("| workload | plain KiB | block KiB | memfit KiB | block time | memfit time | estimate |")
    print("| --- " * 7 + "|")
    for name in names or LAUNCH_BOUND:
        print(row(name, device, rounds), flush=True)


if __name__ == "__main__":
    typer.run(main)
