"""Seeing where memory goes."""

from memfit.profiling.batch_size import max_batch_size
from memfit.profiling.curve import frontier
from memfit.profiling.diagram import graph
from memfit.profiling.profiler import profile
from memfit.profiling.result import Profile

__all__ = ["Profile", "frontier", "graph", "max_batch_size", "profile"]
