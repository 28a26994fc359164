"""Seeing where memory goes.

Each tool runs a `ProfiledStep` in a `Sandbox`, which undoes its side effects. A `StepAnalysis`
tapes one forward pass that keeps nothing, from which a timeline is `predicted`. If the step fits,
it is also run and `measured`.

The loss is taped apart and kept whole, since a budget covers only the call. A measured timeline is
read from the allocator events of torch's profiler. Nothing hooks into autograd, because that
changes what it allocates. A block that dies within its op or node is workspace. One that backward
allocates is a gradient: a parameter's if it outlives the step.

In the sandbox, modules get copies of their buffers, and their attributes are put back. The analysis
also copies any other older tensor before an op writes to it.
"""

from memfit.profiling.batch_size import max_batch_size
from memfit.profiling.curve import frontier
from memfit.profiling.diagram import graph
from memfit.profiling.profiler import profile
from memfit.profiling.result import Profile

__all__ = ["Profile", "frontier", "graph", "max_batch_size", "profile"]
