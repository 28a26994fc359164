"""One sweep for the gradients of a whole chain of layers, and not one for each.

The engine wants each layer's weight gradient as that layer's node ends. A sweep for it computes the
forward pass and the gradient down to there, so ten layers would take ten ever longer sweeps. So the
first node that has to sweep looks ahead. It runs the formulas of the nodes after it, which only
build expressions, and has its sweep make their results too:

    layer 3    sweeps, for the weights of layers 3, 2 and 1
    layer 2    builds its expressions as usual, and finds their results waiting

A result is found again by what it is made of. So if a hook has changed a gradient on the way, it is
not found, and that node sweeps for itself.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from memfit.tiling.expressions import Expression, Leaf, Step, walk
from memfit.tiling.values import DeferredStorage


class UnforeseeableError(Exception):
    """A formula needs a value halfway, which would take a sweep of its own."""


class Signatures:
    """Numbers expressions, so that equal ones on the same tensors get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known = weakref.WeakKeyDictionary[Expression, int]()

    def of(self, storage: DeferredStorage) -> int:
        for expression in walk(storage.expression, skipping=self._known):
            key = self._key(expression, storage.tensors)
            self._known[expression] = self._numbers.setdefault(key, len(self._numbers))
        return self._known[storage.expression]

    def _key(self, expression: Expression, tensors: Mapping[Leaf, Tensor]) -> Hashable:
        if isinstance(expression, Leaf):
            tensor = tensors[expression]
            # A dead storage's reference equals no other, whatever takes its address.
            return weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), expression.layout
        assert isinstance(expression, Step)
        func, args, kwargs = expression.call
        return func, expression.output, self._typed(args), self._typed([*kwargs.items()])

    def _typed(self, arg: Any) -> Hashable:
        if isinstance(arg, list | tuple):
            return tuple(map(self._typed, arg))
        typed: Any = self._known[arg] if isinstance(arg, Expression) else (type(arg), arg)
        return typed  # type: ignore[no-any-return]


class Foreseen(NamedTuple):
    """The results that wait for one node."""

    signatures: Signatures
    results: dict[int, Tensor]

    def fill(self, storage: DeferredStorage) -> None:
        if storage.whole is None:
            result = self.results.pop(self.signatures.of(storage), None)
            if result is not None:
                storage.hold(result)
