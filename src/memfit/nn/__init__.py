"""Reversible layers, whose activation memory does not grow with depth."""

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
