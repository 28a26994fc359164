"""The promises, measured at full size: budgets hold, plans are exact, and numbers are the same.

python benchmarks/guarantees.py [WORKLOAD...]

Exits with an error if one is broken. These are bytes, so other work on the machine does no harm.
"""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Annotated, Any

import torch
import typer
from meter import MIB, peak_bytes, peak_resident_bytes
from workloads import WORKLOADS, build

import memfit

STEPS = 3
LOSS_ALLOWANCE, PLAN_TOLERANCE = 1.02, 0.03


def train(
    name: str, device: str, options: dict[str, Any] | None
) -> tuple[list[int], list[Any], Any]:
    """The peak of each step, all that the steps computed, and the last one's report."""
    work = build(name, device)
    if options:
        memfit.optimize(work.model, **options)
    peaks, history = [], []

    def step() -> None:
        history.append(work.step())

    for _ in range(STEPS):
        work.clear()
        peaks.append(peak_bytes(step, device))
        gradients = [t.grad for t in (*work.model.parameters(), *work.args) if t.grad is not None]
        history.extend(
            t.clone() for t in (*gradients, *work.model.buffers(), torch.get_rng_state())
        )
    return peaks, history, memfit.report(work.model) if options else None


def check(name: str, device: str) -> bool:
    (*_, plain), expected, _ = train(name, device, None)
    cells, kept = [name, f"{plain / MIB:.0f}"], True
    for options, limit in (({"budget": 0.6}, 0.6 * LOSS_ALLOWANCE), ({"recompute": False}, 1.0)):
        peaks, history, report = train(name, device, options)
        error = report.planned_bytes / peaks[-1] - 1
        same = all(torch.equal(*pair) for pair in zip(history, expected, strict=True))
        kept &= same and max(peaks) <= limit * plain and abs(error) <= PLAN_TOLERANCE
        cells += [f"{max(peaks) / plain:.4f}", f"{error:+.2%}", "equal" if same else "DIFFERENT"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return kept


def resident_share(budget: float) -> float:
    """Of a first step, each in a new process whose allocator gives freed tensors back at once."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    plain, lean = (
        int(
            subprocess.check_output(
                [sys.executable, __file__, "--resident", share], env=environment
            )
        )
        for share in ("0", str(budget))
    )
    return lean / plain


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads. Default: all.")] = None,
    device: str = "cpu",
    resident: Annotated[float | None, typer.Option(hidden=True)] = None,
) -> None:
    torch.set_num_threads(1)
    if resident is not None:
        work = build("densenet-bc100")
        if resident:
            memfit.optimize(work.model, budget=resident)
        print(peak_resident_bytes(work.step))
        return
    names = names or list(WORKLOADS)
    results = [check(name, device) for name in names]
    if "densenet-bc100" in names and device == "cpu" and sys.platform == "linux":
        share = resident_share(0.3)
        print(f"resident memory of a first densenet-bc100 step at budget=0.3: {share:.3f} of plain")
        results.append(share <= 0.36)
    if not all(results):
        raise SystemExit("A promise is broken.")


if __name__ == "__main__":
    typer.run(main)
