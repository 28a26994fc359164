"""Seeing where memory goes.

Each tool runs a `ProfiledStep` in a `Sandbox`, which undoes its side effects. A `StepAnalysis`
tapes one forward pass that keeps nothing, from which a timeline is `predicted`. If the step fits,
it is also run and `measured`.
"""

from memfit.profiling.batch_size import max_batch_size
from memfit.profiling.curve import frontier
from memfit.profiling.diagram import graph
from memfit.profiling.profiler import profile
from memfit.profiling.result import Profile

__all__ = ["Profile", "frontier", "graph", "max_batch_size", "profile"]
