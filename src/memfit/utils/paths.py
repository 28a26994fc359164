"""Checking where output is to go, before the work that makes it."""

from __future__ import annotations

import tempfile
from pathlib import Path

from memfit.errors import MemfitError


class UnwritableError(MemfitError, OSError):
    pass


def check_writable(path: Path) -> None:
    """Leaves a file that is there as it is, and makes none."""
    try:
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnwritableError(
            f"{str(path)!r} can't be written ({cause}). Name a file in a folder that exists and "
            "that you may write to."
        ) from error


def make_folder(folder: Path) -> None:
    """With its parents, if it is not there. Files can then be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnwritableError(
            f"No files can be made in {str(folder)!r} ({cause}). Name a writable folder."
        ) from error
