"""Reversible layers, whose activation memory does not grow with depth.

`ReversibleSequential` turns its blocks into steps that can each be inverted (`lowering`, `steps`),
and goes through them (`walk`), with the blocks' `hooks` around them. They run under a
`ReversibleFrame` (`frame`, `record`), which rebuilds in backward what autograd would have saved.
That runs each branch a second time (`callers`), with all that it read the first time put back (the
`*_snapshot` modules), and checks the outcome (`witnesses`). Additive couplings are inverted bit for
bit (`fixed_point`).
"""

from memfit.nn.checks import is_invertible
from memfit.nn.layers import AdditiveCoupling, AffineAdapter, AffineCoupling, SpaceToChannel
from memfit.nn.sequential import ReversibleSequential

__all__ = [
    "AdditiveCoupling",
    "AffineAdapter",
    "AffineCoupling",
    "ReversibleSequential",
    "SpaceToChannel",
    "is_invertible",
]
