"""Fit PyTorch networks in memory, with the same numbers bit for bit."""

from memfit import models, plan
from memfit.errors import BudgetError, MemfitError
from memfit.rules import register_rule
from memfit.training import Report, drop, keep, optimize, report, restore

__all__ = [
    "BudgetError",
    "MemfitError",
    "Report",
    "drop",
    "keep",
    "models",
    "optimize",
    "plan",
    "register_rule",
    "report",
    "restore",
]
