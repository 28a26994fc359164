"""`optimize` and its hints. `wrappers.py` intercepts each call, and hands it to a `Runner`."""

from memfit.training.api import optimize, report, restore
from memfit.training.hints import drop, keep

__all__ = ["drop", "keep", "optimize", "report", "restore"]
