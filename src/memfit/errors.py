"""The errors that memfit raises. Wrong arguments get a plain `ValueError` or `TypeError`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


class MemfitError(Exception):
    """Base of all of memfit's errors."""


class BudgetError(MemfitError):
    """No plan fits. `minimum_bytes` is the least `budget` or `memory` that one does fit.

    For a training step, `parts` divides those bytes by kind, and `modules` tells where they lie.
    """

    def __init__(
        self,
        message: str,
        minimum_bytes: int,
        parts: Mapping[str, int] | None = None,
        modules: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes
        self.parts, self.modules = dict(parts or {}), dict(modules or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes, self.parts, self.modules)


class OverwrittenError(MemfitError, RuntimeError):
    """Backward needs a tensor that has changed. A `RuntimeError`, as it is in plain PyTorch."""


class UnsupportedTorchError(MemfitError):
    """torch is not as memfit knows it. The argument says what it lacks or does."""

    def __str__(self) -> str:
        return (
            f"torch {version('torch')} {self.args[0]}. memfit works with torch 2.11 to 2.14: "
            "install one of those, or a newer memfit."
        )


def check_version(stored: int, newest: int, what: str = "This model") -> None:
    if stored > newest:
        raise MemfitError(
            f"{what} was saved by a newer memfit (format version {stored}; this one reads up to "
            f"{newest}). Upgrade memfit."
        )
