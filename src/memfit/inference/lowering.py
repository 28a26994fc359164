"""From a choice of segments to the ops that will run.

The ops of each segment become one op, whose body takes a part of each operand from outside. In each
body and around them, ops then overwrite their operands and reuse buffers where they can:

    y = pool(relu(conv(x)))    # becomes a `Segment` whose body is pool(relu_(conv(x[part])))
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from memfit.inference.aliasing import overwriting
from memfit.inference.bands import Halo, for_a_band
from memfit.inference.buffers import concatenating_early, reusing
from memfit.inference.costs import CostModel
from memfit.inference.lifetimes import Array, Lifetimes
from memfit.inference.program import Cut, Direction, Program, ProgramOp
from memfit.inference.routine import Routine
from memfit.inference.segment import Band, Result, Segment, Slice
from memfit.inference.slices import for_a_slice


class SegmentSpec(NamedTuple):
    """The ops from `start` to before `end` run part by part."""

    start: int
    end: int
    samples: int = 0
    """How many are in a slice."""
    bands: int = 0
    halo: Halo | None = None
    inner: tuple[SegmentSpec, ...] = ()


@dataclass
class Lowering:
    program: Program
    costs: CostModel
    rates: dict[int, Fraction]
    inplace: bool
    reuse_buffers: bool

    def __post_init__(self) -> None:
        self._peaks: dict[int, float] = {}
        """By its first result, what a segment takes besides its results."""

    def routine(self, ops: Sequence[ProgramOp], splits: Sequence[SegmentSpec]) -> Routine:
        outputs = self.program.outputs
        body = self._finish(self._split([[op] for op in ops], 0, splits, outputs, None), outputs)
        return Routine(body, range(self.program.inputs), outputs)

    def levels(
        self, ops: Sequence[ProgramOp], kept: Collection[int]
    ) -> tuple[Array, list[ProgramOp]]:
        """The ops as they run in place, and the bytes at each."""
        running = list(overwriting(self.program, ops, kept, self.inplace))
        return self._levels(running, kept), running

    def _levels(self, ops: Sequence[ProgramOp], kept: Collection[int]) -> Array:
        lifetimes = Lifetimes(ops, kept)
        entries = zip(lifetimes.values, lifetimes.born, strict=True)
        sizes = np.array([self.program.nbytes(value) * ops[born].share for value, born in entries])
        extra = [
            self._peaks.get(op.results[0], 0) + self.costs.workspace(op, op.share) for op in ops
        ]
        return np.add(lifetimes.levels(sizes)[0], extra)

    def _finish(self, ops: list[ProgramOp], kept: Collection[int]) -> list[ProgramOp]:
        def peak(ops: list[ProgramOp]) -> float:
            return float(self.levels(ops, kept)[0].max())

        if self.inplace:
            ops = concatenating_early(self.program, ops, kept, peak)
        levels, ops = self.levels(ops, kept)
        return reusing(self.program, ops, kept, levels) if self.reuse_buffers else ops

    def _split(
        self,
        groups: list[list[ProgramOp]],
        offset: int,
        splits: Sequence[SegmentSpec],
        kept: Collection[int],
        outer: tuple[int, int] | None,
    ) -> list[ProgramOp]:
        """Each group stands for one op. `outer` is the value and size of a slice around all."""
        for split in reversed(splits):
            start, end = split.start - offset, split.end - offset
            needed = {*kept, *(v for op in itertools.chain(*groups[end:]) for v in op.reads)}
            groups[start:end] = [[self._segment(groups[start:end], split, needed, outer)]]
        return list(itertools.chain(*groups))

    def _segment(
        self,
        groups: list[list[ProgramOp]],
        split: SegmentSpec,
        needed: set[int],
        outer: tuple[int, int] | None,
    ) -> ProgramOp:
        program, part = self.program, self.program.add(None)
        direction: Direction = "rows" if split.halo else "batch"
        ops = list(itertools.chain(*groups))
        dims = {v: op.cuts[direction].dim for op in ops if direction in op.cuts for v in op.results}
        made = {value: op for op in ops for value in op.results}
        results = tuple(value for value in made if value in needed)
        is_nested = outer is not None and not split.halo
        reads = tuple(dict.fromkeys(v for op in ops for v in op.reads if v not in made))
        reads += (outer[0],) if outer and is_nested else ()

        def rate_of(value: int) -> int:
            return int(self.rates.get(value, 0) * split.halo.unit) if split.halo else 0

        def in_parts(op: ProgramOp) -> list[ProgramOp]:
            if direction not in op.cuts:
                return [op]
            takes, operands = [], list(op.reads)
            for position, need in enumerate(op.cuts[direction].needs):
                if need is not None and operands[position] not in dims:
                    takes.append(self._take(op, position, need, part, rate_of(operands[position])))
                    operands[position] = takes[-1].results[0]
            if split.halo:
                op = replace(
                    for_a_band(program, op), share=op.share * split.halo.share(split.bands)
                )
            else:
                op = replace(for_a_slice(program, op), share=split.samples / program.batch)
            return [*takes, replace(op, reads=tuple(operands))]

        parted = [[each for op in group for each in in_parts(op)] for group in groups]
        body = self._split(parted, split.start, split.inner, results, (part, split.samples))
        body = self._finish(body, results)
        self._peaks[results[0]] = float(self._levels(body, results).max())
        segment = Segment(
            Routine(body, (*reads, part), results),
            [Result(program.layouts[value], dims.get(value), rate_of(value)) for value in results],
            list(split.halo.bands(split.bands)) if split.halo else [],
            split.samples,
            None if is_nested else program.batch,
        )
        count = split.bands or math.ceil((outer[1] if outer else program.batch) / split.samples)
        return ProgramOp(
            "segment",
            segment,
            reads,
            results,
            returns_many=True,
            may_alias=any(value not in dims for value in results),
            note=f"{count} {'bands' if split.halo else 'slices'}",
            share=outer[1] / program.batch if outer else 1.0,
        )

    def _take(self, op: ProgramOp, position: int, dim: int, part: int, rate: int) -> ProgramOp:
        whole = op.reads[position]
        value = self.program.add(self.program.layouts[whole])
        if whole in self.rates:
            self.rates[value] = self.rates[whole]
        # Within a slice, bands may come to cut it as its reader asks.
        rows = op.cuts["rows"].needs[position] if "rows" in op.cuts else None
        cuts: dict[Direction, Cut] = {} if rows is None else {"rows": Cut(rows, (rows, None))}
        call = functools.partial(_take, dim=dim, rate=rate)
        return ProgramOp(
            "narrow", call, (whole, part), (value,), modules=op.modules, base=0, cuts=cuts
        )


def _take(whole: Tensor, part: Slice | Band, dim: int, rate: int) -> Any:
    return part.take(whole, dim, rate)
