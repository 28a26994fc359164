"""A plan's bytes at each op and node, by kind."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from memfit.analysis.analysis import SavedInfo
from memfit.plan import Plan
from memfit.plan.schedule import APPROACH, RUN
from memfit.plan.timeline import FORWARD, Level, levels
from memfit.runner.planning.planner import Planner

STEP_KINDS = ("gradients", "activations", "activation_gradients", "workspace")


class Moment(NamedTuple):
    level: Level
    saved: SavedInfo | None
    """A tensor of the backward node that is next."""
    parts: dict[str, int]


def moments(planner: Planner, plan: Plan | None) -> Iterator[Moment]:
    """Without a plan, those of plain PyTorch."""
    analysis = planner.analysis
    if plan is None:
        simulator, groups = planner.plain, analysis.plain_groups
        choice = simulator.choose(simulator.needed)
    else:
        simulator, groups = planner.simulator, analysis.groups
        choice = simulator.choice_of(plan)
    saves = {saved.save: saved for saved in analysis.saved}
    done = settled = 0
    for level in levels(simulator, choice):
        kind, _, stored, extra = level
        saved = saves[groups[done][0]] if groups[done] else None
        workspace = max(extra - simulator.problem.nodes[done].waiting, 0)
        if kind == FORWARD:
            workspace = extra
        elif kind in (APPROACH, RUN) and saved is None:
            settled, workspace = analysis.gradient_bytes, 0
        elif kind == RUN and saved:
            settled, workspace = saved.load.settled, saved.load.workspace
        elif kind == APPROACH:
            workspace = 0
        gradients = min(settled, extra - workspace)
        sizes = gradients, stored, extra - workspace - gradients, workspace
        yield Moment(level, saved, dict(zip(STEP_KINDS, sizes, strict=True)))
        done += kind == RUN
