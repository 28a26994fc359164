"""Image files in a folder for each class, with or without `train`, `val` and `test` above those."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from memfit.datasets.layout import class_name, images_in, layout_of
from memfit.datasets.pixels import decode, ranges_of
from memfit.datasets.splits import DataError, Dataset, Ranges, Split


def read_folders(root: Path, side: int, output: Path | None) -> Dataset | None:
    layout = layout_of(root, output)
    if not any(any(images_in(folder)) for folder in layout.train):
        return None
    classes = sorted(set(map(class_name, layout.train)))
    if len(classes) < 2:
        raise DataError(
            f"{layout.train[0]} is the only class. Add a folder for each of the others."
        )
    labelled = [_labelled(folders, classes) for folders in layout]
    ranges = ranges_of([path for labels in labelled for path in labels])
    train, validation, test = (_split(each, side, ranges) if each else None for each in labelled)
    assert train is not None
    shape = 3, side, side
    return Dataset("image folders", classes, shape, train, validation, test, pixel_ranges=ranges)


def _labelled(folders: list[Path], classes: list[str]) -> dict[Path, int]:
    labels: dict[Path, int] = {}
    for folder in folders:
        if class_name(folder) not in classes:
            raise DataError(f"{folder} is a class with no training images. Add some, or remove it.")
        if not (found := list(images_in(folder))):
            raise DataError(f"{folder} is empty: it has no images. Add some, or remove it.")
        labels |= dict.fromkeys(found, classes.index(class_name(folder)))
    return labels


def _split(labels: dict[Path, int], side: int, ranges: Ranges) -> Split:
    paths = list(labels)

    def images(places: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = pool.map(lambda place: decode(paths[place], side, ranges), places.tolist())
            return torch.stack(list(decoded))

    return Split(images, torch.tensor(list(labels.values())))
