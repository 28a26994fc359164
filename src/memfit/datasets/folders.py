"""Image files in a folder for each class, with or without `train`, `val` and `test` above those."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from memfit.datasets.splits import DataError, Dataset, Split, reading

SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".ppm",
        ".pgm",
        ".pbm",
    ]
)
_SPLITS = ("train", "training"), ("val", "valid", "validation"), ("test", "testing")
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


def entries(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave behind."""
    try:
        return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name not in _LITTER)
    except OSError as error:
        raise DataError(f"{folder} can't be read as a folder ({error.strerror}).") from error


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def read_folders(root: Path, side: int, output: Path | None) -> Dataset | None:
    """`output` is where the run writes, which is no class even if it is in `root`."""
    inner = [path for path in subfolders(root) if not (output and _leads_to(path, output))]
    if len(inner) == 1 and subfolders(inner[0]):  # an archive's own folder, or `train` alone
        return read_folders(inner[0], side, output)
    train, validation, test = (
        next((path for path in inner if path.name.lower() in names), None) for names in _SPLITS
    )
    if not (train and subfolders(train)):  # so "train" is a class, beside "car" and "ship"
        train = validation = test = None
    folders = subfolders(train) if train else inner
    if not any(next(_images_in(folder), None) for folder in folders):
        return None
    classes = sorted({_name(folder) for folder in folders})
    if len(classes) < 2:
        raise DataError(f"{folders[0]} is the only class. Add a folder for each of the others.")
    to_validate, to_test = (
        _split(found, classes, side) if path and (found := subfolders(path)) else None
        for path in (validation, test)
    )
    return Dataset(
        "image folders",
        classes,
        (3, side, side),
        _split(folders, classes, side),
        to_validate,
        to_test,
    )


def _leads_to(folder: Path, output: Path) -> bool:
    return output.resolve().is_relative_to(folder.resolve()) and not any(_images_in(folder))


def _name(folder: Path) -> str:
    """macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", folder.name)


def _images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in entries(folder):
        if path.is_dir():
            yield from _images_in(path, above | {real})
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _split(folders: list[Path], classes: list[str], side: int) -> Split:
    paths: list[Path] = []
    labels: list[int] = []
    for folder in folders:
        if _name(folder) not in classes:
            raise DataError(f"{folder} is a class with no training images. Add some, or remove it.")
        if not (found := list(_images_in(folder))):
            raise DataError(f"{folder} is empty: it has no images. Add some, or remove it.")
        paths += found
        labels += [classes.index(_name(folder))] * len(found)

    def images(places: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = pool.map(lambda place: _decode(paths[place], side), places.tolist())
            return torch.stack(list(decoded))

    return Split(images, torch.tensor(labels))


def _decode(path: Path, side: int) -> Tensor:
    """The central square, upright, in RGB, on white where it is transparent."""
    with reading(path, "an image"), Image.open(path) as file:
        file.draft(None, (2 * side, 2 * side))
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        square = ImageOps.fit(image.convert("RGB"), (side, side))
        return torch.from_numpy(np.array(square)).permute(2, 0, 1)
