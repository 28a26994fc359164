"""Telling the folders of splits from the folders of classes.

People name splits freely, so it goes by the words in a name and by the folders beside it.
`seg_train` is a split next to `seg_test`, and `freight_train` is a class next to `car`.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memfit.datasets.splits import DataError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm"}
)
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
_ROLES = {
    "train": "train|training|trn",
    "validation": "val|valid|validation|validate|dev|eval|evaluation",
    "test": "test|testing|tst|holdout",
    "unused": "pred|predict|predictions?|unlabell?ed",
}
_FILLERS = "set|sets|data|dataset|images|imgs|split|dir|folder"
_LAYOUT = "Lay them out as train/CLASS/*, with val/CLASS/* and test/CLASS/* if you have those"


class SplitFolders(NamedTuple):
    """The class folders of each split."""

    train: list[Path]
    validation: list[Path]
    test: list[Path]


class _Name(NamedTuple):
    role: str | None
    rest: tuple[str, ...]
    """Its other words, such as "seg" in "seg_train"."""


def entries(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave behind."""
    try:
        return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name not in _LITTER)
    except OSError as error:
        raise DataError(f"{folder} can't be read as a folder ({error.strerror}).") from error


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in entries(folder):
        if path.is_dir():
            yield from images_in(path, above | {real})
        elif path.suffix.lower() in SUFFIXES:
            yield path


def class_name(folder: Path) -> str:
    """macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", folder.name)


def layout_of(root: Path, output: Path | None) -> SplitFolders:
    """`output` is where the run writes, which is no class even if it is in `root`."""
    inner = [path for path in subfolders(root) if not (output and _leads_to(path, output))]
    if len(inner) == 1 and subfolders(inner[0]):  # an archive's own folder, or `train` alone
        return layout_of(inner[0], output)
    names = {path: _parsed(path.name) for path in inner}
    trains = [path for path in inner if _is_training_split(path, names)]
    if not trains:  # so "train" may be a class, beside "car" and "ship"
        _check_that_they_are_classes(root, names)
        return SplitFolders(inner, [], [])
    train = _class_folders(_the_one(trains, "train"), set())
    others = ([p for p in inner if names[p].role == role] for role in ("validation", "test"))
    validation, test = (
        _class_folders(_the_one(paths, usual), set(map(class_name, train))) if paths else []
        for paths, usual in zip(others, ("val", "test"), strict=True)
    )
    return SplitFolders(train, validation, test)


def _leads_to(folder: Path, output: Path) -> bool:
    return output.resolve().is_relative_to(folder.resolve()) and not any(images_in(folder))


def _parsed(name: str) -> _Name:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    words = [word for word in words if not re.fullmatch(_FILLERS, word)]
    for (role, pattern), word in itertools.product(_ROLES.items(), words):
        if re.fullmatch(f"({pattern})({_FILLERS})?", word):
            return _Name(role, tuple(other for other in words if other != word))
    return _Name(None, ())


def _is_training_split(folder: Path, names: dict[Path, _Name]) -> bool:
    """`freight_train` is one only if the folders beside it say so."""
    role, rest = names[folder]
    if role != "train" or not subfolders(folder):
        return False
    return not rest or any(
        name.role not in (None, "train") and (name.rest == rest or _share_classes(folder, other))
        for other, name in names.items()
    )


def _the_one(candidates: list[Path], usual: str) -> Path:
    def rank(path: Path) -> tuple[bool, bool]:
        return not path.name.lower().startswith(usual), not path.name.isalpha()

    best = [path for path in candidates if rank(path) == min(map(rank, candidates))]
    if len(best) > 1 and not (best := [p for p in best if p.name.lower() == usual]):
        raise DataError(
            f"{' and '.join(map(str, candidates))} could each be the {usual} split. Rename the "
            f"one to use to {usual}, or merge them."
        )
    return best[0]


def _class_folders(split: Path, classes: set[str]) -> list[Path]:
    """Unpacking an archive often gives `seg_train/seg_train/CLASS`."""
    inner = subfolders(split)
    if len(inner) == 1 and class_name(inner[0]) not in classes:
        deeper = subfolders(inner[0])
        if deeper or inner[0].name == split.name:
            return deeper
    return inner


def _share_classes(one: Path, other: Path) -> bool:
    first, second = ({*map(class_name, _class_folders(each, set()))} for each in (one, other))
    return len(first & second) == min(len(first), len(second)) > 1


def _check_that_they_are_classes(root: Path, names: dict[Path, _Name]) -> None:
    filled = [path for path in names if any(images_in(path))]
    splits = [path for path in filled if names[path].role]
    roles = {names[path].role for path in splits}
    are_alike = len(splits) > 1 and len({names[path].rest for path in splits}) == 1
    if are_alike and (splits == filled or {"train", "validation"} <= roles):
        fault = "have no folder for each class" if "train" in roles else "have no train beside them"
        raise DataError(
            f"In {root}, {_listed(splits)} look like splits and not classes, but {fault}. "
            f"{_LAYOUT}. If they are classes, rename them."
        )
    nested = [p for p in filled if not any(e.suffix.lower() in SUFFIXES for e in entries(p))]
    alike = [path for path in nested if _share_classes(nested[0], path)]
    if len(alike) > max(1, len(filled) / 2):
        raise DataError(
            f"In {root}, {_listed(alike)} each hold {_listed(_class_folders(alike[0], set()))}, so "
            f"either level may be the classes. {_LAYOUT}; CLASS may have folders of its own."
        )


def _listed(folders: list[Path]) -> str:
    return ", ".join(folder.name for folder in folders[:4]) + ", ..." * (len(folders) > 4)
