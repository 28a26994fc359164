"""The errors that memfit raises. Wrong arguments get a plain `ValueError` or `TypeError`."""

from __future__ import annotations

from typing import Any


class MemfitError(Exception):
    """Base of all of memfit's errors."""


class BudgetError(MemfitError):
    """No plan fits the budget. `minimum_bytes` is the least budget that one does fit."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes)


class OverwrittenError(MemfitError, RuntimeError):
    """Backward needs a tensor that has changed. A `RuntimeError`, as it is in plain PyTorch."""


def check_version(stored: int, newest: int, what: str = "This model") -> None:
    if stored > newest:
        raise MemfitError(
            f"{what} was saved by a newer memfit (format version {stored}; this one reads up to "
            f"{newest}). Upgrade memfit."
        )
