"""A plan's bytes at each op and node. The simulator adds up the same, and keeps only the peak."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memfit.plan.schedule import trace
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import CODE, WHOLE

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
    count, _, _ = trace(tables, scratch, *choice, simulator.order, simulator.held, choice.forms[:0])
    values = tables.values
    forms = choice.forms * (scratch.states["used"] | values["forced"])

    def by_release(sizes: np.ndarray) -> np.ndarray:
        return np.bincount(values["released"], sizes, len(tables.ops) + 1).astype(np.int64)

    added = by_release((forms == WHOLE) * values["bytes"] + (forms == CODE) * values["code_bytes"])
    encoding = by_release((forms == CODE) * (values["bytes"] + values["code_workspace"])).tolist()
    kept = np.cumsum(added).tolist()
    for index, op in enumerate(problem.ops):
        if op.before + encoding[index] > op.after + op.workspace:
            yield Level(FORWARD, index, kept[index] + op.before + encoding[index], 0)
        else:
            yield Level(FORWARD, index, kept[index] + op.after, op.workspace)
    end = len(problem.ops)
    yield Level(FORWARD, end, kept[end] + problem.returned, encoding[end])

    stored = problem.ballast
    for gained, lost, extra, kind, subject in scratch.events[:count].tolist():
        stored += gained
        yield Level(kind, subject, stored + min(extra, 0), max(extra, 0))
        stored -= lost
