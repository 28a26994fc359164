"""Formats that pack many images into a file: IDX, CIFAR and SVHN.

Each reader is given a folder's files by lower-case name, and returns None if they are not its kind.
"""

from __future__ import annotations

import gzip
import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memfit.datasets.splits import DataError, Dataset, Split, reading

Files = dict[str, Path]
Arrays = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]
"""Images as `(count, channels, height, width)`, and labels."""

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
_IDX_IMAGES = r"(.*)train-images[-.]idx[34]-ubyte(\.gz)?"


def read_idx(files: Files) -> Dataset | None:
    prefixes = {match[1] for name in files if (match := re.fullmatch(_IDX_IMAGES, name))}
    if not prefixes:
        return None
    folder, prefix = next(iter(files.values())).parent, min(prefixes)
    if len(prefixes) > 1:
        raise DataError(
            f"{folder} holds several data sets ({', '.join(sorted(prefixes))}). "
            "Put the files of one in a folder of their own."
        )

    def pair(split: str) -> Arrays | None:
        images, labels = (
            _matching(files, rf"{re.escape(prefix)}({split})-{part}[-.]idx\d-ubyte(\.gz)?")
            for part in ("images", "labels")
        )
        if images and labels:
            return _idx_pair(images[0], labels[0])
        if images or labels:
            missing = "labels" if images else "images"
            raise DataError(f"{[*images, *labels][0]} has no file of {missing} beside it. Add it.")
        return None

    train, test = pair("train"), pair("t10k|test")
    assert train is not None
    if test and test[0].shape[1:] != train[0].shape[1:]:
        raise DataError(f"The test images in {folder} are of another size than the training ones.")
    return _dataset("IDX", [train], [test] if test else [], may_flip=False)


def _idx_pair(images_path: Path, labels_path: Path) -> Arrays:
    images, labels = _idx_array(images_path, (3, 4)), _idx_array(labels_path, (1,))
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels. "
            "Use files that belong together."
        )
    return images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2), labels


def _idx_array(path: Path, ranks: tuple[int, ...]) -> np.ndarray[Any, Any]:
    with reading(path, "an IDX file"):
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):  # browsers unzip files and keep their names
            raw = gzip.decompress(raw)
        if len(raw) < 4 or raw[:3] != b"\0\0\x08" or raw[3] not in ranks:
            raise ValueError(f"its header is not that of bytes in {ranks[0]} dimensions")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
        data = np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3])
        if len(data) != math.prod(shape) or not len(data):
            raise ValueError(f"it has {len(data)} bytes for a shape of {shape}")
        return data.reshape(shape)


def read_cifar(files: Files) -> Dataset | None:
    layouts: list[tuple[int, str, Callable[[Path], Arrays]]] = [
        (10, "", partial(_pickled, key="labels")),
        (100, "", partial(_pickled, key="fine_labels")),
        (10, ".bin", partial(_records, label_bytes=1)),
        (100, ".bin", partial(_records, label_bytes=2)),
    ]
    for classes, suffix, decode in layouts:
        train, test = (r"data_batch_\d+", "test_batch") if classes == 10 else ("train", "test")
        if found := _matching(files, train + re.escape(suffix)):
            kind = f"CIFAR-{classes}"
            train_parts = [_checked(path, kind, classes, decode) for path in found]
            names = [*(_CIFAR_BATCHES if classes == 10 else [train]), test]
            if missing := [name + suffix for name in names if name + suffix not in files]:
                raise DataError(
                    f"{found[0].parent} holds {kind} without {', '.join(missing)}. Unpack the "
                    "whole archive again. To train on fewer images, give --limit."
                )
            test_part = _checked(files[test + suffix], kind, classes, decode)
            return _dataset(kind, train_parts, [test_part], classes)
    return None


class _ArrayUnpickler(pickle.Unpickler):
    """A downloaded pickle must not get to run code."""

    _NUMPY = frozenset({"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"})

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.partition(".")[0] == "numpy" and name in self._NUMPY
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not an array")
        return super().find_class(module, name)


def _pickled(path: Path, key: str) -> Arrays:
    with path.open("rb") as file:
        stored = _ArrayUnpickler(file, encoding="latin1").load()
    batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in stored.items()}
    return np.asarray(batch["data"]).reshape(-1, *_CIFAR_SHAPE), np.asarray(batch[key])


def _records(path: Path, label_bytes: int) -> Arrays:
    rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + math.prod(_CIFAR_SHAPE))
    return rows[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE), rows[:, label_bytes - 1]


def read_svhn(files: Files) -> Dataset | None:
    train, test = (_matching(files, rf"{split}_32x32\.mat") for split in ("train", "test"))
    if not train:
        return None
    from scipy.io import loadmat

    def decode(path: Path) -> Arrays:
        with path.open("rb") as file:
            stored = loadmat(file)
        digits = stored["y"].ravel().astype(np.int64)
        return stored["X"].transpose(3, 2, 0, 1), np.where(digits == 10, 0, digits)

    parts = [[_checked(path, "SVHN", 10, decode) for path in paths] for paths in (train, test)]
    return _dataset("SVHN", parts[0], parts[1], 10, may_flip=False)


def _matching(files: Files, pattern: str) -> list[Path]:
    return [files[name] for name in sorted(files) if re.fullmatch(pattern, name)]


def _checked(path: Path, kind: str, classes: int, decode: Callable[[Path], Arrays]) -> Arrays:
    with reading(path, kind):
        images, labels = decode(path)
        if images.dtype != np.uint8 or images.shape[1:] != _CIFAR_SHAPE:
            raise ValueError("its images are not 32x32 bytes in three colours")
        if labels.shape != (len(images),) or not len(images):
            raise ValueError(f"it has {len(images)} images and {labels.size} labels")
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"it has labels outside 0 to {classes - 1}")
        return images, labels


def _dataset(
    kind: str, train: list[Arrays], test: list[Arrays], classes: int = 0, may_flip: bool = True
) -> Dataset:
    count = classes or 1 + max(int(labels.max()) for _, labels in train + test)
    names, shape = [str(label) for label in range(count)], train[0][0].shape[1:]
    return Dataset(
        kind, names, shape, _split(train), None, _split(test) if test else None, may_flip
    )


def _split(parts: list[Arrays]) -> Split:
    images, labels = (torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True))
    return Split(images.__getitem__, labels.long())
