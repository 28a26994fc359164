"""What a language model's steps cost if each batch has a new length, as with real text.

    python benchmarks/lengths.py                 # time and peaks
    python benchmarks/lengths.py --shapes 300    # resident memory

Each way of training takes one step at 300 tokens, then one at each of some random lengths from 96
to 512, and then one at each of those again.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from meter import MIB, peak_bytes, steady_heap
from peers import block_checkpoint
from workloads import Workload, build, language_model

import memfit

FIRST, SHORTEST, LONGEST = 300, 96, 512


class Trainer:
    def __init__(self, options: argparse.Namespace, prepare: Callable[[Workload], object]) -> None:
        self.options, work = options, build(options.workload, options.device)
        self.model = work.model
        prepare(work)

    def at(self, length: int) -> Workload:
        with torch.device(self.options.device):
            work = language_model(self.model, self.options.batch, length)
        work.clear()
        return work

    def seconds(self, length: int) -> float:
        work, on_host = self.at(length), self.options.device == "cpu"
        clock = time.process_time if on_host else time.perf_counter
        start = clock()
        work.step().item()
        return clock() - start

    def peak(self, length: int) -> int:
        return peak_bytes(self.at(length).step, self.options.device)


def optimizing(budget: float | None) -> Callable[[Workload], object]:
    return lambda work: memfit.optimize(work.model, budget=budget)


def print_times(trainers: dict[str, Trainer], lengths: list[int]) -> None:
    """The trainers take turns, so that drift cancels. The first is plain PyTorch."""
    next(iter(trainers.values())).seconds(LONGEST)  # so that the heap has grown
    for trainer in trainers.values():
        trainer.seconds(FIRST)
    unseen, again = (dict.fromkeys(trainers, 0.0) for _ in range(2))
    for totals in (unseen, again):
        for length in lengths:
            for name, trainer in trainers.items():
                totals[name] += trainer.seconds(length)
    print(
        "| | unseen over again | unseen over plain | again over plain |\n| --- | --- | --- | --- |"
    )
    for name in trainers:
        ratios = (
            unseen[name] / again[name],
            unseen[name] / unseen["plain"],
            again[name] / again["plain"],
        )
        print(f"| {name} |", *(f"{ratio:.2f} |" for ratio in ratios))


def print_resident(trainer: Trainer, name: str, count: int) -> None:
    def resident() -> str:
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        return f"{int(Path('/proc/self/statm').read_text().split()[1]) * 4096 / MIB:.0f}"

    readings = []
    for done, length in enumerate([FIRST, *random_lengths(count)]):
        trainer.seconds(length)
        readings += [resident()] if done % 50 == 0 else []
    print(f"{name}: resident MiB after each 50 shapes:", *readings)


def random_lengths(count: int) -> list[int]:
    return random.Random(0).sample([n for n in range(SHORTEST, LONGEST + 1) if n != FIRST], count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", default="llama-lora", choices=["llama-lora", "gpt2"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lengths", type=int, default=12, help="how many are timed")
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("--shapes", type=int, help="watch resident memory over so many instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    plain, lengths = Trainer(options, lambda work: None), random_lengths(options.lengths)
    nbytes = int(options.share * plain.peak(LONGEST))
    budgets = {"no budget": None, f"{options.share:.0%}": options.share}
    budgets[f"{nbytes / MIB:.0f} MiB"] = nbytes
    ways = {"plain": lambda work: None, "block checkpointing": block_checkpoint}
    ways |= {f"memfit, {name}": optimizing(budget) for name, budget in budgets.items()}
    if options.shapes:
        for name, prepare in ways.items():
            print_resident(Trainer(options, prepare), name, options.shapes)
        return
    steady_heap()
    print_times({name: Trainer(options, prepare) for name, prepare in ways.items()}, lengths)
    plain_peaks = {length: plain.peak(length) for length in [FIRST, *lengths]}
    for name, budget in list(budgets.items())[1:]:
        trainer = Trainer(options, optimizing(budget))
        limits = {n: budget if budget > 1 else budget * peak for n, peak in plain_peaks.items()}
        loads = [trainer.peak(length) / limit for length, limit in limits.items()]
        print(f"{name}: peaks are {min(loads):.3f} to {max(loads):.3f} of the budget")


if __name__ == "__main__":
    main()
