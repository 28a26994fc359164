"""What `report` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from memfit.utils.text import format_shape, format_table
from memfit.utils.units import format_bytes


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
        table = [("module", "op", "shape", "bytes", "form")]
        for row in self.rows:
            shape = format_shape(row.shape)
            form = f"{row.form}: {row.reason}" if row.reason else row.form
            table.append((row.module or "-", row.op, shape, format_bytes(row.bytes), form))
        return f"{format_table(table)}\n\n{self!r}"
