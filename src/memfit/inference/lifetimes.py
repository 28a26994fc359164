"""When each storage of a list of ops is alive, and the bytes that follow from that.

The search asks this for many sizes of slice, so it is a few array operations. With 4 bytes each:

    a = f(x)       # 4 during this op
    b = g(a)       # 8
    c = b.relu_()  # 4, since `a` is dead and `c` takes over the storage of `b`
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.inference.program import ProgramOp

Array = NDArray[Any]


class Lifetimes:
    """An entry for each storage that the ops make. One that is overwritten starts a new entry."""

    def __init__(self, ops: Sequence[ProgramOp], kept: Collection[int]) -> None:
        self.entry_of: dict[int, int] = {}
        rows: list[list[int]] = []
        for index, op in enumerate(ops):
            for value in op.reads:
                if value in self.entry_of:
                    rows[self.entry_of[value]][2] = index
            source = None if op.base is None else self.entry_of.get(op.reads[op.base])
            for value in op.results:
                if op.base is None or op.consumes:
                    self.entry_of[value] = len(rows)
                    rows.append([value, index, index, -1 if source is None else rows[source][1]])
                elif source is not None:
                    self.entry_of[value] = source
        for value in kept:
            if value in self.entry_of:
                rows[self.entry_of[value]][2] = len(ops)
        self._count = len(ops)
        self.values, self.born, self.last, self._donor_born = np.array(rows, int).reshape(-1, 4).T

    def levels(self, sizes: Array, start: int = 0) -> tuple[Array, Array]:
        """The bytes during each op, and before each and at the end, of what is made from `start`.

        `sizes` has an entry for each storage.
        """
        sizes = sizes * (self.born >= start)
        born = np.bincount(self.born, sizes, self._count + 1)
        died = np.bincount(self.last, sizes, self._count + 1)
        overwritten = np.bincount(self.born, sizes * (self._donor_born >= start), self._count + 1)
        before = np.concatenate([[0], np.cumsum(born - died)[:-1]])
        return (before + born - overwritten)[:-1], before
