"""All that memfit can show of a CUDA card in under eight minutes, as one file. Nothing is fetched.

    make gpu-report
    PYTHONPATH=benchmarks python -m nullcard benchmarks/gpu_report.py    # a rehearsal, with no GPU

Each part is a process of its own, so one that crashes or runs out of time leaves its output so far,
and the others still run.
"""

from __future__ import annotations

import gc
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import nullcard
import peers
import real_size
import torch
import typer
from real_size import GIB, Variant
from workloads import Workload

import memfit

ROOT = Path(__file__).parents[1]
ROUNDS = 5
SETTLING = 4
"""The steps after the first in which memfit may still try other plans."""
JOBS = (
    "resnet50 llama-1b-full vit-base unet-2048 llama-1b-short llama-8b-lora llama-8b-qlora "
    "sdxl-lora llama-8b-liger"
)
"""The slowest come last, in case time runs out. Liger patches transformers for all that follow."""
WITH_OFFLOADING = "llama-8b-lora"
TESTS = "tests/device tests/tape tests/runtime/test_hazards.py"


class Part(NamedTuple):
    title: str
    arguments: str
    deadline: int
    """In seconds from the start, so that a part has the time that those before it have left."""


PARTS = (
    Part("`memfit check`", "-m memfit check --device cuda", 130),
    Part("Real sizes", f"benchmarks/gpu_report.py {JOBS}", 370),
    Part("Device tests", f"-m pytest -q -n 4 --tb=line --device cuda {TESTS}", 460),
)


def run(part: Part, seconds: float) -> tuple[str, str]:
    """How it ended, and its output."""
    try:
        ended = subprocess.run(
            [sys.executable, "-u", *part.arguments.split()],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "KINETO_LOG_LEVEL": "6"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        return "ran out of time", (error.output or b"").decode(errors="replace")
    verdict = f"failed with status {ended.returncode}" if ended.returncode else "passed"
    return verdict, ended.stdout.decode(errors="replace")


def heading() -> str:
    card = torch.cuda.get_device_properties()
    lines = [
        f"# memfit {version('memfit')} on {card.name}, {card.total_memory / GIB:.0f} GiB",
        "",
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, compute capability "
        f"{card.major}.{card.minor}, Python {platform.python_version()}, {platform.platform()}.",
    ]
    if nullcard.IS_ACTIVE:
        lines.append("This is the null card: its times are modelled, and checks of values fail.")
    return "\n".join(lines)


def write_report(out: Path) -> bool:
    """Whether all parts passed. The file is written after each."""
    start, sections, verdicts = time.monotonic(), [heading()], []
    for part in PARTS:
        began = time.monotonic()
        verdict, output = run(part, start + part.deadline - began)
        title = f"{part.title}: {verdict}, in {time.monotonic() - began:.0f} s"
        print(title, flush=True)
        sections.append(f"## {title}\n\n````\n$ python {part.arguments}\n{output.strip()}\n````")
        out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        verdicts.append(verdict)
    print(f"Wrote {out}.")
    return set(verdicts) == {"passed"}


class Comparison:
    """Prints a line for each way to run one job. The first is plain PyTorch."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._plain: tuple[int, float, torch.Tensor] | None = None

    def measure(
        self, label: str, call: Callable[..., Any] | None = None, warm: int = 1
    ) -> int | None:
        """Gives the step's rise in memory, if it has run."""
        self._work.clear()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            variant = Variant(self._work, call, warm)
            earlier = self._some_gradients()
            readings = [variant.step() for _ in range(ROUNDS)]
        except (torch.OutOfMemoryError, memfit.BudgetError) as error:
            print(f"  {label:24}{type(error).__name__}: {str(error)[:100]}")
            return None
        rise = max(reading.rise for reading in readings)
        seconds = statistics.median(reading.seconds for reading in readings)
        # If a plain step does not fit, the others are compared with the first that does.
        self._plain = plain_rise, plain_seconds, expected = self._plain or (rise, seconds, earlier)
        error = (self._some_gradients() - expected).norm() / expected.norm()
        print(
            f"  {label:24}{rise / GIB:6.2f} GiB in {seconds:.3f} s,",
            f"{rise / plain_rise:.3f} at {seconds / plain_seconds:.2f};",
            f"gradients off by {error:.1e};",
            f"first step {variant.first.rise / GIB:.2f} GiB in {variant.first.seconds:.1f} s",
        )
        return rise

    def _some_gradients(self) -> torch.Tensor:
        """A few thousand elements of each. Where kernels add atomically, plain ones differ too."""
        gradients = [p.grad.flatten() for p in self._work.model.parameters() if p.grad is not None]
        return torch.cat([each[:: len(each) // 4096 + 1].float() for each in gradients]).cpu()


def compare(name: str) -> None:
    """Unlike in `real_size.py` the variants share one model, since a card has no room for more."""
    print(name)
    try:
        work = real_size.build(name)
    except torch.OutOfMemoryError:
        print("  the model does not fit")
        return
    comparison = Comparison(work)
    comparison.measure("plain")

    def beside(label: str, call: Callable[..., Any], own_label: str, **options: Any) -> None:
        budget = comparison.measure(label, call)
        for block in peers.blocks(work.model):
            del block.forward
        if budget:
            memfit.optimize(work.model, budget=budget, **options)
            comparison.measure(own_label, warm=SETTLING)
            memfit.restore(work.model)

    beside("block checkpoint", peers.block_checkpoint(work), "memfit in that memory")
    if name == WITH_OFFLOADING:
        chunked = peers.chunked_loss(work, rows=512)
        beside("and a chunked loss", chunked, "offload, exact=False", offload=True, exact=False)
    memfit.optimize(work.model)
    comparison.measure("memfit's default", warm=SETTLING)


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help="Only print these jobs.")] = None,
    out: Path = Path("gpu-report.md"),
) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA card. For another device, run `memfit check`.")
    if not jobs:
        sys.exit(0 if write_report(out) else 1)
    for name in jobs:
        compare(name)
        gc.collect()


if __name__ == "__main__":
    typer.run(main)
