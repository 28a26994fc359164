"""The model that `--model` names, made to suit a data set, and its loss."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memfit.cli import catalog, own_models
from memfit.cli.catalog import Subject
from memfit.cli.train.recipe import Recipe
from memfit.cli.usage import UsageError
from memfit.datasets import Dataset
from memfit.device import HOST, META, available_bytes
from memfit.utils.text import format_shape
from memfit.utils.units import format_bytes

OWN_SIDE, OTHER_SIDE = 32, 224


@dataclass(frozen=True)
class Choice:
    name: str
    own: own_models.Name | None
    image_size: int | None

    @staticmethod
    def of(recipe: Recipe) -> Choice:
        own = own_models.parse(recipe.model)
        if recipe.growth_rate and not (own and own.family.startswith("densenet")):
            raise UsageError(f"--growth-rate is for --model densenet, not {recipe.model}.")
        if recipe.depth and (not own or own.depth not in (None, recipe.depth)):
            raise UsageError(f"--model {recipe.model} has a depth of its own. Leave out --depth.")
        if own:
            own = own._replace(depth=own.depth or recipe.depth, growth_rate=recipe.growth_rate)
        return Choice(recipe.model, own, recipe.image_size)

    @property
    def side(self) -> int:
        """For image files, which have no common size."""
        return self.image_size or (OWN_SIDE if self.own else OTHER_SIDE)

    def build(self, data: Dataset) -> tuple[Subject, tuple[int, ...]]:
        """With the shape in which it takes an image."""
        channels, *sides = data.shape
        sides = [self.image_size] * 2 if self.image_size else sides
        if self.own:
            shape = (1, channels, *sides)
            with META:
                weights = self.own.build(shape, len(data.classes)).parameters()
            needed = sum(weight.nbytes for weight in weights)
            check_room(needed, HOST, "The weights", "--depth or --growth-rate")
            return Subject(self.own.build(shape, len(data.classes)), shape), shape[1:]
        subject = catalog.load(self.name, len(data.classes))
        if subject.vocabulary:
            raise UsageError(f"{self.name} takes tokens. Give --model an image classifier.")
        stems = (
            each.in_channels for each in subject.model.modules() if isinstance(each, nn.Conv2d)
        )
        return subject, (next(stems, channels), *sides)


def check_room(needed: int, device: torch.device, what: str, flags: str) -> None:
    """Before the allocation, for which the system might kill the process without a word."""
    if needed > (free := available_bytes(device)):
        raise UsageError(
            f"{what} need at least {format_bytes(needed)}, and {format_bytes(free)} are free. "
            f"Give a smaller {flags}."
        )


class Objective(nn.Module):
    """The loss is part of it, so that a budget covers the whole step."""

    def __init__(self, subject: Subject, classes: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._subject = subject.model, subject
        self._classes, self._dtype = classes, dtype

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss, and the number of right answers."""
        with torch.autocast(images.device.type, self._dtype, self._dtype is not torch.float32):
            output = self._subject(images)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < self._classes:
            found = format_shape(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
            raise UsageError(
                f"The model returns {found}, not a score for each of {len(images)} images and "
                f"{self._classes} classes. Give --model a classifier with that many outputs."
            )
        return F.cross_entropy(logits.float(), labels), (logits.argmax(1) == labels).sum()
