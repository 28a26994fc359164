"""A model with its optimizer and its data: one step, an evaluation, and their state."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from memfit.cli.train.checkpoints import Checkpoint, CheckpointError, Progress
from memfit.cli.train.networks import Choice, Objective, check_room
from memfit.cli.train.ranks import Ranks
from memfit.cli.train.recipe import PRECISIONS, Recipe
from memfit.cli.usage import UsageError
from memfit.datasets import Dataset, Split
from memfit.datasets.batches import SAMPLED, InputFormat, augmented, seed_for
from memfit.device import HOST
from memfit.errors import MemfitError
from memfit.utils.text import first_line, format_shape

MOMENTUM, WEIGHT_DECAY = 0.9, 1e-4
Batch = tuple[Tensor, Tensor]


class Learner:
    def __init__(self, choice: Choice, data: Dataset, recipe: Recipe, ranks: Ranks) -> None:
        torch.backends.cudnn.deterministic = True  # so that a resumed run repeats itself
        torch.manual_seed(seed_for(recipe.seed))
        subject, shape = choice.build(data)
        self.data, self.ranks, self.device = data, ranks, ranks.device
        self._usual_side = subject.usual_shape[-1]
        _check_image_size(data, shape, recipe, ranks)
        self.input = InputFormat.of(data.train, shape)
        self.objective = Objective(subject, len(data.classes), PRECISIONS[recipe.precision])
        self.objective.to(self.device)
        if not any(each.requires_grad for each in self.objective.parameters()):
            raise UsageError(f"{recipe.model} has no parameter to train. Unfreeze one.")
        self.optimizer = torch.optim.SGD(
            self.objective.parameters(), recipe.lr, MOMENTUM, 0, WEIGHT_DECAY, nesterov=True
        )
        self.scaler = torch.GradScaler(self.device.type, enabled=recipe.precision == "fp16")

    @functools.cached_property
    def _parallel(self) -> nn.Module:
        return self.ranks.parallel(self.objective)

    @functools.cached_property
    def _fingerprint(self) -> int:
        about = repr((self.data.sizes, self.data.classes, self.input.shape)).encode()
        return zlib.crc32(self.data.train.labels.numpy().tobytes(), zlib.crc32(about))

    def usable(self, size: int) -> int:
        return min(size, len(self.data.train) // self.ranks.count)

    def batch(self, split: Split, places: Tensor, augment: bool = False) -> Batch:
        images = split.images(places)
        images = augmented(images, self.data.may_flip) if augment else images
        return self.input(images, self.device), split.labels[places].to(self.device)

    def blank_batch(self, size: int) -> Batch:
        images = torch.zeros(size, *self.input.shape, device=self.device)
        return images, torch.zeros(size, dtype=torch.long, device=self.device)

    def differentiate(self, batch: Batch) -> tuple[float, float]:
        """The mean loss, and the number of right answers."""
        loss, hits = self._parallel(*batch)
        self.scaler.scale(loss).backward()
        return loss.item(), hits.item()

    def update(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def dry_run(self, size: int) -> None:
        """A step that changes nothing. It finds faults before any file is written.

        DDP orders its buckets after one step. So a resumed run adds up as an unbroken one does.
        """
        before = {name: buffer.clone() for name, buffer in self.objective.named_buffers()}
        with self.blaming_the_images():
            self.differentiate(self.blank_batch(size))
        self.optimizer.zero_grad()
        for name, buffer in self.objective.named_buffers():
            buffer.copy_(before.get(name, buffer))

    @contextmanager
    def blaming_the_images(self) -> Iterator[None]:
        try:
            yield
        except MemfitError:
            raise
        except torch.OutOfMemoryError as error:
            raise UsageError(
                "The step does not fit the device. Try --budget auto, or --batch-size max."
            ) from error
        except Exception as error:
            side = self._usual_side
            advice = f"--image-size {side}" if side != self.input.shape[-1] else "larger images"
            raise UsageError(
                f"The model fails on images of {format_shape(self.input.shape)} "
                f"({first_line(error)}). Try {advice}, or a larger --batch-size."
            ) from error

    @torch.no_grad()
    def evaluate(self, split: Split, size: int) -> tuple[float, float]:
        """The mean loss and the accuracy."""
        self.ranks.copy_from_first(self.objective.buffers())
        self.objective.eval()
        loss_sum = hit_count = 0.0
        for places in torch.arange(len(split)).split(size)[self.ranks.rank :: self.ranks.count]:
            loss, hits = self.objective(*self.batch(split, places))
            loss_sum += loss.item() * len(places)
            hit_count += hits.item()
        self.objective.train()
        mean_loss, accuracy = (
            self.ranks.gathered(loss_sum, hit_count).sum(0) / len(split)
        ).tolist()
        return mean_loss, accuracy

    def checkpoint(self, recipe: Recipe, progress: Progress) -> Checkpoint:
        return Checkpoint(
            self.objective.model.state_dict(),
            self.optimizer.state_dict(),
            self.scaler.state_dict(),
            recipe,
            self.input,
            self.data.classes,
            self._fingerprint,
            progress,
            self.data.pixel_ranges,
        )

    def load(self, stored: Checkpoint, source: Path) -> None:
        if (stored.fingerprint, stored.pixel_ranges) != (self._fingerprint, self.data.pixel_ranges):
            raise CheckpointError(
                f"{source} is a checkpoint of a run on other data: the images or the classes "
                "differ. Give the --data that it was started on, or a new folder to --save."
            )
        try:
            self.objective.model.load_state_dict(stored.model)
            self.optimizer.load_state_dict(stored.optimizer)
            self.scaler.load_state_dict(stored.scaler)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"{source} is a checkpoint of another model ({cause:.200}). Give the --model that "
                "it was started with, or a new folder to --save."
            ) from error
        self.input = stored.input


def _check_image_size(data: Dataset, shape: tuple[int, ...], recipe: Recipe, ranks: Ranks) -> None:
    """The images that are decoded for their mean, and a batch in floats."""
    batch = 1 if isinstance(recipe.batch_size, str) else recipe.batch_size
    decoded = min(len(data.train), SAMPLED) * math.prod(data.shape)
    floats = min(len(data.train) // ranks.count, batch) * math.prod(shape) * 4
    what = f"Images of {format_shape(shape)}"
    check_room(2 * decoded, HOST, what, "--image-size")
    check_room(floats, ranks.device, what, "--image-size or --batch-size")
