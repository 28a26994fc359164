"""What each byte count of a problem is made of, and so that problem at any size.

Each count is a sum of tensors and workspaces. The ledger notes which, so the sums can be made again
for other sizes, in a fraction of a millisecond and with no kernel run:

    a level of the forward pass    the values made so far, less those let go of: exact
    a level of gradients           the same for the blocks of the dry run, see `proportions`
    a workspace, and seconds       by the factors of the kernel's tensors

Overestimate memfit's memory and underestimate plain PyTorch's. A budget of 50 % then holds even if
both estimates are wrong.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from memfit.analysis.accounting import Accounting
from memfit.analysis.checksums import Checksums
from memfit.analysis.loads import DryRun, Load
from memfit.analysis.problems import forward_levels
from memfit.analysis.proportions import KernelFacts, Lookalikes, Workspaces, tensors_of
from memfit.analysis.stages import Stage, needed_by, stand_in_bytes
from memfit.device import HOST
from memfit.layout import Layout
from memfit.ops import op_info
from memfit.ops.kinds import is_convolution
from memfit.plan import Problem
from memfit.plan.tables import Array, Tables, tabulate
from memfit.runtime.state import CallState
from memfit.tape.records import OpRecord
from memfit.tiling.program import TILED

ONEDNN_BATCH = 16
"""From this batch on, a 1x1 convolution on one thread goes to oneDNN, which copies its tensors."""
HEADER_BYTES = 64
"""The most of a code that does not shrink with its value."""


class Sizes(NamedTuple):
    """Of each value and each saved tensor of one call, by its index."""

    values: tuple[int, ...]
    """Raw bytes."""
    saves: tuple[Layout, ...]
    deferred_saves: tuple[Layout, ...] = ()

    @staticmethod
    def of(state: CallState) -> Sizes:
        if follower := state.follower:
            saves = tuple(map(follower.layout_of, follower.trace.pack_of))
            return Sizes(follower.native.all_nbytes(), saves, tuple(state.deferred_saves))
        values = tuple([value.nbytes for value in state.tape.values])
        saves = tuple([saved.layout for saved in state.saves])
        return Sizes(values, saves, tuple(state.deferred_saves))


class _Stage(NamedTuple):
    name: str
    load: Load
    values: list[int]
    outside_bytes: int
    extra_bytes: int
    """For stand-ins, or in plain PyTorch for what is not deferred there."""
    is_node: bool


class Ledger:
    """A first step makes it, so it is only lists until another size is asked for."""

    def __init__(
        self,
        problem: Problem,
        state: CallState,
        dry_run: DryRun,
        stages: list[Stage],
        counted: Accounting,
        inputs: Sequence[torch.Size],
        checksums: Checksums | None,
    ) -> None:
        """`inputs` are the shapes of the measured call's. Plain PyTorch has no `checksums`."""
        tape, plainly = state.tape, checksums is None
        self.checksums = checksums if counted.is_worst_case else None
        self.problem, self.inputs = problem, inputs
        self.counted, self.plainly, self.dry_run = counted, plainly, dry_run
        self.ops = tuple(tape.ops)
        self.value_bytes = [0 if value.is_source else value.nbytes for value in tape.values]
        self.on_host = [value.device == HOST for value in tape.values]
        self.births = {
            b.value.index: b.allocated_at for b in tape.buffers if b.allocated_at is not None
        }
        self.stages = [
            _Stage(
                stage.name,
                stage.load,
                [saved.buffer.value.index for saved in stage.saves],
                stage.outside_bytes,
                stage.load.spared if plainly else stand_in_bytes(stage, counted),
                bool(needed_by(stage, plainly)),
            )
            for stage in stages
        ]

    def problem_at(self, raw: Array, inputs: Sequence[torch.Size]) -> Problem:
        """For values of these raw bytes, in a call with inputs of these shapes."""
        tables = self.tables_at(raw, inputs)
        return _with_numbers(self.problem, tables, self.time_factor(tables))

    def tables_at(self, raw: Array, inputs: Sequence[torch.Size]) -> Tables:
        """The same as the simulator's tables, which is far quicker."""
        return self._sums.tables(raw, inputs)

    def counted_bytes(self, raw: Array) -> Array:
        return self._sums.counted(raw)

    def growth(self, raw: Array) -> Array:
        """Of each value, over its measured size."""
        return self._sums.factors(raw)

    def time_factor(self, tables: Tables) -> float:
        return self._sums.time_factor(tables)

    @functools.cached_property
    def _sums(self) -> _Sums:
        return _Sums(self)


