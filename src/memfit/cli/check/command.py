"""Running the checks, and printing how they ended."""

from __future__ import annotations

import gc
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

import typer

from memfit.cli import options, usage
from memfit.cli.check import environment
from memfit.cli.check.checks import Checks
from memfit.cli.check.results import Outcome, outcome_of
from memfit.device import backend_of
from memfit.utils.text import format_table


def check(device: options.Device = None, as_json: options.AsJson = False) -> None:
    """Try memfit on this device: equal numbers, budgets, autocast, codecs and time."""
    target, start = usage.parse_device(device), time.perf_counter()
    about = environment.describe(target)
    backend_of(target).take_lasting_workspaces(target)  # or the first plain step would count them
    with options.progress(as_json) as announce, backend_of(target).fork_rng(target):
        outcomes = _run_all(Checks(target), announce)
    seconds = round(time.perf_counter() - start, 1)
    passed = all(outcome.status != "fail" for outcome in outcomes)
    if as_json:
        ending = {"passed": passed, "seconds": seconds, "rows": list(map(asdict, outcomes))}
        print(json.dumps(about | ending, indent=2))
    else:
        print(_as_text(about, outcomes, seconds))
    if not passed:
        raise typer.Exit(1)


def _run_all(checks: Checks, announce: Callable[[str], object]) -> list[Outcome]:
    outcomes, was_frozen = [], gc.get_freeze_count()
    try:
        for name, run in checks.by_name().items():
            announce(name)
            # Each reading of memory collects garbage first, and need not visit all of torch.
            gc.collect()
            gc.freeze()
            outcomes.append(outcome_of(name, run))
    finally:
        if not was_frozen:
            gc.unfreeze()
    return outcomes


def _as_text(about: dict[str, str], outcomes: list[Outcome], seconds: float) -> str:
    """Without boxes or wrapping, so that it can be pasted."""
    heading = format_table([(key.replace("_", " "), value) for key, value in about.items()])
    rows = [(outcome.check, outcome.status, outcome.detail) for outcome in outcomes]
    table = format_table([("check", "result", "detail"), *rows])
    counts = Counter(outcome.status for outcome in outcomes)
    summary = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
    return f"{heading}\n\n{table}\n\n{summary} in {seconds:.0f} s"
