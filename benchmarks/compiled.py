"""memfit under `torch.compile` with Inductor, beside the compiler's own ways to save memory.

    python benchmarks/compiled.py                 # four workloads: memory, time and accuracy
    python benchmarks/compiled.py unet --cold     # the seconds of one's first step instead

Run it with nothing else running. docs/compile.md has the method.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import peers
import torch
import typer
from meter import peak_bytes, steady_heap, time_ratios
from torch._inductor.utils import fresh_cache
from workloads import Workload, build

import memfit

USUAL = ["resnet50", "vit-small", "gpt2", "llama-lora"]
Prepare = Callable[[Workload], Callable[..., Any]]


def plainly_compiled(work: Workload) -> Callable[..., Any]:
    """With the default options, Dynamo would hand its code to the peer that has a budget."""
    return torch.compile(work.model, dynamic=False)


def ours(budget: int | float, work: Workload) -> Callable[..., Any]:
    return torch.compile(memfit.optimize(work.model, budget=budget))


def dropouts_of(work: Workload) -> list[torch.nn.Dropout]:
    return [each for each in work.model.modules() if isinstance(each, torch.nn.Dropout) and each.p]


def without_dropout(work: Workload) -> Workload:
    """Inductor draws other masks than eager float64 would."""
    for dropout in dropouts_of(work):
        dropout.p = 0.0
    return work


def gradients_of(work: Workload) -> torch.Tensor:
    found = [p.grad.double().flatten() for p in work.model.parameters() if p.grad is not None]
    return torch.cat(found)


def exact_gradients(work: Workload) -> torch.Tensor:
    work.model.double()
    work.args = tuple(arg.double() if arg.is_floating_point() else arg for arg in work.args)
    work.step()
    return gradients_of(work)


def measure(name: str, device: str, rounds: int) -> None:
    steps: dict[str, Callable[[], object]] = {}
    peaks: dict[str, int] = {}
    errors: dict[str, str] = {}
    exact = exact_gradients(without_dropout(build(name, device)))

    def run(work: Workload, prepare: Prepare) -> tuple[Callable[[], object], int, str]:
        step = partial(work.step, prepare(work))
        step()
        work.clear()
        peak = peak_bytes(step, device)
        error = (gradients_of(work) - exact).norm() / exact.norm()
        work.clear()
        return step, peak, "" if dropouts_of(work) else f", error {error:.1e}"

    def add(label: str, prepare: Prepare, checks_accuracy: bool = False) -> None:
        steps[label], peaks[label], errors[label] = run(build(name, device), prepare)
        if checks_accuracy and not errors[label]:
            errors[label] = run(without_dropout(build(name, device)), prepare)[2]

    add("plain", lambda work: work.model)
    add("torch.compile", plainly_compiled, checks_accuracy=True)
    add("compiled checkpoint", peers.compiled_checkpoint)
    add("its budget at 0.3", partial(peers.compiled, share=0.3))
    budgets = {
        "memfit at 0.5": peaks["plain"] // 2,
        "memfit at 0.35": int(0.35 * peaks["plain"]),
        "memfit at checkpoint's": peaks["compiled checkpoint"],
        "memfit at its budget's": peaks["its budget at 0.3"],
    }
    for label, budget in budgets.items():
        add(label, partial(ours, budget), checks_accuracy=label == "memfit at 0.35")
    for label, ratio in time_ratios(steps, rounds, device, warm=True).items():
        used = f", {peaks[label] / budgets[label]:.3f} of the budget" if label in budgets else ""
        share = peaks[label] / peaks["plain"]
        print(f"  {label:26}{share:.3f} at {ratio:.2f}{errors[label]}{used}", flush=True)


def first_steps(name: str, device: str) -> None:
    """Processor seconds, the C++ compiler's included, with nothing in Inductor's caches."""
    seconds = {}
    for label, prepare in ("torch.compile", plainly_compiled), ("memfit", partial(ours, 0.5)):
        torch.compiler.reset()
        with fresh_cache():
            torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))  # probes the tools
            call = prepare(work := build(name, device))
            start = sum(os.times()[:4])
            work.step(call)
            seconds[label] = sum(os.times()[:4]) - start
        ratio = seconds[label] / seconds["torch.compile"]
        print(f"  {label:26}{seconds[label]:.0f} s, {ratio:.2f}", flush=True)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(USUAL)}.")] = None,
    device: str = "cpu",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    cold: Annotated[bool, typer.Option(help="Time the first step, with empty caches.")] = False,
) -> None:
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        steady_heap()
    for name in names or USUAL:
        print(name, flush=True)
        first_steps(name, device) if cold else measure(name, device, rounds)
        torch.compiler.reset()


if __name__ == "__main__":
    typer.run(main)
