"""The commands, and how their errors end the process."""

from __future__ import annotations

import sys

import typer

from memfit.cli import seeing
from memfit.cli.check import check
from memfit.cli.compare import compare
from memfit.cli.train import train
from memfit.cli.train.demo_flags import DemoCommand
from memfit.cli.usage import UsageError
from memfit.errors import MemfitError
from memfit.profiling.step import NoLossError
from memfit.utils.paths import UnwritableError
from memfit.utils.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(check)
app.command()(compare)
app.command()(seeing.profile)
app.command()(seeing.graph)
app.command(cls=DemoCommand)(train)


@app.callback()
def _commands() -> None:
    """Fit PyTorch networks in memory, with the same numbers bit for bit."""


def main() -> None:
    try:
        app(prog_name="memfit")
    except MemfitError as error:
        print("Error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | UnwritableError | NoLossError) else 1)
