"""`profile` and `max_batch_size` against the meter, at full size.

python benchmarks/profiles.py [WORKLOAD...]

Exits with an error if one is off. These are bytes, so other work on the machine does no harm.
"""

from __future__ import annotations

from typing import Annotated

import torch
import typer
from meter import MIB, peak_bytes
from workloads import WORKLOADS, build

import memfit

TOLERANCE = 0.02


def check_profile(name: str, device: str) -> bool:
    work = build(name, device)
    plain = memfit.profile(work.model, work.args, work.kwargs, loss=work.loss)
    plain_peak = peak_bytes(work.step, device)
    memfit.optimize(work.model, budget=0.5)
    lean = memfit.profile(work.model, work.args, work.kwargs, loss=work.loss)
    work.clear()
    lean_peak = peak_bytes(work.step, device)
    errors = [
        plain.peak_bytes / plain_peak - 1,
        lean.peak_bytes / lean_peak - 1,
        lean.plain.peak_bytes / plain_peak - 1,
    ]
    print(f"| {name} | {' | '.join(f'{error:+.2%}' for error in errors)} |", flush=True)
    return max(map(abs, errors)) <= TOLERANCE


def check_batch(name: str, device: str, budget: int, inner: str | None) -> bool:
    work = build(name, device)
    if inner:
        memfit.optimize(work.model, budget=inner)

    def make_args(n: int) -> tuple | dict:
        other = build(name, device, batch=n)
        work.args, work.kwargs, work.loss = other.args, other.kwargs, other.loss
        return work.kwargs or work.args

    def measured(n: int) -> float:
        make_args(n)
        work.clear()
        return peak_bytes(work.step, device) / budget

    n = memfit.max_batch_size(work.model, make_args, budget, loss=lambda output: work.loss(output))
    larger = -(-11 * n // 10)
    shares = measured(n), measured(larger)
    cells = name, inner or "plain", budget // MIB, n, f"{shares[0]:.3f}", f"{shares[1]:.3f}"
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return shares[0] <= 1 < shares[1]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads. Default: all.")] = None,
    device: str = "cpu",
) -> None:
    torch.set_num_threads(1)
    names = names or list(WORKLOADS)
    results = [check_profile(name, device) for name in names]
    for name, mebibytes in (("resnet50", 400), ("densenet-bc100", 200), ("gpt2", 400)):
        for inner in (None, "min") if name in names else ():
            results.append(check_batch(name, device, mebibytes * MIB, inner))
    if not all(results):
        raise SystemExit("A figure is off.")


if __name__ == "__main__":
    typer.run(main)
