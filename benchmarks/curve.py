"""Memory against time on the ten workloads: memfit at several budgets, beside its peers.

    python benchmarks/curve.py                 # all; writes docs/curve.json and docs/curve.png
    python benchmarks/curve.py gpt2 unet       # these again; the others keep their figures
    python benchmarks/curve.py --default       # only `optimize(model)`; the rest keep their figures

Run it with nothing else running. docs/performance.md has the method.
"""

from __future__ import annotations

import inspect
import json
import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import compiled
import figures
import peers
import torch
import typer
from meter import hardware, peak_bytes, steady_heap, time_ratios
from workloads import WORKLOADS, Workload, build

import memfit

COMPILE_SHARE = 0.3
PEERS: dict[str, Callable[[Workload], Callable[..., Any]]] = {
    "block checkpoint": peers.block_checkpoint,
    "selective checkpoint": peers.selective_checkpoint,
    "torch.compile": partial(peers.compiled, share=COMPILE_SHARE),
}
SLOW = "selective checkpoint", "torch.compile"


def first_step(work: Workload, call: Any, device: str) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The first step's figures, and all that it computed."""
    torch.manual_seed(1)
    losses: list[torch.Tensor] = []
    start = time.perf_counter()
    peak = peak_bytes(lambda: losses.append(work.step(call)), device)
    seconds = time.perf_counter() - start
    gradients = [t.grad for t in (*work.model.parameters(), *work.args) if t.grad is not None]
    state = [*losses, *gradients, *work.model.buffers(), torch.get_rng_state()]
    return {"first_bytes": peak, "first_seconds": seconds}, [t.clone() for t in state]


def measure(
    name: str, make: Callable[[str], Workload], device: str, rounds: int, skipped: set[str]
) -> dict[str, dict[str, Any]]:
    points: dict[str, dict[str, Any]] = {}
    steps: dict[str, Callable[[], object]] = {}
    expected: list[torch.Tensor] = []

    def add(label: str, prepare: Callable[[Workload], Any]) -> Workload:
        work = make(name)
        call = prepare(work)
        point, state = first_step(work, call, device)
        expected[:] = expected or state
        if label in ("default", "block's peak", "min"):
            work.step(call)  # this one tries other tiles
        work.clear()
        point["bytes"] = peak_bytes(partial(work.step, call), device)
        point["equal"] = len(state) == len(expected) and all(map(torch.equal, state, expected))
        points[label], steps[label] = point, partial(work.step, call)
        return work

    if device != "cpu":
        make(name).step()  # cuBLAS takes a workspace for good at each thread's first product
    add("plain", lambda work: work.model)
    for label, prepare in PEERS.items():
        try:
            if label not in skipped:
                add(label, prepare)
        except Exception as error:
            print(f"  {label} raises {type(error).__name__}", flush=True)
    budgets = {
        "budget=1.0": 1.0,
        "default": None,
        "block's peak": points.get("block checkpoint", {}).get("bytes"),
        "min": "min",
    }
    for label, budget in budgets.items():
        if label in skipped:
            continue
        work = add(label, lambda work, budget=budget: memfit.optimize(work.model, budget=budget))
        report = memfit.report(work.model)
        points[label] |= {"planned_bytes": report.planned_bytes, "estimate": report.slowdown}

    for label, ratio in time_ratios(steps, rounds, device, warm=True).items():
        point = points[label]
        point |= {"time": ratio, "memory": point["bytes"] / points["plain"]["bytes"]}
        estimate = f" (estimated {point['estimate']:.2f})" if "estimate" in point else ""
        remarks = estimate + ("" if point["equal"] else ", other bits")
        print(f"  {label:22}{point['memory']:.3f} at {ratio:.2f}{remarks}", flush=True)
    start = time.perf_counter()
    steps["plain"]().item()
    points["plain"]["seconds"] = time.perf_counter() - start
    torch.compiler.reset()
    return points


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads. Default: all.")] = None,
    device: str = "cpu",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    with_compile: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    quick: Annotated[bool, typer.Option(help=f"Keep the figures of: {', '.join(SLOW)}.")] = False,
    default: Annotated[bool, typer.Option(help="Only memfit with no arguments.")] = False,
    autocast: Annotated[bool, typer.Option(help="Run in bfloat16 autocast.")] = False,
    scale: Annotated[int, typer.Option(min=1, help="Multiplies each batch size.")] = 1,
    out: Path = Path(__file__).parents[1] / "docs/curve.json",
) -> None:
    if unknown := set(names or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(WORKLOADS)}")
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        steady_heap()
    setup = {"version": 1, "hardware": hardware(device), "torch": torch.__version__}
    if autocast or scale > 1:
        setup |= {"autocast": autocast, "scale": scale}
    torch.backends.cudnn.deterministic = True  # so that plain PyTorch repeats itself

    def make(name: str) -> Workload:
        batch = inspect.signature(WORKLOADS[name]).parameters["batch"].default
        work = build(name, device, batch=scale * batch)
        if autocast:
            work.context = partial(torch.autocast, torch.device(device).type, torch.bfloat16)
        return work

    results = stored = json.loads(out.read_text()) if out.exists() else {}
    if setup != {key: value for key, value in results.items() if key != "workloads"}:
        results = setup | {"workloads": {}}
    beside = out.with_suffix(".compiled.json")
    for name in names or WORKLOADS:
        print(name, flush=True)
        skipped = set(SLOW if quick else () if with_compile else ["torch.compile"])
        if default:
            skipped = {*PEERS, "budget=1.0", "block's peak", "min"}
        earlier = stored.get("workloads", {}).get(name, {}) if quick or default else {}
        origin = {"hardware": stored.get("hardware")}
        kept = {label: origin | point for label, point in earlier.items() if label in skipped}
        results["workloads"][name] = measure(name, make, device, rounds, skipped) | kept
        out.write_text(json.dumps(results, indent=1) + "\n")
        if not skipped:
            compiled_points = compiled.measure(partial(make, name), device, rounds)
            compiled.record(beside, name, compiled_points, device)
    figures.plot(results, beside, out.with_suffix(".png"))
    print(figures.summary(results))


if __name__ == "__main__":
    typer.run(main)
