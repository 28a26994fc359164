"""What `report` returns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from memfit.utils.text import format_shape, format_table, printable
from memfit.utils.units import format_bytes

GROUPS, REASONS, NAME_WIDTH, OP_WIDTH = 16, 4, 36, 24
"""What a printed report shows at most, so that it fits on a screen."""
_INDEX = re.compile(r"\d+(?=.*\.)|(?<![^.])\d+$")
"""In a module's name. Not the 1 of a last part such as `fc1`, which tells siblings apart."""


@dataclass(frozen=True)
class Row:
    """One tensor that one op saved. Weights and inputs cost nothing and have no row.

    For inference, one op's result.
    """

    module: str
    op: str
    shape: tuple[int, ...]
    bytes: int
    """Its size in plain PyTorch. Two ops that save one tensor each list it."""
    form: str
    """One of "kept", "shape", "code", "recomputed", "offloaded", "tiled" and "pinned".

    For inference, one of "new", "in place", "reused" and "concatenated".
    """
    reason: str = ""
    """Why it is pinned, or why a wide one is not tiled.

    For inference, in how many slices or bands it is made.
    """


@dataclass(frozen=True, repr=False)
class Report:
    plain_bytes: int
    planned_bytes: int
    minimum_bytes: int
    slowdown: float
    plans_made: int
    rows: tuple[Row, ...]
    measured_bytes: int | None = None
    """The peak that the device has shown under this plan. None if it could not be read."""
    host_bytes: int = 0
    """What waits on the host: the activations that are sent there, and the offloaded weights."""

    def to_dict(self) -> dict[str, Any]:
        rows = [asdict(row) | {"shape": list(row.shape)} for row in self.rows]
        return vars(self) | {"rows": rows}

    def __repr__(self) -> str:
        share = self.planned_bytes / max(self.plain_bytes, 1)
        measured = self.measured_bytes
        beside = "" if measured is None else f"measured {format_bytes(measured)}, "
        beside += f"on the host {format_bytes(self.host_bytes)}, " if self.host_bytes else ""
        return (
            f"plain {format_bytes(self.plain_bytes)}, "
            f"planned {format_bytes(self.planned_bytes)} ({share:.0%}), {beside}"
            f"minimum {format_bytes(self.minimum_bytes)}, "
            f"estimated slowdown {self.slowdown:.2f}, plans made: {self.plans_made}"
        )

    def __str__(self) -> str:
        """The summary, and then the layers that hold most, with repeated ones on one line."""
        groups = _grouped(self.rows)
        table = [("module", "op", "largest shape", "bytes", "form")]
        table += map(_line_for, groups[:GROUPS])
        lines = [repr(self), "", format_table(table, right=(3,))] if groups else [repr(self)]
        if rest := [row for group in groups[GROUPS:] for row in group]:
            size = format_bytes(_total(rest))
            lines.append(f"... and {len(rest)} more tensors of {size} in all; `rows` lists each")
        if reasons := _reasons(groups):
            lines += ["", *reasons]
        return "\n".join(lines)


def _total(rows: Sequence[Row]) -> int:
    return sum(row.bytes for row in rows)


def _grouped(rows: Sequence[Row]) -> list[list[Row]]:
    """The largest first."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((_INDEX.sub("*", row.module), row.op), []).append(row)
    return sorted(groups.values(), key=_total, reverse=True)


def _name_of(rows: Sequence[Row]) -> str:
    name = rows[0].module
    if any(row.module != name for row in rows):
        name = _INDEX.sub("*", name)
    while len(name) > NAME_WIDTH and "." in name.lstrip("."):
        name = "..." + name.lstrip(".").partition(".")[2]
    return name or "-"


def _line_for(rows: Sequence[Row]) -> tuple[str, str, str, str, str]:
    largest = max(rows, key=lambda row: row.bytes)
    counts = Counter(row.form for row in rows).most_common()
    forms = ", ".join(f"{count} {form}" for form, count in counts)
    shape, size = format_shape(largest.shape), format_bytes(_total(rows))
    op = largest.op if len(largest.op) <= OP_WIDTH else f"{largest.op[: OP_WIDTH - 3]}..."
    return _name_of(rows), op, shape, size, forms


def _reasons(groups: Sequence[Sequence[Row]]) -> list[str]:
    """Each once, with the largest group that it is given for."""
    lines: dict[str, str] = {}
    for group in groups:
        for row in group:
            if row.reason and row.reason not in lines:
                name = _name_of([each for each in group if each.reason == row.reason])
                lines[row.reason] = printable(f"{name} {row.op}, {row.form}: {row.reason}")
    return [*lines.values()][:REASONS]
