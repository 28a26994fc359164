"""The arguments that several commands share, and what is made of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from torch import Tensor

from memfit.cli import catalog, usage
from memfit.cli.usage import UsageError
from memfit.runner.settings import Settings
from memfit.utils.text import first_line

Model = Annotated[str, typer.Argument(help=catalog.NAMES)]
Shape = Annotated[
    str | None, typer.Option("--input", help="The batch's shape, such as 16x3x224x224.")
]
Budget = Annotated[
    str | None, typer.Option(help="A size such as 6GiB, a share such as 25%, min or auto.")
]
Device = Annotated[
    str | None,
    typer.Option(help="Such as cuda:1 or cpu. By default the accelerator, if there is one."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Inference = Annotated[
    bool, typer.Option("--inference", help="A forward pass in eval mode, under no_grad.")
]
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def optimizer_class(name: str | None) -> Callable[..., torch.optim.Optimizer] | None:
    if name is not None and name.strip().lower() not in OPTIMIZERS:
        raise UsageError(f"--optimizer {name!r} is none of {', '.join(OPTIMIZERS)}.")
    return None if name is None else OPTIMIZERS[name.strip().lower()]


def settings(
    budget: str | None,
    max_slowdown: float | None = None,
    recompute: bool = True,
    memory: str | None = None,
    exact: bool = True,
    offload: bool = False,
) -> dict[str, Any]:
    """The arguments for `optimize`, checked."""
    options: dict[str, Any] = {
        "budget": None if budget is None else usage.parse_budget(budget),
        "memory": None if memory is None else usage.parse_budget(memory),
        "max_slowdown": max_slowdown,
        "recompute": recompute,
        "exact": exact,
        "offload": offload,
    }
    try:
        Settings.checked(**options, strict=True, rules=None)
    except ValueError as error:
        raise UsageError(str(error)) from error
    return options


@contextmanager
def progress(quiet: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that says what is being done."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading the model")

        def announce(text: str) -> None:
            bar.update(task, description=text)
            if not console.is_terminal and not quiet:
                print(text, file=sys.stderr)

        yield announce


def load(model: str, shape: str | None, device: str | None) -> tuple[catalog.Subject, Tensor]:
    """The model, and a random batch for it."""
    sizes = None if shape is None else usage.parse_shape(shape)
    target = usage.parse_device(device)
    torch.manual_seed(0)
    subject = catalog.load(model)
    subject.model.to(target)
    try:
        return subject, subject.batch(sizes or subject.usual_shape, target)
    except RuntimeError as error:
        raise UsageError(
            f"No input of {shape} can be made ({first_line(error)}). Try a smaller one."
        ) from error
