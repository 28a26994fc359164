"""Reversible layers, whose activation memory does not grow with depth.

`ReversibleSequential` turns its blocks into steps that can each be inverted (`lowering`, `steps`),
and goes through them (`walk`), with the blocks' `hooks` around them. They run under a
`ReversibleFrame` (`frame`, `record`), which rebuilds in backward what autograd would have saved.
That runs each branch a second time (`callers`), with all that it read the first time put back (the
`*_snapshot` modules), and checks the outcome (`witnesses`). Additive couplings are inverted bit for
bit (`fixed_point`).

The forward pass builds autograd's usual graph, but saved-tensor hooks give it an empty slot for
each tensor. When backward asks for one, the frame inverts the steps back to that one, and running
its branch again fills the slots. So the graph, and the order of its sums, are those of stored
activations.

A `ModuleSnapshot` has the weights, buffers and attributes that a branch saw, and a
`ContextSnapshot` the random state, autocast and backend settings. A tensor is copied if it is small
or the branch writes to it, and otherwise guarded against writes.

In floating point, `(x + s) - s` is not quite `x`. So in exact mode the halves are float64 multiples
of one power of two, 42 bits below the largest element. A branch's result is rounded to that grid
before it is added, so subtracting it again is exact, and gradients pass straight through the
rounding.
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
