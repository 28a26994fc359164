"""The commands, their options and their output."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from memfit.cli import options, seeing
from memfit.cli.cases import Case
from memfit.cli.compare import Comparison, NothingToDifferentiateError, compare
from memfit.cli.usage import UsageError
from memfit.errors import BudgetError, MemfitError
from memfit.paths import UnwritableError
from memfit.profiling.step import NoLossError
from memfit.text import format_shape, printable
from memfit.units import format_bytes

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_GRADS = [*(case.value for case in Case if case is not Case.NO_GRAD), "each"]


@app.callback()
def _commands() -> None:
    """Fit PyTorch networks in memory, with the same numbers bit for bit."""


@app.command("compare")
def _compare(
    model: options.Model,
    shape: options.Shape = None,
    budget: options.Budget = None,
    grad: Annotated[
        str, typer.Option(help=f"What is differentiated: {', '.join(_GRADS)}.")
    ] = "params",
    max_slowdown: Annotated[
        float | None, typer.Option(help="Step time over plain: 1.1, or 3 with a budget.")
    ] = None,
    recompute: Annotated[bool, typer.Option(help="Whether ops may be replayed.")] = True,
    device: options.Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of timed steps.")] = 3,
    as_json: options.AsJson = False,
) -> None:
    """Measure a training step of MODEL, plain and optimized."""
    settings = options.settings(budget, max_slowdown, recompute)
    if grad not in _GRADS:
        raise UsageError(f"--grad {grad!r} is none of {', '.join(_GRADS)}. Try --grad params.")
    with options.progress(as_json) as announce:
        subject, batch = options.load(model, shape, device)
        rows = []
        for case in Case if grad == "each" else [Case(grad)]:
            try:
                rows.append(compare(subject, batch, case, settings, rounds, announce))
            except (BudgetError, NothingToDifferentiateError) as error:
                if grad != "each":
                    raise
                rows.append(Comparison(case, note=str(error)))

    if as_json:
        about = {
            "model": model,
            "input": batch.shape,
            "device": str(batch.device),
            "budget": budget,
        }
        print(json.dumps(about | {"rows": [asdict(row) for row in rows]}, indent=2))
    else:
        _print_table(f"{model}, input {format_shape(batch.shape)}, on {batch.device}", rows)


app.command("profile")(seeing.profile)
app.command("graph")(seeing.graph)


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
    print(printable(title))
    Console().print(table)
    for row in rows:
        if row.note:
            print(f"{row.grad}: {row.note}")


def main() -> None:
    try:
        app(prog_name="memfit")
    except MemfitError as error:
        print("Error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | UnwritableError | NoLossError) else 1)
