"""A run's folder: `last.pt`, `best.pt` and `results.csv`.

Each file is replaced in one step, and `last.pt` first. So wherever a run is killed, the other two
can be made again from that one.
"""

from __future__ import annotations

import csv
import io
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import filelock
import torch
from torch import Tensor

from memfit import _torch
from memfit.cli.train.recipe import Recipe
from memfit.cli.usage import UsageError
from memfit.datasets.batches import InputFormat
from memfit.datasets.splits import Ranges
from memfit.device import HOST
from memfit.errors import MemfitError, check_version
from memfit.utils.paths import UnwritableError
from memfit.utils.text import first_line

VERSION = 1
OWN_PREFIX = ".memfit-"
"""Of the files that a run empties and removes. The folder may hold a user's own `.lock`."""


class CheckpointError(MemfitError):
    pass


@dataclass
class Progress:
    history: list[dict[str, Any]] = field(default_factory=list)
    """A row of results for each whole epoch."""
    step: int = 0
    """This and the rest are of the epoch that is under way."""
    loss_sum: float = 0.0
    hits: float = 0.0
    images: float = 0.0
    peak_bytes: int = 0
    seconds: float = 0.0

    @property
    def best(self) -> dict[str, Any]:
        return max(
            self.history, key=lambda row: (row["validation_accuracy"], -row["validation_loss"])
        )


@dataclass
class Checkpoint:
    model: Mapping[str, Tensor]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    recipe: Recipe
    input: InputFormat
    classes: list[str]
    fingerprint: int
    """Of the data."""
    progress: Progress
    pixel_ranges: Ranges

    def write(self, file: IO[bytes]) -> None:
        plain = {name: asdict(getattr(self, name)) for name in ("recipe", "input", "progress")}
        about = {"version": VERSION, "epoch": len(self.progress.history)}
        stored = _torch.map_tensors(Tensor.cpu, about | vars(self) | plain)
        vars(stored["model"]).update(vars(self.model))  # the modules' own format versions
        torch.save(stored, file)

    @staticmethod
    def read(path: Path) -> Checkpoint:
        try:
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():  # torch does not look at the checksums
                    raise ValueError(f"{damaged} has the wrong checksum")
            stored = torch.load(path, map_location=HOST, weights_only=True)
        except Exception as error:
            raise CheckpointError(
                f"{path} is truncated, corrupt or no checkpoint ({first_line(error)}). Copy "
                "best.pt over it to resume from there, or start again with --overwrite."
            ) from error
        try:
            if not isinstance(stored, dict):
                raise TypeError(f"it holds a {type(stored).__name__}")
            check_version(stored["version"], VERSION, str(path))
            return Checkpoint(
                stored["model"],
                stored["optimizer"],
                stored["scaler"],
                Recipe(**stored["recipe"]),
                InputFormat(**stored["input"]),
                stored["classes"],
                stored["fingerprint"],
                Progress(**stored["progress"]),
                stored.get("pixel_ranges", {}),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is not a checkpoint of memfit train ({first_line(error)}). "
                "Give a new folder to --save."
            ) from error


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._undo = path, ExitStack()
        self.last, self.best, self.results = (
            path / name for name in ("last.pt", "best.pt", "results.csv")
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def open(self, resume: bool, overwrite: bool) -> Checkpoint | None:
        self._lock()
        if resume and self.last.exists():
            return Checkpoint.read(self.last)
        found = [path for path in (self.last, self.best, self.results) if path.exists()]
        if found and not overwrite:
            way_on = "Go on with --resume" if self.last.exists() else "Put its last.pt back"
            raise UsageError(
                f"{found[0]} exists, so {self.path} holds a run already. {way_on}, replace it with "
                "--overwrite, or give a new folder to --save."
            )
        return None

    def _lock(self) -> None:
        lock = filelock.FileLock(self.path / f"{OWN_PREFIX}train.lock", timeout=0)
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True)
                self._undo.callback(_try_to, self.path.rmdir)  # if nothing has come of the run
            self._undo.enter_context(lock)
            self._undo.callback(_try_to, Path(lock.lock_file).unlink)
        except filelock.Timeout as error:
            raise UsageError(
                f"Another run is writing to {self.path}. End it, or give a new folder to --save."
            ) from error
        except OSError as error:
            raise UnwritableError(
                f"--save {self.path} can't be written to ({error.strerror}). Name a folder that "
                "you may write to."
            ) from error

    def clear(self) -> None:
        for path in (self.results, self.best, self.last):
            path.unlink(missing_ok=True)

    def save(self, checkpoint: Checkpoint) -> None:
        _replace(self.last, checkpoint.write)
        self.derive(checkpoint)

    def derive(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.progress
        if not progress.history:
            return
        if progress.step == 0 and progress.best is progress.history[-1]:
            _replace(self.best, checkpoint.write)
        table = csv.DictWriter(text := io.StringIO(), progress.history[0], lineterminator="\n")
        table.writeheader()
        table.writerows(progress.history)
        _replace(self.results, lambda file: file.write(text.getvalue().encode()))


def _try_to(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def _replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_name(f"{OWN_PREFIX}{path.stem}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise UnwritableError(
            f"{path} can't be written ({first_line(error)}). Make room, and go on with --resume."
        ) from error
    finally:
        _try_to(partial.unlink)
