"""How planning and memory grow with the model, and how often varying sizes cause a search.

python benchmarks/scaling.py
"""

from __future__ import annotations

import time
import tracemalloc

import torch
from meter import MIB, peak_bytes
from torch import nn
from workloads import Workload, build, classifier

import memfit


def long_tape(steps: int) -> tuple[float, int]:
    """The seconds that planning adds to a first step, and the bytes of a later call's tape."""
    work = build("lstm", batch=64, steps=steps)
    memfit.optimize(work.model, budget=0.3)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work.step()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    output = work.model(*work.args)
    tape_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del output
    return times[0] - times[1], tape_bytes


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


def main() -> None:
    torch.set_num_threads(1)
    (short_seconds, short_bytes), (seconds, tape_bytes) = long_tape(128), long_tape(1280)
    print(f"lstm, 10 times the steps: planning x{seconds / short_seconds:.1f}", end=", ")
    print(f"tape x{tape_bytes / short_bytes:.1f} ({tape_bytes / MIB:.0f} MiB)")
    depths, lengths = (52, 100, 196), (16, 64, 256)
    nets = (classifier(memfit.models.DenseNet(depth), 8, 32, classes=10) for depth in depths)
    print(f"DenseNet-BC of depth {depths}: {', '.join(map(least_mib, nets))} MiB")
    print(f"chain of length {lengths}: {', '.join(least_mib(chain(n)) for n in lengths)} MiB")
    print(f"gpt2, 50 random lengths: {searches_for_random_lengths(50, '100MiB')} searches")


if __name__ == "__main__":
    main()
