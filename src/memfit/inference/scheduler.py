"""The schedule for inputs of one size: search, measure in a dry run, and search again.

The search only has guesses of the kernels' workspaces, and each dry run corrects some. If a routine
for a budget of 100 MB measures 110 MB, the next search knows why, and aims at 91 MB besides. No
schedule is used whose measured peak is over the budget.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from memfit.budgets import BUDGETED_SLOWDOWN, Budget
from memfit.device import HOST
from memfit.device.random_restorers import device_restorer
from memfit.inference.aliasing import Groups, settle_writes
from memfit.inference.bands import follow_rows
from memfit.inference.costs import CostModel
from memfit.inference.data_sizes import SizeReader, Sizes
from memfit.inference.dry_run import dry_run
from memfit.inference.lowering import Lowering
from memfit.inference.order import reordered
from memfit.inference.program import Program, ProgramOp
from memfit.inference.routine import Routine
from memfit.inference.search import Search
from memfit.inference.segment_table import SegmentTable
from memfit.inference.slices import follow_batch
from memfit.ops import kinds

DEFAULT_SLOWDOWN = 1.045
"""As estimated. What is left of the 10 % is for the estimate's error."""
ROUNDS = 5
SURELY_LESS = 0.8


@dataclass(frozen=True)
class Options:
    budget: Budget | None
    inplace: bool
    reuse_buffers: bool
    split: bool


class Schedule(NamedTuple):
    routine: Routine
    peak: int
    slowdown: float
    sizes: Sizes
    """Those that depend on the data, as they were when the peak was measured."""


class Scheduler:
    def __init__(self, program: Program, options: Options, device: torch.device) -> None:
        self.program, self._options, self._device = program, options, device
        settle_writes(program)
        groups = Groups(program.ops, program.outputs)
        strided = {groups.of(op.results[0]) for op in program.ops if op.name in kinds.STRIDED}
        values = range(len(program.layouts))
        self._written = {value for value in values if groups.of(value) in groups.written}
        frozen = self._written | {value for value in values if groups.of(value) in strided}
        self._interleaved = follow_batch(program, frozen) if options.split else set()
        self._rates = follow_rows(program, frozen) if options.split else {}
        self.costs = CostModel(program, device)
        self._lowering = Lowering(
            program, self.costs, self._rates, options.inplace, options.reuse_buffers
        )
        self._tables: dict[tuple[ProgramOp, ...], SegmentTable] = {}

    def default(self, inputs: Sequence[Any]) -> Schedule:
        return self._smallest(inputs, DEFAULT_SLOWDOWN)

    def least(self, inputs: Sequence[Any]) -> Schedule:
        return self._smallest(inputs, BUDGETED_SLOWDOWN)

    def within(self, inputs: Sequence[Any], budget: int) -> Schedule | None:
        """The fastest that fits."""
        limit = float(budget)
        for _ in range(ROUNDS if self._options.split else 0):
            found = self._attempt(inputs, BUDGETED_SLOWDOWN, limit)
            if found is None or found.peak <= budget:
                return found
            limit *= min(budget / found.peak, 0.98)
        return None

    def _smallest(self, inputs: Sequence[Any], slowest: float) -> Schedule:
        """The model's own ops are among those tried, unless splitting is sure to beat them."""
        can_split, ops = any(op.cuts for op in self.program.ops), self.program.ops
        bare = replace(self._lowering, inplace=False, reuse_buffers=False)
        tries = [] if can_split else [self._measured(bare.routine(ops, ()), inputs)]
        for _ in range(1 + can_split):
            tries += filter(None, [self._attempt(inputs, slowest, None)])
        whole = bare.levels(ops, self.program.outputs)[0].max(initial=0)
        if can_split and min(each.peak for each in tries) > SURELY_LESS * whole:
            tries.insert(0, self._measured(bare.routine(ops, ()), inputs))
        return min(reversed(tries), key=lambda schedule: schedule.peak)

    def _attempt(
        self, inputs: Sequence[Any], slowest: float, limit: float | None
    ) -> Schedule | None:
        """The fastest within so many bytes, or else the smallest."""
        program, kept = self.program, self.program.outputs
        ops = program.ops
        # A hook may write to any weight, so no op may move past it.
        if self._options.inplace and ops and not any(op.keeps_operands for op in ops):
            levels = functools.partial(self._lowering.levels, kept=kept)
            ops = reordered(ops, kept, self._is_fixed, levels)
        if not any(op.cuts for op in ops):
            return self._measured(self._lowering.routine(ops, ()), inputs)
        search = Search(program, self._table(ops), self._one_for_one(ops), self.costs, slowest)
        if (path := search.fastest(limit or search.least_limit())) is None:
            return None
        schedule = self._measured(self._lowering.routine(ops, path.splits), inputs)
        return schedule._replace(slowdown=path.seconds / search.plain_seconds)

    def _measured(self, routine: Routine, inputs: Sequence[Any]) -> Schedule:
        changing = self.program.written_inputs
        safe = [x.clone() if value in changing else x for value, x in enumerate(inputs)]
        reader = SizeReader(self.program)
        with contextlib.ExitStack() as undo:
            if any(op.is_ordered for op in self.program.ops):
                for device in {HOST, self._device}:
                    undo.callback(device_restorer(device))
            peak, workspaces = dry_run(routine, safe, self._device, reader)
        self.costs.learn(workspaces)
        return Schedule(routine, peak, 1.0, reader.sizes)

    def _table(self, ops: list[ProgramOp]) -> SegmentTable:
        if tuple(ops) not in self._tables:
            self._tables[tuple(ops)] = SegmentTable(
                self.program, ops, self._interleaved, self._rates
            )
        return self._tables[tuple(ops)]

    def _one_for_one(self, ops: list[ProgramOp]) -> list[ProgramOp]:
        """The ops as they run in place. One that has to copy its operand first is taken as new."""
        running = {op.results: op for op in self._lowering.levels(ops, self.program.outputs)[1]}
        found = [(op, running[op.results]) for op in ops]
        return [
            its if its.reads == op.reads else replace(op, base=None, consumes=False)
            for op, its in found
        ]

    def _is_fixed(self, op: ProgramOp) -> bool:
        return op.is_ordered or not self._written.isdisjoint(op.reads + op.results)
