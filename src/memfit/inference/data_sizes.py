"""Keeping a budget where a tensor's size depends on the data, as that of `x[mask]` does.

A dry run has measured the peak for the sizes that its own data gave. A call learns its sizes as it
goes. Each time, it adds to that peak what all tensors of such a size will grow by, and so stops
before it makes the large ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from memfit.inference.costs import CostModel
from memfit.inference.lifetimes import Lifetimes
from memfit.inference.program import Program, ProgramOp
from memfit.inference.routine import Routine
from memfit.ops import kinds

Sizes = dict[Any, int]
"""By symbol."""


class SizeReader:
    """Reads the sizes off the ops' results, in one run of a routine."""

    def __init__(self, program: Program, on_new: Callable[[Sizes], None] | None = None) -> None:
        self._program, self._on_new = program, on_new
        self.sizes: Sizes = {}

    def __call__(self, op: ProgramOp, values: Mapping[int, Any]) -> None:
        known = len(self.sizes)
        for value in op.results:
            if (unknown := self._program.data_sized.get(value)) is not None:
                actual = values[value].shape if unknown.itemsize else [values[value]]
                pairs = zip(unknown.shape, actual, strict=True)
                self.sizes |= {symbol: size for symbol, size in pairs if symbol.is_Symbol}
        if self._on_new and len(self.sizes) > known:
            self._on_new(self.sizes)


class Growth:
    """How far the peak of a routine may lie above the measured one."""

    def __init__(self, program: Program, routine: Routine, costs: CostModel, measured: Sizes):
        self._program, self._ops, self._costs = program, routine.ops, costs
        self._lifetimes = Lifetimes(routine.ops, program.outputs)
        self._measured = measured
        self._before = self._bytes(measured)

    def at(self, sizes: Sizes) -> int:
        """A size that is not known yet counts as it was measured."""
        now = self._bytes(self._measured | sizes)
        growth = {value: max(now[value] - before, 0) for value, before in self._before.items()}
        storages = np.array([growth.get(value, 0) for value in self._lifetimes.values])
        workspaces = [self._workspace_growth(op, growth) for op in self._ops]
        return int(np.max(self._lifetimes.levels(storages)[0] + workspaces))

    def _workspace_growth(self, op: ProgramOp, growth: dict[int, int]) -> float:
        touched = [value for value in op.reads + op.results if value in growth]
        more = sum(growth[value] for value in touched)
        before = sum(self._before[value] for value in touched)
        if not more or (op.base is not None and not op.consumes):
            return 0
        scaled = self._costs.workspace(op, 1.0) * more / before if before else more
        # A convolution may turn to a kernel that copies its operands.
        return max(scaled, more) if kinds.is_convolution(op.name) else scaled

    def _bytes(self, sizes: Sizes) -> dict[int, int]:
        return {value: each.nbytes(sizes) for value, each in self._program.data_sized.items()}
