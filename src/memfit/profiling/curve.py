"""`frontier`: memory against time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from memfit.budgets import BUDGETED_SLOWDOWN
from memfit.errors import MemfitError
from memfit.inference.examples import accepting_a_dict
from memfit.plan.search import search
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step import Loss, ProfiledStep
from memfit.profiling.step_analysis import StepAnalysis
from memfit.runner.planning.planner import Planner

BUDGETS = 8
"""How many are tried, in equal ratios from the least to the plain peak."""


class Point(NamedTuple):
    bytes: int
    """A budget that `optimize` can meet."""
    slowdown: float
    """The estimated step time over the plain one."""


@accepting_a_dict
def frontier(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Loss | None = None,
) -> list[Point]:
    """The `(bytes, slowdown)` points that plans can reach, from the least memory to plain PyTorch.

    This runs one forward pass that keeps nothing, and no backward pass.
    """
    with Sandbox(ProfiledStep("frontier", target, args, kwargs, loss)) as sandbox:
        planner = StepAnalysis(sandbox).planner
    if planner is None:
        raise MemfitError(
            "This step has no backward pass, so there is nothing to trade. Call frontier with "
            "gradients enabled, on a model or an input that requires them."
        )
    return points_of(planner)


def points_of(planner: Planner) -> list[Point]:
    """One search for each budget, less the points that are both larger and slower than another."""
    cautious, simulator, plain = planner.cautious, planner.simulator, planner.plain_bytes
    least, hints = cautious.minimum_bytes, [cautious.smallest]
    points = [Point(plain, 1.0)]
    for index in range(BUDGETS if least < plain else 0):
        budget = int(least * (plain / least) ** (index / BUDGETS))
        hints.append(search(simulator, budget, BUDGETED_SLOWDOWN, [hints[0], hints[-1]]))
        decision = planner.decision(hints[-1], searched=True)
        slowdown = simulator.slowdown(decision.seconds)
        points.append(Point(max(decision.peaks.first, least), slowdown))
    front: list[Point] = []
    for point in sorted(points):
        if not front or point.slowdown < front[-1].slowdown:
            front.append(point)
    return front
