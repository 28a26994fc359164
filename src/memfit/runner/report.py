"""What became of a call's saved tensors."""

from __future__ import annotations

import math
from dataclasses import replace

from memfit.analysis.analysis import SavedInfo
from memfit.analysis.stages import DeferredInfo
from memfit.reports import Report, Row
from memfit.runner.planning.planner import Decision
from memfit.runner.planning.tilings import wide_values
from memfit.tiling.tiler import LEAST_BYTES

WIDE_SHARE = 16


def report_of(decision: Decision, refilled: bool, minimum_bytes: int, plans_made: int) -> Report:
    planned = decision.peaks.first if refilled else decision.peaks.steady
    if decision.is_idle:  # it takes what plain PyTorch does, and not the allocator's worst case
        planned += decision.planner.plain_bytes - decision.peaks.steady
    return Report(
        decision.planner.plain_bytes,
        planned,
        minimum_bytes,
        decision.slowdown,
        plans_made,
        _rows(decision),
        host_bytes=host_bytes_of(decision),
    )


def host_bytes_of(decision: Decision) -> int:
    """The activations that it sends, and the offloaded weights that it reads."""
    values, sizes = decision.simulator.problem.values, decision.analysis.value_bytes
    weights = [index for index, value in enumerate(values) if value.weight == index]
    return sum(sizes[value] for value in (*decision.plan.offloaded, *weights))


def form_of(saved: SavedInfo, decision: Decision) -> str:
    if saved.shape_only:
        return "shape"
    weight = decision.simulator.problem.values[saved.value].weight
    if weight is not None:
        return "kept" if weight in decision.plan.resident else "offloaded"
    if saved.value in decision.plan.offloaded:
        return "offloaded"
    if saved.value in decision.plan.coded:
        return "code"
    if saved.must_save and decision.planner.settings.recompute:
        return "pinned"
    return "kept" if saved.value in decision.plan.kept else "recomputed"


def _rows(decision: Decision) -> tuple[Row, ...]:
    saves = decision.analysis.saved_in_plain_pytorch()
    rows, wide = [_row(saved, decision) for saved in saves], wide_values(decision.analysis)
    # Only a tensor that is much of the peak makes anyone wonder.
    largest = max((row.bytes for row in rows), default=0)
    least = max(LEAST_BYTES, largest // 2, decision.peaks.steady // WIDE_SHARE)
    for index, (saved, row) in enumerate(zip(saves, rows, strict=True)):
        is_whole = row.form in ("kept", "pinned", "recomputed", "offloaded")
        if is_whole and isinstance(saved, SavedInfo) and row.bytes >= least:
            reasons = row.reason, _why_whole(saved, saved.value in wide, decision)
            rows[index] = replace(row, reason="; ".join(filter(None, reasons)))
    return tuple(rows)


def _why_whole(saved: SavedInfo, could_be_deferred: bool, decision: Decision) -> str:
    analysis, settings = decision.analysis, decision.planner.settings
    if settings.exact or not settings.recompute:
        return "tiles need exact=False" if could_be_deferred and settings.recompute else ""
    if op := analysis.tile_obstacles.get(math.prod(saved.layout.size)):
        return f"not tiled, since {op} needs it whole"
    if could_be_deferred:
        return "not tiled, since that would gain nothing"
    return "not tiled, since no wide product or lookup leads to it"


def _row(saved: SavedInfo | DeferredInfo, decision: Decision) -> Row:
    if isinstance(saved, DeferredInfo):
        return Row(saved.module, saved.op, tuple(saved.layout.size), saved.layout.nbytes, "tiled")
    form = form_of(saved, decision)
    reason = (saved.must_save or "") if form == "pinned" else ""
    return Row(saved.module, saved.op, tuple(saved.layout.size), saved.layout.nbytes, form, reason)
