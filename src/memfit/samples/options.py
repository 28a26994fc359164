"""The arguments of `per_sample`, checked."""

from __future__ import annotations

import numbers
import operator
from dataclasses import dataclass
from typing import Any

from memfit.budgets import Budget, parse_budget
from memfit.samples.results import QUANTITIES


@dataclass(frozen=True)
class SampleOptions:
    wanted: frozenset[str]
    reduction: str
    subsample: list[int] | None
    batch_dim: int
    clip: float | None
    budget: Budget | None
    method: str

    @staticmethod
    def checked(
        wanted: tuple[Any, ...],
        reduction: Any,
        subsample: Any,
        batch_dim: Any,
        clip: Any,
        budget: Any,
        method: Any,
    ) -> SampleOptions:
        for quantity in wanted:
            _check_choice("The quantity ", quantity, QUANTITIES)
        if not wanted and clip is None:
            raise ValueError('Say what is wanted, as in per_sample(model, "grad"), or give a clip.')
        _check_choice("reduction=", reduction, ("mean", "sum"))
        _check_choice("method=", method, ("auto", "fast", "lean"))
        if isinstance(batch_dim, bool) or not isinstance(batch_dim, int):
            raise TypeError(f"batch_dim={batch_dim!r} must be a whole number.")
        if clip is not None and (isinstance(clip, bool) or not isinstance(clip, numbers.Real)):
            raise TypeError(f"clip={clip!r} must be a number: the largest norm of a sample.")
        if clip is not None and not float(clip) > 0:
            raise ValueError(f"clip={clip} must be above 0.")
        return SampleOptions(
            frozenset(wanted),
            reduction,
            None if subsample is None else _indices(subsample),
            batch_dim,
            None if clip is None else float(clip),
            None if budget is None else parse_budget(budget),
            method,
        )

    def chosen(self, size: int) -> list[int] | None:
        if self.subsample is None:
            return None
        for index in self.subsample:
            if not -size <= index < size:
                raise ValueError(
                    f"subsample has the index {index}, and the batch has {size} samples."
                )
        return [index % size for index in self.subsample]


def _check_choice(label: str, given: Any, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise ValueError(f"{label}{given!r} is none of {', '.join(map(repr, choices))}.")


def _indices(given: Any) -> list[int]:
    try:
        listed = list(given.tolist() if hasattr(given, "tolist") else given)
        if not any(isinstance(index, bool) for index in listed):
            return list(map(operator.index, listed))
    except TypeError:
        pass
    raise TypeError(f"subsample={given!r} must list indices into the batch, such as [0, 3].")
