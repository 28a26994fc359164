"""Fitting a training step into a budget."""

from memfit.training.api import optimize, report, restore
from memfit.training.hints import drop, keep
from memfit.training.reports import Report

__all__ = ["Report", "drop", "keep", "optimize", "report", "restore"]
