"""`memfit compare`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from memfit.cli import options
from memfit.cli.cases import Case
from memfit.cli.comparison import (
    Comparison,
    CompiledComparison,
    InferenceComparison,
    NothingToDifferentiateError,
    compare_inference,
    compare_training,
)
from memfit.cli.usage import UsageError
from memfit.errors import BudgetError
from memfit.utils.text import format_shape, printable
from memfit.utils.units import format_bytes

_GRADS = [*(case.value for case in Case if case is not Case.NO_GRAD), "each"]


def compare(
    model: options.Model,
    shape: options.Shape = None,
    budget: options.Budget = None,
    memory: Annotated[
        str | None, typer.Option(help="A size for all of the step, with weights and optimizer.")
    ] = None,
    optimizer: Annotated[
        str | None, typer.Option(help=f"Also step one of {', '.join(options.OPTIMIZERS)}.")
    ] = None,
    grad: Annotated[
        str, typer.Option(help=f"What is differentiated: {', '.join(_GRADS)}.")
    ] = "params",
    max_slowdown: Annotated[
        float | None, typer.Option(help="Step time over plain: 1.1, or 3 with a budget.")
    ] = None,
    recompute: Annotated[bool, typer.Option(help="Whether ops may be replayed.")] = True,
    inexact: Annotated[
        bool, typer.Option("--inexact", help="Let wide matrix products run in tiles.")
    ] = False,
    offload: Annotated[
        bool, typer.Option("--offload", help="Let saved tensors wait in the host's memory.")
    ] = False,
    with_compile: Annotated[
        bool, typer.Option("--compile", help="Put torch.compile around the optimized model.")
    ] = False,
    backend: Annotated[
        str | None, typer.Option(help="For --compile, if not inductor. Such as aot_eager.")
    ] = None,
    inference: options.Inference = False,
    device: options.Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of timed steps.")] = 3,
    as_json: options.AsJson = False,
) -> None:
    """Measure a training step of MODEL, or with --inference a call, plain and optimized."""
    settings = options.settings(budget, max_slowdown, recompute, memory, not inexact, offload)
    kind = options.optimizer_class(optimizer)
    if grad not in _GRADS:
        raise UsageError(f"--grad {grad!r} is none of {', '.join(_GRADS)}. Try --grad params.")
    if inference and (grad, max_slowdown, recompute) != ("params", None, True):
        raise UsageError("--grad, --max-slowdown and --no-recompute are not for --inference.")
    if inference and (memory or optimizer):
        raise UsageError("--memory and --optimizer are not for --inference. Try --budget.")
    if inference and inexact:
        raise UsageError("--inexact is not for --inference, which is always within rounding.")
    if offload and (inference or with_compile):
        raise UsageError("--offload is not for --inference or --compile. Leave one of them out.")
    backend = _checked_backend(with_compile, backend, inference)
    rows: list[Any] = []
    with options.progress(as_json) as announce:
        subject, batch = options.load(model, shape, device)
        if inference:
            rows.append(compare_inference(subject, batch, settings["budget"], rounds, announce))
        for case in [] if inference else Case if grad == "each" else [Case(grad)]:
            try:
                rows.append(
                    compare_training(
                        subject, batch, case, settings, rounds, announce, kind, backend
                    )
                )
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
            "memory": memory,
            "optimizer": optimizer,
            "backend": backend,
            "exact": not inexact,
            "offload": offload,
        }
        print(json.dumps(about | {"rows": [asdict(row) for row in rows]}, indent=2))
        return
    print(printable(f"{model}, input {format_shape(batch.shape)}, on {batch.device}"))
    if memory or optimizer:
        print(f"The peaks include the weights{' and the optimizer' if kind else ''}.")
    if inference:
        _print_inference(rows[0])
    else:
        _print_table(rows)


def _checked_backend(with_compile: bool, backend: str | None, inference: bool) -> str | None:
    if not with_compile:
        if backend is not None:
            raise UsageError("--backend is for --compile. Give both, or neither.")
        return None
    if inference:
        raise UsageError("--compile is not for --inference. Leave one of them out.")
    if backend not in (None, *torch.compiler.list_backends(exclude_tags=())):
        raise UsageError(f"torch.compile has no backend {backend!r}. Try inductor or aot_eager.")
    return backend or "inductor"


def _figures(plain: int, optimized: int, time_ratio: float | None) -> list[str]:
    return [format_bytes(optimized), f"{optimized / max(plain, 1):.2f}x", f"{time_ratio:.2f}x"]


def _print_inference(row: InferenceComparison) -> None:
    table = Table("no_grad", "optimized", "memory", "time", "outputs")
    figures = _figures(row.plain_bytes, row.optimized_bytes, row.time_ratio)
    verdict = f"within {row.difference:.0e}" if row.difference else "equal"
    table.add_row(format_bytes(row.plain_bytes), *figures, verdict)
    Console().print(table)


def _verdict(row: Comparison) -> str:
    if row.gradients_equal and row.weights_equal is not False:
        return "equal"
    return "DIFFERENT" if row.difference is None else f"within {row.difference:.0e}"


def _print_table(rows: list[Comparison]) -> None:
    compared = "gradients" if all(row.weights_equal is None for row in rows) else "weights"
    table = Table("grad", "plain", "optimized", "memory", "time", compared)
    for row in rows:
        cells = [format_bytes(row.plain_bytes)] if row.plain_bytes is not None else []
        if row.plain_bytes and row.optimized_bytes is not None:
            cells += _figures(row.plain_bytes, row.optimized_bytes, row.time_ratio)
            cells.append(_verdict(row))
        table.add_row(row.grad, *cells, *["-"] * (5 - len(cells)))
    Console().print(table)
    for row in rows:
        if isinstance(row, CompiledComparison) and row.plain_bytes and row.compiled_bytes:
            size, share, time = _figures(
                row.plain_bytes, row.compiled_bytes, row.compiled_time_ratio
            )
            print(f"{row.grad}: torch.compile alone takes {size}, {share} memory at {time} time")
        if row.note:
            print(f"{row.grad}: {row.note}")
