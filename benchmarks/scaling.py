"""How long a first step takes, and how planning and memory grow with the model.

    python benchmarks/scaling.py                              # all
    python benchmarks/scaling.py gpt2 tiny-lstm --no-growth   # the first steps of these

Each first step runs in a fresh process on one thread. It counts `optimize` too, and is given in
seconds beyond three plain steps. The aim is at most 3, or 10 with an empty cache of compiled code.
"""

from __future__ import annotations

import multiprocessing
import os
import platform
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from meter import MIB, peak_bytes, peak_resident_bytes, steady_heap
from torch import nn
from workloads import LAUNCH_BOUND, WORKLOADS, Workload, build, classifier

import memfit

BUDGETS = {"default": None, "share": 0.7, "bytes": "bytes", "min": "min"}


def in_a_fresh_process(cache: str, function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache),
        ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool,
    ):
        return pool.submit(function, *args).result()


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def first_step_seconds(work: Workload, **settings: Any) -> float:
    return seconds(lambda: work.step(memfit.optimize(work.model, strict=False, **settings)))


def plain_and_first_step(name: str, budget: Any) -> tuple[float, float]:
    if platform.libc_ver()[0] == "glibc":
        steady_heap()
    work = build(name)
    if budget == "bytes":
        budget = peak_bytes(work.step) // 2
    else:
        work.step()
    return seconds(work.step), first_step_seconds(work, budget=budget)


def print_first_steps(cache: str, names: list[str]) -> None:
    print(f"| workload | plain step | default, empty cache | {' | '.join(BUDGETS)} |")
    print("| --- " * (len(BUDGETS) + 3) + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as empty:
            runs = [in_a_fresh_process(empty, plain_and_first_step, name, None)]
        runs += [in_a_fresh_process(cache, plain_and_first_step, name, b) for b in BUDGETS.values()]
        cells = " | ".join(f"{first - 3 * plain:+.1f}" for plain, first in runs)
        print(f"| {name} | {min(plain for plain, _ in runs):.2f} | {cells} |", flush=True)


def long_tape(steps: int) -> tuple[float, int, int]:
    """A first step's seconds and resident bytes, and the bytes of a later call's tape."""
    work, times = build("lstm", batch=8, steps=steps, width=64), []
    resident = peak_resident_bytes(
        lambda: times.append(first_step_seconds(work, budget=0.3, max_slowdown=100))
    )
    work.step()
    tracemalloc.start()
    output = work.model(*work.args)
    tape_bytes = tracemalloc.get_traced_memory()[0]
    del output
    return times[0], resident, tape_bytes


def least_mib(work: Workload) -> str:
    """The least peak, less the gradients of the parameters."""
    memfit.optimize(work.model, budget="min")
    peak = peak_bytes(work.step) - sum(parameter.nbytes for parameter in work.model.parameters())
    return f"{peak / MIB:.1f}"


def chain(length: int) -> Workload:
    layers = (layer for _ in range(length) for layer in (nn.Linear(64, 64), nn.Tanh()))
    return Workload(nn.Sequential(*layers), (torch.randn(4096, 64),), torch.sum)


def searches_for_random_lengths(batches: int, budget: str) -> int:
    model = memfit.optimize(build("gpt2").model, budget=budget)
    for length in torch.randint(64, 513, (batches,)).tolist():
        tokens = torch.randint(model.config.vocab_size, (1, length))
        model.zero_grad()
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return memfit.report(model).plans_made


def print_growth(cache: str) -> None:
    short, long = (in_a_fresh_process(cache, long_tape, steps) for steps in (128, 1280))
    first, resident, tape = (more / less for less, more in zip(short, long, strict=True))
    print(f"lstm, 10 times the ops: first step x{first:.1f} ({long[0]:.1f} s)", end=", ")
    print(f"its memory x{resident:.1f} ({long[1] / MIB:.0f} MiB)", end=", ")
    print(f"tape x{tape:.1f} ({long[2] / MIB:.0f} MiB)", flush=True)
    depths, lengths = (52, 100, 196), (16, 64, 256)
    nets = (classifier(memfit.models.DenseNet(depth), 8, 32, classes=10) for depth in depths)
    print(f"DenseNet-BC of depth {depths}: {', '.join(map(least_mib, nets))} MiB")
    print(f"chain of length {lengths}: {', '.join(least_mib(chain(n)) for n in lengths)} MiB")
    print(f"gpt2, 50 random lengths: {searches_for_random_lengths(50, '100MiB')} searches")


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads. Default: all.")] = None,
    first_steps: bool = True,
    growth: bool = True,
) -> None:
    known = [*WORKLOADS, *LAUNCH_BOUND]
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        in_a_fresh_process(cache, plain_and_first_step, "tiny-lstm", None)  # fills the cache
        if first_steps:
            print_first_steps(cache, names or known)
        if growth:
            print_growth(cache)


if __name__ == "__main__":
    typer.run(main)
