"""Fit PyTorch networks in memory, with the same numbers bit for bit."""

from memfit import models, plan
from memfit.errors import BudgetError, MemfitError
from memfit.profiling import Profile, frontier, graph, max_batch_size, profile
from memfit.rules import register_rule
from memfit.training import Report, drop, keep, optimize, report, restore

__all__ = [
    "BudgetError",
    "MemfitError",
    "Profile",
    "Report",
    "drop",
    "frontier",
    "graph",
    "keep",
    "max_batch_size",
    "models",
    "optimize",
    "plan",
    "profile",
    "register_rule",
    "report",
    "restore",
]
