"""A plan's bytes at each op and node. The simulator adds up the same, and keeps only the peak."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memfit.plan.schedule import trace
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import CODE

FORWARD = -1
"""Beside the schedule's kinds of event: an op's first run, or after the last op the return."""


class Level(NamedTuple):
    kind: int
    subject: int
    stored: int
    """Bytes of activations."""
    extra: int
    """Bytes of gradients and workspaces."""


def levels(simulator: Simulator, choice: Choice) -> Iterator[Level]:
    tables, scratch, problem = simulator.tables, simulator.scratch, simulator.problem
    simulator.run(choice)
    # These also have the weights that stay, and the copies that are under way.
    op_levels, event_levels = scratch.op_levels.tolist(), scratch.event_levels.tolist()
    arguments = choice.forms, choice.drops, simulator.order, simulator.held, choice.forms[:0]
    count, _, _ = trace(tables, scratch, *arguments)
    values = tables.values
    forms = choice.forms * (scratch.states["used"] | values["forced"])

    def by_release(sizes: np.ndarray) -> np.ndarray:
        return np.bincount(values["released"], sizes, len(tables.ops) + 1).astype(np.int64)

    encoding = by_release((forms == CODE) * (values["bytes"] + values["code_workspace"])).tolist()
    for index, op in enumerate(problem.ops):
        is_encoding = op.before + encoding[index] > op.after + op.workspace
        workspace = 0 if is_encoding else op.workspace
        yield Level(FORWARD, index, op_levels[index] - workspace, workspace)
    end = len(problem.ops)
    yield Level(FORWARD, end, op_levels[end] - encoding[end], encoding[end])

    stored = problem.ballast
    for index, (gained, lost, extra, kind, subject) in enumerate(scratch.events[:count].tolist()):
        stored += gained
        level = event_levels[index] if event_levels else stored + extra
        yield Level(kind, subject, level - max(extra, 0), max(extra, 0))
        stored -= lost
