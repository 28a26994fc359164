"""Choosing the segments: a shortest path in time, over the steps that stay within a limit.

A step goes from one boundary to a later one, whole, in slices or in bands. A long segment may also
run in large slices with a path of its own inside each, since early layers want small slices for
their activations, and late ones large slices for their weights:

    SegmentSpec(0, 90, samples=16, inner=(SegmentSpec(0, 20, samples=2),))

runs 90 ops on 16 samples at a time, and within those the first 20 ops on 2.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memfit.inference.costs import CostModel
from memfit.inference.lifetimes import Array, Lifetimes
from memfit.inference.lowering import SegmentSpec
from memfit.inference.program import Program, ProgramOp
from memfit.inference.segment_table import SegmentTable

BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
NESTED = 3
"""How many of the longest segments may have a path of their own."""
_BAND_SHARES = 2.0 ** np.arange(-7, 1)


class Path(NamedTuple):
    seconds: float
    splits: tuple[SegmentSpec, ...]


class _Steps(NamedTuple):
    """By way, start and end. The first way is whole; `sizes` has the others' samples or -bands."""

    peaks: Array
    seconds: Array
    sizes: list[int]


class Search:
    def __init__(
        self,
        program: Program,
        table: SegmentTable,
        running: list[ProgramOp],
        costs: CostModel,
        slowest: float,
    ) -> None:
        """`running` is the table's ops as they run in place, one for one."""
        self._program, self._table, self._costs, self._ops = program, table, costs, running
        self._bounds, self._lifetimes = table.boundaries, Lifetimes(running, program.outputs)
        self._sizes = np.array([program.nbytes(value) for value in self._lifetimes.values], float)
        self._in_batch, self._in_rows = table.is_cut("batch"), table.is_cut("rows")
        self._fixed, self._work = np.array([costs.seconds(op) for op in table.ops]).T
        self._sliceable = table.allowed("batch")
        self.plain_seconds = float(self._fixed.sum() + self._work.sum())
        self._slowest = slowest * self.plain_seconds
        self._workspaces = functools.cache(self._workspaces_at)
        self._inner_peaks = functools.cache(self._inner_peaks_at)
        self._top = self._steps(0, program.batch)
        self._nests = list(self._nested())
        self.whole_bytes = float(self._top.peaks[0].diagonal(1).max())

    def fastest(self, limit: float) -> Path | None:
        """Within so many bytes."""
        extra = []
        for start, end, samples, held, steps in self._nests:
            inner = self._shortest(steps, start, end, limit - held, [])
            if inner and inner.splits:
                count = math.ceil(self._program.batch / samples)
                ops = int(self._bounds[start]), int(self._bounds[end])
                split = SegmentSpec(*ops, samples, inner=inner.splits)
                extra.append((start, end, Path(count * inner.seconds, (split,))))
        path = self._shortest(self._top, 0, len(self._bounds) - 1, limit, extra)
        return path if path and path.seconds <= self._slowest * (1 + 1e-9) else None

    def least_limit(self) -> float:
        low, high = self.whole_bytes / 2**14, self.whole_bytes
        for _ in range(9):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.fastest(middle) else (middle, high)
        return high

    def _shortest(
        self, steps: _Steps, first: int, last: int, limit: float, extra: list[tuple[int, int, Path]]
    ) -> Path | None:
        seconds = np.where(steps.peaks <= limit, steps.seconds, np.inf)
        quickest, totals = seconds.min(0), np.full(len(self._bounds), np.inf)
        nested = {}
        for start, end, path in extra:
            if path.seconds < quickest[start, end]:
                quickest[start, end], nested[start, end] = path.seconds, path.splits
        totals[first], came_from = 0.0, {}
        for end in range(first + 1, last + 1):
            arrivals = totals + quickest[:, end]
            came_from[end] = int(arrivals.argmin())
            totals[end] = arrivals[came_from[end]]
        if totals[last] == np.inf:
            return None
        splits: tuple[SegmentSpec, ...] = ()
        end = last
        while end > first:
            start = came_from[end]
            size = steps.sizes[int(seconds[:, start, end].argmin())]
            ops = int(self._bounds[start]), int(self._bounds[end])
            if (start, end) in nested:
                splits = nested[start, end] + splits
            elif size:
                halo = self._table.halos[start, end] if size < 0 else None
                splits = (SegmentSpec(*ops, max(size, 0), max(-size, 0), halo), *splits)
            end = start
        return Path(float(totals[last]), splits)

    def _nested(self) -> Iterator[tuple[int, int, int, float, _Steps]]:
        batch, spans = self._program.batch, np.argwhere(self._sliceable).tolist()
        held = self._levels(0, self._shares(batch))[1][self._bounds, None]
        held = held + self._table.result_bytes(self._shares(batch))
        for _ in range(NESTED):
            if not spans:
                return
            start, end = max(spans, key=lambda s: self._bounds[s[1]] - self._bounds[s[0]])
            spans = [span for span in spans if span[1] <= start or span[0] >= end]
            for samples in _halvings(batch):
                if math.ceil(batch / samples) * self._seconds(samples)[start, end] <= self._slowest:
                    yield start, end, samples, held[start, end], self._steps(start, samples)

    def _steps(self, origin: int, samples: int) -> _Steps:
        """For a path that starts at this boundary, on so many samples."""
        shares, bounds, rates = self._shares(samples), self._bounds, self._costs.rates
        during, before = self._levels(bounds[origin], shares)
        during = during + self._workspaces(samples, 1.0)
        results = self._table.result_bytes(shares)
        held, copying = before[bounds, None] + results, 2 * results / rates.bytes

        whole = np.full(results.shape, np.inf)
        np.fill_diagonal(whole[:, 1:], np.maximum.reduceat(during, bounds[:-1]))
        ways = [(whole, self._seconds(samples), 0)]
        for size in _halvings(samples):
            peaks = np.where(self._sliceable, held + self._inner_peaks(size, 1.0), np.inf)
            full, rest = divmod(samples, size)
            seconds = full * self._seconds(size) + bool(rest) * self._seconds(rest)
            ways.append((peaks, seconds + copying, size))
        for count in BAND_COUNTS if samples == 1 and self._in_rows.any() else ():
            peaks, seconds = self._in_bands(count)
            ways.append((held + peaks, seconds + copying, -count))
        all_peaks, all_seconds, sizes = zip(*ways, strict=True)
        return _Steps(np.stack(all_peaks), np.stack(all_seconds), list(sizes))

    def _in_bands(self, count: int) -> tuple[Array, Array]:
        share = np.ones(self._sliceable.shape)
        for place, halo in self._table.halos.items():
            share[place] = halo.share(count) if count <= halo.units else 1.0
        # A peak is convex in the share, so the line between two known ones is above it.
        known = np.stack([self._inner_peaks(1, each) for each in _BAND_SHARES])
        upper = np.searchsorted(_BAND_SHARES, share).clip(1)
        low, high = (np.take_along_axis(known, each[None], 0)[0] for each in (upper - 1, upper))
        peaks = low + (high - low) * (share / _BAND_SHARES[upper - 1] - 1).clip(0)
        work = self._work * self._shares(1)
        each = self._sums(self._fixed + work * ~self._in_rows) + share * self._sums(
            work * self._in_rows
        )
        return np.where(share < 1, peaks, np.inf), count * each

    def _shares(self, samples: int, rows: float = 1.0) -> Array:
        of_batch = np.where(self._in_batch, samples / self._program.batch, 1.0)
        return of_batch * np.where(self._in_rows, rows, 1.0)

    def _levels(self, start: int, shares: Array) -> tuple[Array, Array]:
        return self._lifetimes.levels(self._sizes * shares[self._lifetimes.born], start)

    def _workspaces_at(self, samples: int, rows: float) -> Array:
        shares = self._shares(samples, rows).tolist()
        return np.array(list(map(self._costs.workspace, self._table.ops, shares)), float)

    def _inner_peaks_at(self, samples: int, rows: float) -> Array:
        """What one part of each segment takes."""
        bounds, shares = self._bounds, self._shares(samples, rows)
        peaks = np.zeros((len(bounds), len(bounds)))
        for row, start in enumerate(bounds[:-1]):
            during = (self._levels(start, shares)[0] + self._workspaces(samples, rows))[start:]
            peaks[row, row + 1 :] = np.maximum.accumulate(during)[bounds[row + 1 :] - start - 1]
        return peaks

    def _seconds(self, samples: int) -> Array:
        return self._sums(self._fixed + self._work * self._shares(samples))

    def _sums(self, by_op: Array) -> Array:
        totals = np.concatenate([[0], np.cumsum(by_op)])[self._bounds]
        return totals - totals[:, None]  # type: ignore[no-any-return]


def _halvings(count: int) -> Iterator[int]:
    while count > 1:
        count = (count + 1) // 2
        yield count
