"""The Python state that a forward pass can reach: finding it, copying it and comparing it.

A traced graph has built in whatever its model read. `optimize_inference` uses this package to see
what a trace has changed, and whether a later call would read the same. Profiling uses it to
undo a step, and reversible layers to show a branch what it saw before.
"""
