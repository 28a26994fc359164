"""Fitting a training step into a budget."""

from memfit.training.api import optimize, report, restore
from memfit.training.hints import drop, keep

__all__ = ["drop", "keep", "optimize", "report", "restore"]
