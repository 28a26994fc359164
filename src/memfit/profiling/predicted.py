"""A step's timeline from the simulator, for a step that is not run.

The call and its loss are simulated apart. The loss's forward and backward go between the call's
two passes, on top of the activations that the call holds there.
"""

from __future__ import annotations

from collections.abc import Iterator

from memfit.ops import op_info
from memfit.plan.schedule import DECODE, DECODE_FOR_NODE, ENCODE, REPLAY, RUN
from memfit.plan.timeline import FORWARD
from memfit.profiling.module_tracker import LOSS
from memfit.profiling.step_analysis import StepAnalysis, TapedCall
from memfit.profiling.timeline import TimelineEntry
from memfit.runner.breakdown import moments
from memfit.runner.planning.planner import Decision

_CODING = {ENCODE: "encode", DECODE: "decode", DECODE_FOR_NODE: "decode"}


def predicted_timeline(
    analysis: StepAnalysis, decision: Decision | None = None
) -> list[TimelineEntry]:
    """Without a decision, that of plain PyTorch."""
    call = list(_entries(analysis.call, None if decision is None or decision.is_idle else decision))
    middle = sum(entry.phase == "forward" for entry in call)
    loss = []
    for entry in _entries(analysis.loss, None) if analysis.loss.planner else ():
        is_forward = entry.phase == "forward"
        below = call[middle - is_forward].breakdown["activations"]
        breakdown = entry.breakdown | {"activations": entry.breakdown["activations"] + below}
        loss.append(TimelineEntry("loss" if is_forward else entry.phase, LOSS, entry.op, breakdown))
    return [*call[:middle], *loss, *call[middle:]]


def _entries(taped: TapedCall, decision: Decision | None) -> Iterator[TimelineEntry]:
    assert taped.planner
    ops = [op_info(op.func).name for op in taped.planner.analysis.ops]
    planner, plan = (decision.planner, decision.plan) if decision else (taped.planner, None)
    for (kind, subject, _, _), saved, parts in moments(planner, plan):
        phase, module, op = "backward", saved.module if saved else "", ""
        if kind == FORWARD:
            phase, module = "forward", taped.module_of(subject)
            op = ops[subject] if subject < len(ops) else ""
        elif kind == REPLAY:
            phase, module, op = "recompute", taped.module_of(subject), ops[subject]
        elif kind in _CODING:
            phase, op = "recompute", _CODING[kind]
        elif kind == RUN and saved:
            op = saved.op
        if kind != RUN or saved:
            yield TimelineEntry(phase, module, op, parts)
