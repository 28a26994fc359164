"""A data set in memory, and its parts for training, validation and testing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from memfit.errors import MemfitError
from memfit.utils.text import first_line

MOST_FOR_VALIDATION = 5000
Ranges = dict[str, tuple[float, float]]
"""For "integer" and "float" image files, the values that stand for black and for white."""


class DataError(MemfitError):
    pass


@dataclass(frozen=True)
class Split:
    images: Callable[[Tensor], Tensor]
    """From places to `(batch, channels, height, width)` bytes."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def only(self, places: Tensor) -> Split:
        return Split(lambda chosen: self.images(places[chosen]), self.labels[places])

    def shuffled(self) -> Split:
        """Always in the same way, so that runs with other seeds are judged on the same images."""
        return self.only(torch.from_numpy(np.random.RandomState(0).permutation(len(self))))

    def in_memory(self) -> Split:
        return Split(self.images(torch.arange(len(self))).__getitem__, self.labels)


@dataclass(frozen=True)
class Dataset:
    kind: str
    classes: list[str]
    shape: tuple[int, ...]
    """Of one image."""
    train: Split
    validation: Split | None = None
    test: Split | None = None
    may_flip: bool = True
    """Not if it may hold digits or letters."""
    pixel_ranges: Ranges = field(default_factory=dict)

    def with_validation(self) -> Dataset:
        if self.validation is not None:
            return self
        held = max(min(len(self.train) // 10, MOST_FOR_VALIDATION), 1)
        mixed, places = self.train.shuffled(), torch.arange(len(self.train))
        return replace(self, train=mixed.only(places[held:]), validation=mixed.only(places[:held]))

    def limited(self, limit: int) -> Dataset:
        return self.mapped(lambda x: x.shuffled().only(torch.arange(min(limit, len(x)))))

    def mapped(self, change: Callable[[Split], Split]) -> Dataset:
        validation, test = (None if x is None else change(x) for x in (self.validation, self.test))
        return replace(self, train=change(self.train), validation=validation, test=test)

    @property
    def sizes(self) -> list[int]:
        return [len(split or ()) for split in (self.train, self.validation, self.test)]


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Decoders raise errors of nearly every type on damaged files."""
    try:
        yield
    except MemfitError:
        raise
    except Exception as error:
        raise DataError(
            f"{path} can't be read as {what}; it may be truncated or corrupt "
            f"({first_line(error)}). Replace it with a whole copy."
        ) from error
