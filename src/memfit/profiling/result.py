"""`Profile`."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from memfit.profiling.curve import Point
from memfit.profiling.optimizers import OptimizerMemory
from memfit.profiling.page import page_of
from memfit.profiling.rows import ModuleRow, SavedRow
from memfit.profiling.summary import headline, summary_of
from memfit.profiling.timeline import TimelineEntry, peak_of
from memfit.utils.paths import check_writable


@dataclass(frozen=True, repr=False)
class Variant:
    """The step in plain PyTorch, or optimized."""

    timeline: list[TimelineEntry]
    predicted: bool
    """Whether it comes from the tape, and not from a step that ran."""
    slowdown: float = 1.0
    host_bytes: int = 0
    """What waits on the host, as in a `Report`."""

    @property
    def peak_bytes(self) -> int:
        return peak_of(self.timeline).bytes

    def to_dict(self) -> dict[str, Any]:
        timeline = [vars(entry) | {"bytes": entry.bytes} for entry in self.timeline]
        return vars(self) | {"peak_bytes": self.peak_bytes, "timeline": timeline}


@dataclass(frozen=True, repr=False)
class Profile:
    """Where one step's memory goes."""

    title: str
    device: str
    is_optimized: bool
    plain: Variant
    optimized: Variant | None
    """For a plain model, what `advised` would give. None if there is no backward pass."""
    advised: str
    """A call of `optimize`, as text."""
    minimum_bytes: int | None
    """The least budget that `optimize` can meet."""
    resident: dict[str, int]
    """The bytes of the parameters and the buffers."""
    input_bytes: int
    modules: list[ModuleRow]
    optimizer: OptimizerMemory | None
    notes: list[str]
    _find_frontier: Callable[[], list[Point]]

    @property
    def _own(self) -> Variant:
        return self.optimized if self.is_optimized and self.optimized else self.plain

    @property
    def timeline(self) -> list[TimelineEntry]:
        return self._own.timeline

    @property
    def predicted(self) -> bool:
        return self._own.predicted

    @property
    def peak(self) -> TimelineEntry:
        return peak_of(self.timeline)

    @property
    def peak_bytes(self) -> int:
        """The most that the step allocates. Parameters, buffers and inputs come on top."""
        return self._own.peak_bytes

    @property
    def breakdown(self) -> dict[str, int]:
        """The bytes of each kind, at the peak."""
        return self.resident | self.peak.breakdown

    @property
    def total_bytes(self) -> int:
        return sum(self.breakdown.values()) + self.input_bytes

    @property
    def saved(self) -> list[SavedRow]:
        return [row for module in self.modules for row in module.saved]

    @functools.cached_property
    def frontier(self) -> list[Point]:
        """Searched for when it is first asked for."""
        return self._find_frontier()

    def to_dict(self) -> dict[str, Any]:
        """Lists, dicts, numbers and strings, as for JSON."""
        names = "title device is_optimized predicted peak_bytes total_bytes input_bytes breakdown"
        names += " minimum_bytes"
        return {name: getattr(self, name) for name in names.split()} | {
            "modules": _as_lists([asdict(module) for module in self.modules]),
            "timeline": self._own.to_dict()["timeline"],
            "plain": self.plain.to_dict(),
            "optimized": self.optimized and self.optimized.to_dict(),
            "optimizer": self.optimizer and asdict(self.optimizer),
            "notes": list(self.notes),
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a report that needs no other file and no network."""
        check_writable(Path(path))
        Path(path).write_text(page_of(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        # In a frame, so that the notebook's styles and scripts and the report's don't meet.
        return (
            f'<iframe title="memfit profile" sandbox="allow-scripts" allow="clipboard-write" '
            f'style="width: 100%; height: 760px; border: 0" '
            f'srcdoc="{html.escape(page_of(self))}"></iframe>'
        )

    def __repr__(self) -> str:
        return headline(self)

    def __str__(self) -> str:
        return summary_of(self)


def _as_lists(nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _as_lists(item) for key, item in nested.items()}
    return list(map(_as_lists, nested)) if isinstance(nested, list | tuple) else nested
