"""Which runs of a program's ops may be a segment, as matrices over a few boundaries.

`allowed("batch")[i, j]` says whether the ops from boundary `i` to `j` can run on slices. They can't
if one needs whole what another makes in parts, as a mean over the batch does, or if one writes to a
tensor from before `i`. A long program gets boundaries only where few bytes cross, or where a
segment has to stop, so that the search stays quick.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import get_args

import numpy as np

from memfit.inference.aliasing import Groups
from memfit.inference.bands import Halo, Margins, field_of
from memfit.inference.lifetimes import Array
from memfit.inference.program import Direction, Program, ProgramOp
from memfit.ops import kinds

BOUNDARIES = 48
"""So many are spread over a long program, and as many more put where splitting has to stop."""


class SegmentTable:
    """A matrix has an entry for the segment from each boundary to each later one."""

    def __init__(
        self,
        program: Program,
        ops: Sequence[ProgramOp],
        interleaved: Collection[int],
        rates: dict[int, Fraction],
    ) -> None:
        """No slice can be taken of the `interleaved` values, so they must lie within a segment."""
        self._program, self.ops, self._rates = program, ops, rates
        self._made = {value: index for index, op in enumerate(ops) for value in op.results}
        last = {value: index for index, op in enumerate(ops) for value in op.reads}
        last |= dict.fromkeys(program.outputs, len(ops))
        self._values = np.array([value for value in self._made if value in last], int)
        self._born = np.array([self._made[value] for value in self._values], int)
        self._last = np.array([last[value] for value in self._values], int)
        self._bytes = np.array([program.nbytes(value) for value in self._values], float)

        self._latest = self._latest_starts()
        self._earliest = {each: self._earliest_starts(each) for each in get_args(Direction)}
        self._blocked = self._crossing(np.isin(self._values, list(interleaved))) > 0
        self.boundaries = self._boundaries()

    def is_cut(self, direction: Direction) -> Array:
        """For each op."""
        return np.array([direction in op.cuts for op in self.ops], bool)

    def allowed(self, direction: Direction) -> Array:
        bounds = self.boundaries
        allowed = np.zeros((len(bounds), len(bounds)), bool)
        for row, start in enumerate(bounds[:-1]):
            fine = (self._earliest[direction][start:] <= start) & (start <= self._latest[start:])
            allowed[row, row + 1 :] = np.logical_and.accumulate(fine)[bounds[row + 1 :] - start - 1]
        if direction == "batch":
            allowed &= np.outer(~self._blocked[bounds], ~self._blocked[bounds])
        return allowed & (self.result_bytes(self.is_cut(direction)) > 0)

    def result_bytes(self, shares: Array) -> Array:
        """Of what a segment leaves for later ops, if each op makes this share of its results."""
        sizes, bounds = self._bytes * shares[self._born], self.boundaries
        crossing = (self._born[:, None] < bounds) & (self._last[:, None] >= bounds)
        return np.matmul(self._born >= bounds[:, None], crossing * sizes[:, None])  # type: ignore[no-any-return]

    @functools.cached_property
    def halos(self) -> dict[tuple[int, int], Halo]:
        bounds, allowed, found = self.boundaries.tolist(), self.allowed("rows"), {}
        fields = {op.results[0]: field_of(self._program, op) for op in self.ops}
        for row, start in enumerate(bounds):
            margins, done = Margins(self._program, self._rates, fields), start
            for column in np.flatnonzero(allowed[row]).tolist():
                end = bounds[column]
                for op in self.ops[done:end]:
                    margins.add(op)
                done, leaves = end, (self._born >= start) & (self._born < end) & (self._last >= end)
                if halo := margins.halo(self._values[leaves].tolist()):
                    found[row, column] = halo
        return found

    def _earliest_starts(self, direction: Direction) -> Array:
        """For each op: an operand that is cut otherwise than it needs must be whole by then."""
        earliest = np.zeros(len(self.ops), int)
        for index, op in enumerate(self.ops):
            needs = op.cuts[direction].needs if direction in op.cuts else (None,) * len(op.reads)
            for value, need in zip(op.reads, needs, strict=True):
                maker = self._made.get(value)
                cut = None if maker is None else self.ops[maker].cuts.get(direction)
                if maker is not None and cut and cut.dim != need and op.name not in kinds.NEW:
                    earliest[index] = max(earliest[index], maker + 1)
        return earliest

    def _latest_starts(self) -> Array:
        """For each op: what it writes to must be made anew for each part."""
        groups, first = Groups(self.ops, ()), dict[int, int]()
        for value, index in self._made.items():
            first.setdefault(groups.of(value), -1 if groups.is_foreign(value) else index)
        return np.array(
            [
                min(
                    (first.get(groups.of(op.reads[p]), -1) for p in op.writes),
                    default=len(self.ops),
                )
                if not op.is_ordered
                else -1
                for op in self.ops
            ],
            int,
        )

    def _crossing(self, sizes: Array) -> Array:
        """The sum over the values that are made before each op, and read by it or later."""
        count = len(self.ops) + 2
        steps = np.bincount(self._born + 1, sizes, count) - np.bincount(
            self._last + 1, sizes, count
        )
        return np.cumsum(steps)[:-1]

    def _boundaries(self) -> Array:
        count = len(self.ops)
        if count <= 2 * BOUNDARIES:
            return np.arange(count + 1)
        crossing = np.where(self._blocked, np.inf, self._crossing(self._bytes))
        # Of equally narrow places the last, which is after the ops that run in place.
        windows = np.array_split(np.arange(count), BOUNDARIES)
        narrow = [window[::-1][crossing[window[::-1]].argmin()] for window in windows]
        stops = set()
        for earliest in self._earliest.values():
            ending = np.flatnonzero((earliest > 0) | (self._latest < 0))
            found = sorted({*ending, *earliest[ending], *(ending[self._latest[ending] < 0] + 1)})
            stops.update(found[:: 1 + 2 * len(found) // BOUNDARIES])
        return np.array(sorted({0, count, *narrow, *stops}))
