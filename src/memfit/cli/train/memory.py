"""`--budget` and `--batch-size max`."""

from __future__ import annotations

import math
import sys
import warnings
from operator import itemgetter
from typing import Any

import memfit
from memfit.budgets import AUTO_SHARE, LEAST_BYTES, parse_budget
from memfit.cli import usage
from memfit.cli.train.learner import Learner
from memfit.cli.train.recipe import OFF, Recipe
from memfit.cli.usage import UsageError
from memfit.device import available_bytes
from memfit.errors import BudgetError, MemfitError
from memfit.profiling.batch_size import largest_batch
from memfit.utils.units import format_bytes

COPIES = 2
"""Of the parameters, which are outside a budget: the momentum, and DDP's buckets."""


def fit(learner: Learner, recipe: Recipe) -> int:
    """Optimizes the model and tries a step. Returns the batch size that the recipe is to have."""
    ranks, count = learner.ranks, len(learner.data.train)
    if count < ranks.count:
        raise UsageError(f"{count} training images are too few for {ranks.count} processes.")
    budget: Any = None
    if recipe.budget not in (None, OFF):
        budget = parse_budget(usage.parse_budget(str(recipe.budget)))
    budget = _free_bytes(learner) if budget == "auto" else budget
    if isinstance(budget, int) and budget > sys.maxsize:
        raise UsageError("--budget is too large. Give a size such as 6GiB, or off.")
    if recipe.budget != OFF:
        # A share is a wish and not a limit of the machine, so missing it need not end a run.
        memfit.optimize(learner.objective, budget=budget, strict=not isinstance(budget, float))
    size = recipe.batch_size
    if isinstance(size, str):
        size = _largest(learner, budget if isinstance(budget, int) else _free_bytes(learner))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "memfit: No plan fits")
            learner.dry_run(learner.usable(size))
    except BudgetError as error:
        raise MemfitError(
            f"No plan fits a budget of {format_bytes(budget)} at batch size {size}. The least that "
            f"does is {format_bytes(error.minimum_bytes)} (--budget {error.minimum_bytes}). "
            "Raise the budget, or give --batch-size max."
        ) from error
    if isinstance(budget, float) and ranks.is_first:
        _warn_if_missed(memfit.report(learner.objective), budget)
    return size


def _largest(learner: Learner, limit: int) -> int:
    most = learner.usable(sys.maxsize)
    with learner.blaming_the_images():
        size = largest_batch(learner.objective, learner.blank_batch, limit, itemgetter(0), most)
    return int(learner.ranks.gathered(size).min())


def _warn_if_missed(report: memfit.Report, share: float) -> None:
    if (least := report.planned_bytes / report.plain_bytes) > share:
        print(
            f"Warning: no plan fits a budget of {share:.0%} of the plain peak. Going on with the "
            f"smallest, which takes {math.ceil(100 * least)}%.",
            file=sys.stderr,
        )


def _free_bytes(learner: Learner) -> int:
    free = AUTO_SHARE * available_bytes(learner.device) / learner.ranks.sharing
    copies = COPIES * sum(parameter.nbytes for parameter in learner.objective.parameters())
    return max(int(free) - copies, LEAST_BYTES)