class _Sums:
    """A ledger as arrays."""

    def __init__(self, ledger: Ledger) -> None:
        problem, inputs = ledger.problem, ledger.inputs
        self._counted, self._is_upper = ledger.counted, not ledger.plainly
        self._checksums = ledger.checksums
        self._raw = np.array(ledger.value_bytes, np.int64)
        self._on_host = np.array(ledger.on_host, np.bool_)
        self._inputs, self._elements = inputs, _elements(inputs)
        convolutions = [op for op in ledger.ops if is_convolution(op_info(op.func).name)]
        shapes = [[ref.layout.size for ref in op.refs[:2]] for op in convolutions]
        shapes = [pair for pair in shapes if len(pair) == 2]
        self._convolves_one = any(x[0] == 1 for x, _ in shapes)
        self._pointwise_batches = {x[0] for x, weight in shapes if math.prod(weight[2:]) == 1}
        self._measured = tables = tabulate(problem)

        self._buffers = np.array(list(ledger.births), np.intp)
        self._born = np.array(list(ledger.births.values()), np.intp)
        self._died = tables.values["released"][self._buffers]
        before, after = self._forward_levels(self.counted(self._raw))
        self._constant = tables.ops["before"][0] - before[0]
        self._loss = (tables.ops["before"][-1] - before[-1] - self._constant) / max(before[-1], 1)
        """The room for a loss, in multiples of what the call returns."""
        self._first_outputs = np.array([(*op.outputs, -1)[0] for op in ledger.ops] + [-1])

        blocks, stages = ledger.dry_run.blocks, ledger.stages
        self._lookalikes = Lookalikes(ledger.ops, ledger.value_bytes, inputs, blocks)
        self._blocks = np.array([block.nbytes for block in blocks], np.int64)
        changes = np.array([0, *ledger.dry_run.changes], np.intp)
        self._changed, self._signs = np.abs(changes), np.sign(changes)
        self._marks = np.array([stage.load.marks for stage in stages], np.intp).reshape(-1, 4)
        self._is_node = np.array([stage.is_node for stage in stages], np.bool_)
        _, running, _ = self._gradient_levels(self._blocks)

        # The factors of the workspaces' tensors: the blocks', the values', and last a 1.
        first_runs = (tables.ops["during"] - after - self._constant).tolist()
        kernels = [
            _op_facts(op, workspace, len(blocks), ledger)
            for workspaces in (first_runs, tables.ops["workspace"].tolist())
            for op, workspace in zip(ledger.ops, workspaces, strict=False)
        ]
        for stage, level in zip(stages, running.tolist(), strict=True):
            workspace = max(stage.load.running + stage.extra_bytes - level, 0)
            tensors = [-1, *stage.load.blocks, *(len(blocks) + value for value in stage.values)]
            convolves = is_convolution(stage.name)
            kernels.append(KernelFacts(workspace, tensors, stage.outside_bytes, convolves))
        requests = np.array([kernel.workspace for kernel in kernels], np.int64)
        requests = self._counted.requested(requests, self._is_upper)
        kernels = [k._replace(workspace=w) for k, w in zip(kernels, requests.tolist(), strict=True)]
        self._workspaces = Workspaces(kernels, np.concatenate([self._blocks, self._raw, [0]]))

    def counted(self, raw: Array) -> Array:
        return self._counted.each(raw, self._on_host)

    def factors(self, raw: Array) -> Array:
        factors: Array = np.maximum(raw, 1) / np.maximum(self._raw, 1)
        return factors

    def tables(self, raw: Array, inputs: Sequence[torch.Size]) -> Tables:
        """For values of these raw bytes."""
        measured, factors, counted = self._measured, self.factors(raw), self.counted(raw)
        values, ops, nodes = measured.values.copy(), measured.ops.copy(), measured.nodes.copy()
        values["bytes"] = np.where(values["bytes"] > 0, counted, 0)
        for name in ("copy_seconds", "encode_seconds", "decode_seconds"):
            values[name] *= factors
        coded = np.flatnonzero(values["code_bytes"])
        codes, growth = values["code_bytes"][coded], factors[coded]
        headers = HEADER_BYTES * (growth != 1) * (codes > 1)
        values["code_bytes"][coded] = self._scaled(codes, growth) + headers
        workspaces = values["code_workspace"][coded]
        values["code_workspace"][coded] = self._scaled(workspaces, np.maximum(growth, 1))

        of_tensors = np.concatenate([factors, _elements(inputs) / self._elements, [1]])
        of_blocks = self._lookalikes.factors(of_tensors, self._is_upper)
        may_switch = bool((factors != 1).any()) and self._may_switch(inputs)
        of_kernels = np.concatenate([of_blocks, factors, [1]])
        estimates = self._workspaces.at(of_kernels, self._is_upper, may_switch)
        count = len(ops) - 1
        workspaces = self._counted.each(np.ceil(estimates).astype(np.int64), estimates <= 1)
        first_runs, replays, of_stages = np.split(workspaces, [count, 2 * count])

        before, after = self._forward_levels(counted)
        guarding = 0
        if self._checksums:
            guarding = self._checksums.nbytes(of_tensors) - self._checksums.nbytes()
        constant = self._constant + guarding
        ops["before"], ops["during"] = before + constant, after + constant
        ops["during"][:-1] += first_runs
        for level in ("before", "during"):
            ops[level][-1] += round(self._loss * before[-1])
        ops["workspace"][:-1] = replays
        ops["seconds"] *= np.append(factors, 1)[self._first_outputs]

        waiting, running, left = self._gradient_levels(self._scaled(self._blocks, of_blocks))
        running += of_stages
        nodes["waiting"][:-1], nodes["running"][:-1] = (
            waiting[self._is_node],
            running[self._is_node],
        )
        # A node's approach is all from the end of the one before: see `stages.nodes_of`.
        passing = np.append(0, np.where(self._is_node, left, np.maximum(running, left)))
        starts = np.append(0, np.flatnonzero(self._is_node) + 1)
        nodes["approach"] = np.maximum.reduceat(passing, starts)
        ballast = measured.ballast + guarding
        return measured._replace(values=values, ops=ops, nodes=nodes, ballast=ballast)

    def time_factor(self, tables: Tables) -> float:
        now, then = (each.ops["seconds"].sum() + 1e-9 for each in (tables, self._measured))
        return float(now / then)

    def _scaled(self, counted: Array, factors: Array) -> Array:
        raw = np.ceil(self._counted.requested(counted, self._is_upper) * factors - 0.01)
        return self._counted.each(raw.astype(np.int64), counted <= 1)

    def _may_switch(self, inputs: Sequence[torch.Size]) -> bool:
        """For a batch of 1, and for 1x1 kernels on one thread, torch picks oneDNN by the size."""
        pairs = zip(inputs, self._inputs, strict=True)
        growths = {new[0] / old[0] for new, old in pairs if old and old[0]}
        batches = self._pointwise_batches if torch.get_num_threads() == 1 else ()
        return self._convolves_one or any(
            (batch < ONEDNN_BATCH) != (round(batch * growth) < ONEDNN_BATCH)
            for batch in batches
            for growth in growths
        )

    def _forward_levels(self, counted: Array) -> tuple[Array, Array]:
        count = len(self._measured.ops) - 1
        return forward_levels(counted[self._buffers], self._born, self._died, count)

    def _gradient_levels(self, blocks: Array) -> tuple[Array, Array, Array]:
        """For each stage: as it starts, the most while it runs, and the most after that."""
        levels = np.cumsum(np.append(0, blocks)[self._changed] * self._signs)
        marks = self._marks
        # Each range includes its last mark, which `reduceat` leaves out.
        within = np.maximum.reduceat(levels, marks.ravel()).reshape(-1, 4)
        running, after = (np.maximum(within[:, i], levels[marks[:, i + 1]]) for i in (0, 2))
        return levels[marks[:, 0]], running, after


