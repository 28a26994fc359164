"""Telling which kind of data set a folder holds."""

from __future__ import annotations

import math
from pathlib import Path

from memfit.datasets import packed
from memfit.datasets.folders import read_folders
from memfit.datasets.layout import SUFFIXES, entries, subfolders
from memfit.datasets.splits import DataError, Dataset, Split

DEPTH = 2
"""torchvision puts its downloads in `root/FashionMNIST/raw`."""
MOST_DECODED = 2**30
"""Bytes. More than that are decoded anew for each batch."""
_KINDS = (
    "Give a folder with CIFAR-10 or 100, SVHN's .mat files, IDX files such as "
    "train-images-idx3-ubyte.gz, or a folder of images for each class."
)


def read(root: Path, side: int, limit: int | None = None, output: Path | None = None) -> Dataset:
    """Always with a validation split. Image files are scaled to `side`."""
    if not root.is_dir():
        raise DataError(f"{root} {'is no folder' if root.exists() else 'does not exist'}. {_KINDS}")
    arrays = _read_packed(root)
    data = arrays or read_folders(root, side, output)
    if data is None:
        raise DataError(f"{_why_not(root)} {_KINDS}")
    data = data.with_validation()
    if not data.train:
        raise DataError(f"{root} has one image, and none is left to validate on. Add more.")
    data = data if limit is None else data.limited(limit)
    if arrays or sum(data.sizes) * math.prod(data.shape) > MOST_DECODED:
        return data
    return data.mapped(Split.in_memory)


def _read_packed(root: Path) -> Dataset | None:
    level = [root]
    for _ in range(DEPTH + 1):
        found = {folder: data for folder in level if (data := _read_packed_in(folder))}
        if len(found) > 1:
            names = " and ".join(map(str, found))
            raise DataError(f"{root} holds several data sets: {names}. Give one of those.")
        if found:
            return found.popitem()[1]
        level = [inner for folder in level for inner in subfolders(folder)]
    return None


def _read_packed_in(folder: Path) -> Dataset | None:
    files = {
        path.name.lower(): path
        for path in entries(folder)
        if path.suffix.lower() not in SUFFIXES and path.is_file()
    }
    return packed.read_idx(files) or packed.read_cifar(files) or packed.read_svhn(files)


def _why_not(root: Path) -> str:
    found = entries(root)
    if not found:
        return f"{root} is empty."
    for path in found:
        if path.name.lower().endswith((".tar.gz", ".tgz", ".tar", ".zip")):
            return f"{path} is an archive. Unpack it first."
        if path.suffix.lower() in SUFFIXES:
            return f"The images in {root} have no classes."
    return f"{root} has no training images."
