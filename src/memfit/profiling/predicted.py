"""A step's timeline from the simulator, for a step that is not run."""

from __future__ import annotations

from collections.abc import Iterator

from memfit.ops import op_info
from memfit.plan.schedule import APPROACH, DECODE, ENCODE, LEND, REPLAY, RUN
from memfit.plan.timeline import FORWARD, levels
from memfit.profiling.moments import STEP_KINDS, Moment
from memfit.profiling.study import Part, Study
from memfit.profiling.watch import LOSS
from memfit.training.planning.planner import Decision

_CODING = {ENCODE: "encode", DECODE: "decode", LEND: "decode"}


def predicted_timeline(study: Study, decision: Decision | None = None) -> list[Moment]:
    """Without a decision, that of plain PyTorch."""
    call = list(_moments(study.call, None if decision is None or decision.is_idle else decision))
    turn = sum(moment.phase == "forward" for moment in call)
    loss = []
    for moment in _moments(study.loss, None) if study.loss.planner else ():
        is_forward = moment.phase == "forward"
        below = call[turn - is_forward].breakdown["activations"]
        breakdown = moment.breakdown | {"activations": moment.breakdown["activations"] + below}
        loss.append(Moment("loss" if is_forward else moment.phase, LOSS, moment.op, breakdown))
    return [*call[:turn], *loss, *call[turn:]]


def _moments(part: Part, decision: Decision | None) -> Iterator[Moment]:
    assert part.planner
    analysis = part.planner.analysis
    if decision:
        simulator, groups = decision.simulator, analysis.groups
        choice = simulator.choice_of(decision.plan)
    else:
        simulator, groups = part.planner.plain, analysis.plain_groups
        choice = simulator.choose(simulator.needed)
    saves = {saved.save: saved for saved in analysis.saved}
    ops = [op_info(call[0]).name for call in analysis.calls]  # type: ignore[index]
    done = settled = 0
    for kind, subject, stored, extra in levels(simulator, choice):
        node = simulator.problem.nodes[done]
        saved = saves[groups[done][0]] if groups[done] else None
        phase, module, op = "backward", saved.module if saved else "", ""
        workspace = max(extra - node.waiting, 0)
        if kind == FORWARD:
            phase, module, workspace = "forward", part.module_of(subject), extra
            op = ops[subject] if subject < len(ops) else ""
        elif kind == REPLAY:
            phase, module, op = "recompute", part.module_of(subject), ops[subject]
        elif kind in _CODING:
            phase, op = "recompute", _CODING[kind]
        elif saved is None:
            settled, workspace = analysis.gradient_bytes, 0
        elif kind == RUN:
            op, settled, workspace = saved.op, saved.load.settled, saved.load.workspace
        elif kind == APPROACH:
            workspace = 0
        gradients = min(settled, extra - workspace)
        sizes = gradients, stored, extra - workspace - gradients, workspace
        if kind != RUN or saved:
            yield Moment(phase, module, op, dict(zip(STEP_KINDS, sizes, strict=True)))
        done += kind == RUN
