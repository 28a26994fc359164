"""Fit PyTorch networks in memory, with the same numbers bit for bit."""

from memfit import models, nn, plan
from memfit.errors import BudgetError, MemfitError
from memfit.inference import optimize_inference
from memfit.offloading import offload_weights
from memfit.ops.trust import replayable
from memfit.optimizers import optimize_step
from memfit.profiling import Profile, frontier, graph, max_batch_size, profile
from memfit.reports import Report
from memfit.rules import register_rule
from memfit.samples import per_sample
from memfit.training import drop, keep, optimize, report, restore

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
    "nn",
    "offload_weights",
    "optimize",
    "optimize_inference",
    "optimize_step",
    "per_sample",
    "plan",
    "profile",
    "register_rule",
    "replayable",
    "report",
    "restore",
]
