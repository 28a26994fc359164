"""The commands, their options and their output."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from memfit.cli import catalog, usage
from memfit.cli.cases import Case
from memfit.cli.compare import Comparison, NothingToDifferentiateError, compare
from memfit.cli.usage import UsageError
from memfit.errors import BudgetError, MemfitError
from memfit.training.settings import Settings
from memfit.units import format_bytes

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_GRADS = [*(case.value for case in Case if case is not Case.NO_GRAD), "each"]


@app.callback()
def _commands() -> None:
    """Fit PyTorch networks in memory, with the same numbers bit for bit."""


@app.command("compare")
def _compare(
    model: Annotated[
        str,
        typer.Argument(
            help="densenet-bc-100, a torchvision name, timm:NAME, hf:NAME, or file.py:factory."
        ),
    ],
    shape: Annotated[
        str | None, typer.Option("--input", help="The batch's shape, such as 16x3x224x224.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(help="A size such as 6GiB, a share such as 25%, min or auto."),
    ] = None,
    grad: Annotated[
        str, typer.Option(help=f"What is differentiated: {', '.join(_GRADS)}.")
    ] = "params",
    max_slowdown: Annotated[
        float | None, typer.Option(help="Step time over plain: 1.1, or 3 with a budget.")
    ] = None,
    recompute: Annotated[bool, typer.Option(help="Whether ops may be replayed.")] = True,
    device: Annotated[str | None, typer.Option(help="CUDA if there is one, else the CPU.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of timed steps.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure a training step of MODEL, plain and optimized."""
    options: dict[str, Any] = {
        "budget": None if budget is None else usage.parse_budget(budget),
        "max_slowdown": max_slowdown,
        "recompute": recompute,
    }
    try:
        Settings.checked(**options, strict=True, rules=None)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if grad not in _GRADS:
        raise UsageError(f"--grad {grad!r} is none of {', '.join(_GRADS)}. Try --grad params.")
    sizes = None if shape is None else usage.parse_shape(shape)
    target = usage.parse_device(device)

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(f"loading {model}")

        def announce(text: str) -> None:
            bar.update(task, description=text)
            if not console.is_terminal and not as_json:
                print(text, file=sys.stderr)

        torch.manual_seed(0)
        subject = catalog.load(model)
        subject.model.to(target)
        sizes = sizes or subject.usual_shape
        try:
            batch = subject.batch(sizes, target)
        except RuntimeError as error:
            raise UsageError(
                f"No input of {shape} can be made ({usage.first_line(error)}). Try a smaller one."
            ) from error
        rows = []
        for case in Case if grad == "each" else [Case(grad)]:
            try:
                rows.append(compare(subject, batch, case, options, rounds, announce))
            except (BudgetError, NothingToDifferentiateError) as error:
                if grad != "each":
                    raise
                rows.append(Comparison(case, note=str(error)))

    if as_json:
        about = {"model": model, "input": sizes, "device": str(target), "budget": budget}
        print(json.dumps(about | {"rows": [asdict(row) for row in rows]}, indent=2))
    else:
        _print_table(f"{model}, input {'x'.join(map(str, sizes))}, on {target}", rows)


def _print_table(title: str, rows: list[Comparison]) -> None:
    table = Table("grad", "plain", "optimized", "memory", "time", "gradients")
    for row in rows:
        cells = [format_bytes(row.plain_bytes)] if row.plain_bytes is not None else []
        if row.plain_bytes and row.optimized_bytes is not None:
            cells += [
                format_bytes(row.optimized_bytes),
                f"{row.optimized_bytes / row.plain_bytes:.2f}x",
                f"{row.time_ratio:.2f}x",
                "equal" if row.gradients_equal else "DIFFERENT",
            ]
        table.add_row(row.grad, *cells, *["-"] * (5 - len(cells)))
    print(title)
    Console().print(table)
    for row in rows:
        if row.note:
            print(f"{row.grad}: {row.note}")


def main() -> None:
    try:
        app(prog_name="memfit")
    except MemfitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
