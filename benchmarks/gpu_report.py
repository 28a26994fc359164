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
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NamedTuple

import nullcard
import peers
import real_size
import torch
import typer
from real_size import GIB, Variant
from workloads import Workload

import memfit

ROOT = Path(__file__).parents[1]
ROUNDS = 3
JOBS = "resnet50 llama-1b-full vit-base unet-2048 llama-1b-short llama-8b-lora sdxl-lora"
"""Those that take longest to set up come last, in case time runs out."""
TESTS = "tests/device tests/tape tests/runtime/test_hazards.py"


class Part(NamedTuple):
    title: str
    arguments: str
    deadline: int
    """In seconds from the start, so that a part has the time that those before it have left."""


PARTS = (
    Part("`memfit check`", "-m memfit check --device cuda", 130),
    Part("Real sizes", f"benchmarks/gpu_report.py {JOBS}", 320),
    Part("Device tests", f"-m pytest -q --tb=line --device cuda {TESTS}", 460),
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


def measure(label: str, work: Workload, warm: int = 1) -> int | None:
    """Prints a line, and gives the step's rise in memory if it has one."""
    work.clear()
    gc.collect()
    torch.cuda.empty_cache()
    try:
        variant = Variant(work, warm=warm)
        readings = [variant.step() for _ in range(ROUNDS)]
    except (torch.OutOfMemoryError, memfit.BudgetError) as error:
        print(f"  {label:24}{type(error).__name__}: {str(error)[:100]}")
        return None
    rise = max(reading.rise for reading in readings)
    seconds = statistics.median(reading.seconds for reading in readings)
    first = f"first step {variant.first.rise / GIB:.2f} GiB in {variant.first.seconds:.1f} s"
    print(f"  {label:24}{rise / GIB:6.2f} GiB in {seconds:.3f} s; {first}")
    return rise


def compare(name: str) -> None:
    """Unlike in `real_size.py` the variants share one model, since a card has no room for more."""
    print(name)
    try:
        work = real_size.build(name)
    except torch.OutOfMemoryError:
        print("  the model does not fit")
        return
    measure("plain", work)
    peers.block_checkpoint(work)
    checkpointed = measure("block checkpoint", work)
    for block in peers.blocks(work.model):
        del block.forward
    if checkpointed:
        memfit.optimize(work.model, budget=checkpointed)
        measure("memfit in that memory", work, warm=3)
    memfit.optimize(work.model)
    measure("memfit's default", work, warm=3)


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
