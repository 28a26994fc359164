"""What a run shows: a line for each epoch, and on a terminal a progress bar."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from memfit.cli.train.checkpoints import Progress
from memfit.cli.train.learner import Learner
from memfit.cli.train.recipe import Recipe
from memfit.utils.text import format_shape, printable
from memfit.utils.units import format_bytes


class Display:
    def __init__(self, is_silent: bool, prints_lines: bool) -> None:
        self._prints_lines, console = prints_lines and not is_silent, Console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=is_silent or not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def announce(self, text: str) -> None:
        self._bar.update(self._task, description=printable(text))

    def start(self, learner: Learner, recipe: Recipe, size: int, progress: Progress) -> None:
        data, weights = learner.data, sum(each.numel() for each in learner.objective.parameters())
        train, validation, test = data.sizes
        self._say(
            f"{data.kind}: {len(data.classes)} classes; {train} training, {validation} validation "
            f"and {test} test images of {format_shape(learner.input.shape)}"
        )
        where = f" in each of {recipe.processes} processes" if recipe.processes > 1 else ""
        self._say(
            f"{recipe.model}: {weights:,} parameters; batch size {size}{where}, "
            f"{recipe.precision} on {learner.device}"
        )
        if progress.history or progress.step:
            self._say(f"resuming after {len(progress.history)} epochs and {progress.step} steps")

    def step(self, progress: Progress, epochs: int, steps: int) -> None:
        done, loss = len(progress.history), progress.loss_sum / max(progress.images, 1)
        self.announce(
            f"epoch {done + 1}/{epochs}  loss {loss:.4f}  peak {format_bytes(progress.peak_bytes)}"
        )
        self._bar.update(self._task, completed=done * steps + progress.step, total=epochs * steps)

    def epoch(self, row: dict[str, Any], epochs: int) -> None:
        self._say(
            f"epoch {row['epoch']}/{epochs}  loss {row['train_loss']:.4f}  validation accuracy "
            f"{row['validation_accuracy']:.4f}  peak {format_bytes(row['peak_bytes'])}  "
            f"{row['seconds']:.0f} s"
        )

    def end(self, best: dict[str, Any], path: Path) -> None:
        tested = best["test_accuracy"]
        self._say(
            f"{path} has epoch {best['epoch']}: validation accuracy "
            f"{best['validation_accuracy']:.4f}"
            + ("" if tested is None else f", test accuracy {tested:.4f}")
        )

    def _say(self, line: str) -> None:
        if self._prints_lines:
            print(printable(line), flush=True)
