"""With no limit given, memfit spends little time. If that saves little, the user hears of it."""

from __future__ import annotations

from memfit.runner.notices import Notices
from memfit.runner.planning.cache import CacheEntry
from memfit.runner.planning.planner import Decision
from memfit.utils.collector import without_collecting
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

LITTLE = 0.7
"""A plan that keeps more of the plain peak saves little, and so does a budget that keeps more of
the plan's."""
LEAST_GAIN = 4 * 2**20
"""Nobody is short of less."""


def suggest_a_budget(entry: CacheEntry, decision: Decision, notices: Notices) -> None:
    settings, plain, planned = entry.settings, decision.planner.plain_bytes, decision.peaks.steady
    has_chosen = settings.limit.is_given or settings.planner or not settings.slowdown_is_default
    if has_chosen or not settings.recompute or not notices.is_new("default"):
        return
    if entry.is_superseded or planned <= max(LITTLE * plain, LEAST_GAIN):
        return
    notices.note("default")  # whatever comes of it, since the search takes a while
    # The least needs the tiles that the first call had, and that the default may have given up.
    planner = (entry.predecessor or entry).planner_for_a_caller_like(decision)
    least = without_collecting(lambda: planner.minimum_bytes)
    if least > min(LITTLE * planned, planned - LEAST_GAIN):
        return
    simulator = planner.simulator
    seconds = simulator.run(simulator.choice_of(planner.smallest)).seconds
    # Not `warnings.warn`: nothing is wrong, so a program that makes warnings errors must go on.
    logger.warning(
        "memfit: with no limit given, this step keeps most of the %s that plain PyTorch takes. "
        'budget="min" would take %s, in about %.1f times the time. For anything between, give '
        "memory= or budget=.",
        format_bytes(plain),
        format_bytes(least),
        max(simulator.slowdown(seconds), 1.0),
    )
