"""memfit under `torch.compile` with Inductor, beside the compiler's own ways to save memory.

    python benchmarks/compiled.py                 # four workloads: memory, time and accuracy
    python benchmarks/compiled.py unet --cold     # the seconds of one's first step instead

Run it with nothing else running. docs/compile.md has the method. The figures go to
docs/curve.compiled.json, and into the plot of `curve.py`.
"""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import figures
import peers
import torch
import typer
from meter import hardware, peak_bytes, steady_heap, time_ratios
from torch._inductor.utils import fresh_cache
from workloads import Workload, build

import memfit

USUAL = ["resnet50", "vit-small", "gpt2", "llama-lora"]
Prepare = Callable[[Workload], Callable[..., Any]]


def plainly_compiled(work: Workload) -> Callable[..., Any]:
    """With the default options, Dynamo would hand its code to the peer that has a budget."""
    return torch.compile(work.model, dynamic=False)


def ours(budget: float, work: Workload) -> Callable[..., Any]:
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


def measure(
    make: Callable[[], Workload], device: str, rounds: int, with_errors: bool = False
) -> dict[str, dict[str, float]]:
    steps: dict[str, Callable[[], object]] = {}
    points: dict[str, dict[str, float]] = {}
    exact = exact_gradients(without_dropout(make())) if with_errors else None

    def error_of(work: Workload) -> float:
        return float((gradients_of(work) - exact).norm() / exact.norm())

    def add(label: str, prepare: Prepare) -> int:
        work = make()
        step = steps[label] = partial(work.step, prepare(work))
        step()
        work.clear()
        points[label] = {"bytes": (peak := peak_bytes(step, device))}
        if with_errors and not dropouts_of(work):
            points[label]["error"] = error_of(work)
        work.clear()
        return peak

    plain = add("plain", lambda work: work.model)
    add("torch.compile", plainly_compiled)
    budgets = {
        "memfit at 0.5": 0.5,
        "memfit at 0.35": 0.35,
        "memfit at checkpoint's": add("compiled checkpoint", peers.compiled_checkpoint),
        "memfit at its budget's": add("its budget at 0.3", partial(peers.compiled, share=0.3)),
    }
    for label, budget in budgets.items():
        add(label, partial(ours, budget))
        points[label]["budget"] = int(budget * plain) if isinstance(budget, float) else budget
    ratios = time_ratios(steps, rounds, device, warm=True)
    steps.clear()
    torch.compiler.reset()  # or Dynamo would take the chance of dropout for a variable
    for label, prepare in (
        ("torch.compile", plainly_compiled),
        ("memfit at 0.35", partial(ours, 0.35)),
    ):
        if with_errors and "error" not in points[label]:
            call = prepare(work := without_dropout(make()))
            for _ in range(2):
                work.step(call)
            points[label]["error"] = error_of(work)
    for label, ratio in ratios.items():
        point = points[label]
        point |= {"memory": point["bytes"] / plain, "time": ratio}
        error = f", error {point['error']:.1e}" if "error" in point else ""
        used = f", {point['bytes'] / point['budget']:.3f} of it" if "budget" in point else ""
        print(f"  {label:26}{point['memory']:.3f} at {ratio:.2f}{used}{error}", flush=True)
    torch.compiler.reset()
    return points


def record(path: Path, name: str, points: dict[str, dict[str, float]], device: str) -> None:
    """Beside the other workloads' figures, if those are from the same setup."""
    setup = {"version": 1, "hardware": hardware(device), "torch": torch.__version__}
    stored = json.loads(path.read_text()) if path.exists() else {}
    others = stored["workloads"] if setup.items() <= stored.items() else {}
    path.write_text(json.dumps(setup | {"workloads": others | {name: points}}, indent=1) + "\n")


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
    curve: Path = Path(__file__).parents[1] / "docs/curve.json",
) -> None:
    out = curve.with_suffix(".compiled.json")
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        steady_heap()
    for name in names or USUAL:
        print(name, flush=True)
        if cold:
            first_steps(name, device)
        else:
            record(out, name, measure(partial(build, name, device), device, rounds, True), device)
    if curve.exists() and not cold:
        figures.plot(json.loads(curve.read_text()), out, curve.with_suffix(".png"))


if __name__ == "__main__":
    typer.run(main)