def _with_numbers(problem: Problem, tables: Tables, time_factor: float) -> Problem:
    values = []
    for value, row in zip(problem.values, tables.values, strict=True):
        code = value.code and replace(
            value.code,
            nbytes=int(row["code_bytes"]),
            workspace=int(row["code_workspace"]),
            encode_seconds=float(row["encode_seconds"]),
            decode_seconds=float(row["decode_seconds"]),
        )
        copying = float(row["copy_seconds"])
        values.append(replace(value, nbytes=int(row["bytes"]), code=code, copy_seconds=copying))
    rows = tables.ops[["workspace", "before", "during", "seconds"]].tolist()
    ops = tuple(
        replace(
            op,
            workspace=workspace,
            before=before,
            after=during - workspace,
            seconds=seconds,
            first_run_seconds=time_factor * (op.first_run_seconds or op.seconds),
        )
        for op, (workspace, before, during, seconds) in zip(problem.ops, rows, strict=False)
    )
    levels = tables.nodes[["approach", "waiting", "running"]].tolist()
    nodes = tuple(
        replace(node, seconds=time_factor * node.seconds, approach=a, waiting=w, running=r)
        for node, (a, w, r) in zip(problem.nodes, levels, strict=True)
    )
    return replace(
        problem,
        values=tuple(values),
        ops=ops,
        nodes=nodes,
        returned=rows[-1][1],
        ballast=tables.ballast,
    )


def _op_facts(op: OpRecord, workspace: int, first_value: int, ledger: Ledger) -> KernelFacts:
    seen = dict(tensors_of(op))
    outside = sum(layout.nbytes for value, layout in seen.items() if not ledger.value_bytes[value])
    outside += workspace * (op.func is TILED)  # tiles need not shrink with the tensors
    tensors = [-1, *(first_value + value for value in seen)]
    return KernelFacts(workspace, tensors, outside, is_convolution(op_info(op.func).name))


def _elements(shapes: Sequence[torch.Size]) -> Array:
    return np.array([max(math.prod(shape), 1) for shape in shapes], np.float64)
