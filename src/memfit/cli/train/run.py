"""The epochs of a run."""

from __future__ import annotations

import math
import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from memfit.cli.train.checkpoints import Checkpoint, Folder, Progress
from memfit.cli.train.display import Display
from memfit.cli.train.learner import Learner
from memfit.cli.train.recipe import Recipe
from memfit.datasets.batches import order, seed_for
from memfit.device.peak import peak_bytes
from memfit.errors import MemfitError

WARM_UP = 0.05
"""Of the run."""
SAVE_SECONDS = 300.0
MEASURED_STEPS = 2
"""Of each epoch. Later ones take the same."""


class Run:
    def __init__(
        self,
        learner: Learner,
        recipe: Recipe,
        folder: Folder,
        display: Display,
        stored: Checkpoint | None,
    ) -> None:
        self._learner, self._ranks, self._recipe = learner, learner.ranks, recipe
        self._folder, self._display, self._stored = folder, display, stored
        self._progress = stored.progress if stored else Progress()
        # A last, smaller batch is left out: a budget that is a share may be out of its reach.
        self._size = learner.usable(int(recipe.batch_size))
        self._steps = len(learner.data.train) // (self._ranks.count * self._size)
        self._saved_at = self._counted_at = time.monotonic()

    def finish(self, replaces: bool) -> None:
        if self._ranks.is_first and replaces:
            self._folder.clear()
        if self._ranks.is_first and self._stored:
            self._folder.derive(self._stored)
        self._display.start(self._learner, self._recipe, self._size, self._progress)
        while (epoch := len(self._progress.history)) < self._recipe.epochs:
            self._counted_at = time.monotonic()
            self._train(epoch)
            self._display.announce(f"evaluating epoch {epoch + 1}")
            self._progress = Progress([*self._progress.history, self._results(epoch)])
            self._save()
            self._display.epoch(self._progress.history[-1], self._recipe.epochs)
        self._display.end(self._progress.best, self._folder.best)

    def summary(self) -> dict[str, Any]:
        results = {"best": self._progress.best, "results": self._progress.history}
        return asdict(self._recipe) | {"batch_size": self._size} | results

    def _train(self, epoch: int) -> None:
        progress, ranks = self._progress, self._ranks
        places = order(len(self._learner.data.train), self._recipe.seed, epoch)
        table = places[: self._steps * ranks.count * self._size].view(-1, ranks.count, self._size)
        for step in range(progress.step, self._steps):
            loss, hits = ranks.gathered(*self._step(epoch, step, table[step, ranks.rank])).sum(0)
            if loss.isfinite():
                progress.loss_sum += loss.item() * self._size
                progress.hits += hits.item()
                progress.images += ranks.count * self._size
            elif not self._learner.scaler.is_enabled():  # which would have skipped the step
                raise self._diverged(epoch)
            progress.step = step + 1
            self._display.step(progress, self._recipe.epochs, self._steps)
            if time.monotonic() - self._saved_at >= SAVE_SECONDS:
                self._save()
        if not progress.images:
            raise self._diverged(epoch)

    def _step(self, epoch: int, step: int, places: Tensor) -> list[float]:
        learner, progress = self._learner, self._progress
        torch.manual_seed(seed_for(self._recipe.seed, epoch, step, self._ranks.rank))
        batch = learner.batch(learner.data.train, places, augment=True)
        outcome: list[float] = []

        def differentiate() -> None:
            outcome.extend(learner.differentiate(batch))

        if step < MEASURED_STEPS:
            peak = peak_bytes(differentiate, learner.device)
            progress.peak_bytes = max(progress.peak_bytes, peak)
        else:
            differentiate()
        learner.update(self._rate(epoch * self._steps + step))
        return outcome

    def _rate(self, done: int) -> float:
        """A linear warm-up, and then half a cosine."""
        total = self._recipe.epochs * self._steps
        warmth = min((done + 1) / (WARM_UP * total), 1)
        return self._recipe.lr * warmth * (1 + math.cos(math.pi * done / total)) / 2

    def _diverged(self, epoch: int) -> MemfitError:
        return MemfitError(
            f"The loss is not finite in epoch {epoch + 1}, so training has diverged. "
            f"Try an --lr below {self._recipe.lr}."
        )

    def _results(self, epoch: int) -> dict[str, Any]:
        progress, data = self._progress, self._learner.data
        row: dict[str, Any] = {
            "epoch": epoch + 1,
            "lr": self._rate((epoch + 1) * self._steps - 1),
            "train_loss": progress.loss_sum / progress.images,
            "train_accuracy": progress.hits / progress.images,
        }
        for name, split in ("validation", data.validation), ("test", data.test):
            figures = self._learner.evaluate(split, self._size) if split else (None, None)
            row[f"{name}_loss"], row[f"{name}_accuracy"] = figures
        # No training loss shows what an epoch's last update did. In fp16 an overflow may pass.
        may_recover = self._learner.scaler.is_enabled() and epoch + 1 < self._recipe.epochs
        if not (math.isfinite(row["validation_loss"]) or may_recover):
            raise self._diverged(epoch)
        self._count_seconds()
        return row | {"peak_bytes": progress.peak_bytes, "seconds": round(progress.seconds, 2)}

    def _count_seconds(self) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._progress.seconds += self._counted_at - before

    def _save(self) -> None:
        if self._progress.step:
            self._count_seconds()
        if self._ranks.is_first:
            self._folder.save(self._learner.checkpoint(self._recipe, self._progress))
        self._saved_at = time.monotonic()
