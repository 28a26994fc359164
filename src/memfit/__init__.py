"""Fit PyTorch networks in memory, with the same numbers bit for bit."""

from memfit import models, plan
from memfit.errors import BudgetError, MemfitError
from memfit.training import Report, optimize, report, restore

__all__ = [
    "BudgetError",
    "MemfitError",
    "Report",
    "models",
    "optimize",
    "plan",
    "report",
    "restore",
]
