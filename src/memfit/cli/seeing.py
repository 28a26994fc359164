"""`memfit profile` and `memfit graph`."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import memfit
from memfit.cli import options
from memfit.cli.catalog import Subject
from memfit.cli.usage import UsageError
from memfit.profiling.diagram import NO_DOT
from memfit.utils.paths import check_writable

_SOURCES, _PICTURES = (".dot", ".gv"), (".svg", ".png", ".pdf")


def profile(
    model: options.Model,
    shape: options.Shape = None,
    budget: options.Budget = None,
    optimizer: Annotated[
        str | None, typer.Option(help=f"Add the memory of one of {', '.join(options.OPTIMIZERS)}.")
    ] = None,
    inference: options.Inference = False,
    html: Annotated[Path | None, typer.Option(help="Also write a report to this file.")] = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where the memory of a step of MODEL goes. With --budget, optimize it first."""
    settings = options.settings(budget)
    kind = options.optimizer_class(optimizer)
    if optimizer and inference:
        raise UsageError("Inference has no optimizer. Leave out --optimizer or --inference.")
    if html is not None:
        check_writable(html)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's own chatter
    with options.progress(as_json) as announce:
        subject, batch = options.load(model, shape, device)
        _prepare(subject, batch, settings["budget"], inference)
        stepper = kind(subject.model.parameters()) if kind else None
        announce("profiling")
        with subject.blaming_the_shape(batch), torch.set_grad_enabled(not inference):
            result = memfit.profile(subject.model, *subject.arguments(batch), optimizer=stepper)
        if html is not None:
            announce(f"writing {html}")
            result.save_html(html)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def graph(
    model: options.Model,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="A .dot, .svg, .png or .pdf file.")
    ],
    shape: options.Shape = None,
    budget: options.Budget = None,
    inference: options.Inference = False,
    device: options.Device = None,
) -> None:
    """Draw the ops of MODEL, with one colour for each storage. With --budget, optimize it first."""
    settings, suffix = options.settings(budget), output.suffix.lower()
    if suffix not in _SOURCES + _PICTURES:
        raise UsageError(
            f"-o {str(output)!r} must end in one of {', '.join(_SOURCES + _PICTURES)}."
        )
    if suffix in _PICTURES and shutil.which("dot") is None:
        raise UsageError(NO_DOT)
    check_writable(output)
    with options.progress(quiet=False) as announce:
        subject, batch = options.load(model, shape, device)
        _prepare(subject, batch, settings["budget"], inference)
        with subject.blaming_the_shape(batch), torch.set_grad_enabled(not inference):
            diagram = memfit.graph(subject.model, *subject.arguments(batch))
        announce(f"writing {output}")
        is_source = suffix in _SOURCES
        output.write_bytes(
            diagram.source.encode() if is_source else diagram.pipe(format=suffix[1:])
        )


def _prepare(subject: Subject, batch: torch.Tensor, budget: Any, inference: bool) -> None:
    model = subject.model.train(not inference)
    if budget is not None and inference:
        subject.model = memfit.optimize_inference(model, *subject.arguments(batch), budget=budget)
    elif budget is not None:
        memfit.optimize(model, budget=budget)
