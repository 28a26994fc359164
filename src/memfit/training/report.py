"""What became of a call's saved tensors."""

from __future__ import annotations

from operator import itemgetter

from memfit.reports import Report, Row
from memfit.training.analysis.analysis import SavedInfo
from memfit.training.planning.planner import Decision


def report_of(decision: Decision, refilled: bool, minimum_bytes: int, plans_made: int) -> Report:
    planned = decision.peaks.first if refilled else decision.peaks.steady
    analysis = decision.analysis
    rows = [(s.save, _row(s, decision)) for s in analysis.saved if not s.is_operand]
    for _, module, op, layout, _, place in analysis.deferred:
        rows.append((place, Row(module, op, tuple(layout.size), layout.nbytes, "tiled")))
    return Report(
        decision.planner.plain_bytes,
        decision.planner.plain_bytes if decision.is_idle and not refilled else planned,
        minimum_bytes,
        decision.slowdown,
        plans_made,
        tuple(row for _, row in sorted(rows, key=itemgetter(0))),
    )


def form_of(saved: SavedInfo, decision: Decision) -> str:
    if saved.shape_only:
        return "shape"
    if saved.value in decision.plan.coded:
        return "code"
    if saved.must_save and decision.planner.settings.recompute:
        return "pinned"
    return "kept" if saved.value in decision.plan.kept else "recomputed"


def _row(saved: SavedInfo, decision: Decision) -> Row:
    form = form_of(saved, decision)
    reason = (saved.must_save or "") if form == "pinned" else ""
    return Row(saved.module, saved.op, tuple(saved.layout.size), saved.layout.nbytes, form, reason)
