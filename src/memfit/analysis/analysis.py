"""What is learnt from one call and holds for every call with the same tape. It has no tensors.

accounting.py  what a tensor counts towards the budget
graph.py       the autograd nodes, in the order in which the engine will run them
costs.py       each distinct op, node and codec, measured alone on what operands.py provides
checkpoints.py what a checkpoint region takes when it runs again
twins.py       the backward of an op in such a region
guesses.py     the nodes that can't be measured, and observed.py what real passes show of them
checksums.py   what the guards against writes hold on an accelerator
gradients.py   the bytes of gradients at each node, from a dry run of the engine
tiled_nodes.py that run's nodes with deferred values, and sweeps.py the cost of their tiles
stages.py      which node needs which saved tensors
problems.py    all that as a `plan.Problem`
ledger.py      that problem at other sizes, by the factors in proportions.py
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memfit import _torch
from memfit.analysis import problems
from memfit.analysis.accounting import Accounting
from memfit.analysis.bench import Bench
from memfit.analysis.checkpoints import Checkpoints
from memfit.analysis.checksums import Checksums
from memfit.analysis.costs import Costs
from memfit.analysis.gradients import dry_run
from memfit.analysis.graph import Graph, is_accumulator, op_name
from memfit.analysis.guesses import Guesser
from memfit.analysis.ledger import Ledger, Sizes
from memfit.analysis.loads import DryRun, Load
from memfit.analysis.occupancy import Occupancy
from memfit.analysis.stages import (
    DeferredInfo,
    Stage,
    joined,
    needed_by,
    nodes_of,
    requests_after,
    stages_of,
)
from memfit.analysis.sweeps import Tiled
from memfit.analysis.tiled_nodes import operands_of
from memfit.device import HOST
from memfit.layout import Layout
from memfit.ops import trust
from memfit.ops.kinds import is_convolution
from memfit.plan import Problem
from memfit.plan.tables import Array
from memfit.runtime.execution_plan import is_like
from memfit.runtime.handles import SavedTensor
from memfit.runtime.state import CallState
from memfit.runtime.trace import Trace
from memfit.tape import marks
from memfit.tape.records import OpRecord
from memfit.tape.tape import Tape

Shapes = Sequence[torch.Size]
HOST_RNG_BYTES = 5056
"""Each real checkpoint region keeps a copy of the host's random state until it has run again."""


class SavedInfo(NamedTuple):
    save: int
    module: str
    op: str
    layout: Layout
    value: int
    shape_only: bool
    must_save: str | None
    plain_value: int
    """What plain PyTorch holds for it, since `value` may be a substitute."""
    load: Load
    """That of its node."""
    is_operand: bool = False
    """Of a deferred value, which is what plain PyTorch saves there."""


class TiledPlace(NamedTuple):
    """An op or a node of the problem at which tiles are made."""

    field: Literal["workspace", "running", "approach"]
    """Where their bytes count. The first is an op's."""
    position: int
    tiled: tuple[Tiled, ...]
    whole_bytes: int = 0
    """Of the deferred values that are in use there."""


class _Counted(NamedTuple):
    """A call under one way of counting bytes."""

    run: DryRun
    each_node: list[Stage]
    stages: list[Stage]
    """With those joined that hand on a deferred gradient."""
    groups: tuple[tuple[int, ...], ...]
    problem: Problem
    sweeps: dict[int, Tiled]


class Analysis:
    def __init__(
        self,
        state: CallState,
        graph: Graph,
        ending: Hashable,
        quick: bool,
        inputs: Shapes,
        occupancy: Occupancy,
        checkpoints: Checkpoints,
    ) -> None:
        """`quick` runs each kernel once only, which gives exact bytes and rougher seconds."""
        tape = state.tape
        self._is_own = np.array([not value.is_source for value in tape.values], np.bool_)
        self.trace = Trace(state)
        self.ending = ending
        self.value_bytes = [value.nbytes for value in tape.values]
        self.outline = outline_of(tape)
        self.structure = structure_of(state)

        self.tiling, self.tile_obstacles = state.tiling, state.tile_obstacles

        counted = Accounting.for_call(state)
        self.device = counted.device
        self.survivors = {b.value.index: counted.of(b) for b in state.survivors}
        self.roots = {_value_of(state, each) for root in graph.roots for each in operands_of(root)}
        """The survivors that a loss is taken of. Whatever computes it is likely to hold them."""

        leaves = (node.variable for node in graph.order if is_accumulator(node))
        copies = marks.lazy_copies_of(leaves) if state.tiling else []
        self.shared_weight_bytes = sum(counted(copy.nbytes(), copy.device) for copy in copies)
        """Deferred outputs share so much with the weights, and get a copy when those change."""
        self.first_node = tape.first_node

        self.occupancy = occupancy
        guessed = problems.loss_bytes(graph.roots, counted) if occupancy.outside else 0
        loss = max(guessed, occupancy.findings.loss)
        checksums = Checksums(state, inputs)
        self.checksum_bytes = checksums.nbytes() * counted.is_worst_case

        def measure(counted: Accounting, at_most: bool) -> _Counted:
            costs = Costs(state, bench, counted)
            guesser = Guesser(costs, checkpoints, at_most)
            run = dry_run(graph, guesser, dict(occupancy.gradient_uses))
            each_node = stages_of(state, graph, run.loads)
            stages = joined(each_node, state, counted)
            nodes, groups = nodes_of(stages, counted, plainly=False)
            added = sum(tiled.added_seconds for load in run.loads for tiled in load.tiled)
            constant = occupancy.findings.unforeseen + self.checksum_bytes * counted.is_worst_case
            constant += counted(len(checkpoints.starting_at) * HOST_RNG_BYTES, HOST)
            problem, sweeps = problems.costed_problem(
                state, self.trace, costs, nodes, loss, added, constant
            )
            return _Counted(run, each_node, stages, groups, problem, sweeps)

        # Plain PyTorch is counted at its best, so that a share of its peak holds in any case.
        at_best = counted._replace(is_worst_case=False)
        with Bench(quick, self._held_bytes(state), self.device) as bench:
            ours = plain = measure(counted, at_most=True)
            self.is_in_doubt = bool(ours.run.guesses or checkpoints.starting_at)
            is_hopeful = occupancy.findings.is_hopeful
            if counted.is_worst_case or (self.is_in_doubt and is_hopeful):
                plain = measure(at_best, at_most=not is_hopeful)

        self.guesses = ours.run.guesses
        self.at_best = plain.problem if is_hopeful and plain is not ours else None
        """The problem if the allocator wastes nothing, and all guesses come out at their least."""
        regions = checkpoints.starting_at.values()
        self.checkpointed = frozenset(index for region in regions for index in region.ops)
        custom = [node for node in graph.order if _torch.is_custom(node)]
        self.functions = {
            index: op_name(type(node).__name__, is_generated=False)
            for node in custom
            for index in checkpoints.ops_of(node)
        }
        """For each op that ran inside a custom `Function`, the name of that."""
        self.refused_functions = {
            op_name(type(node).__name__, is_generated=False)
            for node in custom
            if (function := _torch.function_of(node)) is None or trust.has_word(function)
        }
        """Those for which `replayable` would change nothing."""
        self.region_bytes = max((n for each in regions for n in each.at_most.levels), default=0)

        self.problem, self.groups = ours.problem, ours.groups
        self.tiled_places = _tiled_places(ours.sweeps, ours.stages)
        self.ledger = Ledger(ours.problem, state, ours.run, ours.stages, counted, inputs, checksums)
        run, each_node, stages = plain.run, plain.each_node, plain.stages
        self.loads = [*zip(map(_torch.sequence_number, graph.order), run.loads, strict=True)]
        """Of each node, in the engine's order, with its sequence number."""
        plain_nodes, self.plain_groups = nodes_of(stages, at_best, plainly=True)
        self.plain = problems.plain_problem(state, plain.problem, plain_nodes, at_best)
        self.loss_bytes = loss
        self.plain_ledger = Ledger(self.plain, state, run, stages, at_best, inputs, None)
        self.convolves = any(is_convolution(stage.name) for stage in stages)
        self.requests = requests_after(stages, self.problem)
        self.gradient_bytes = max((stage.load.settled for stage in stages), default=0)
        self.node_of = {index: node for node, group in enumerate(self.groups) for index in group}

        described = (_describe(saved, stage) for stage in each_node for saved in stage.saves)
        self.saved = sorted(described, key=lambda saved: saved.save)
        self.deferred = sorted(info for stage in each_node for info in stage.deferred)

    def _held_bytes(self, state: CallState) -> int:
        """What the call holds while it is measured, and may not hold in backward."""
        whole = (state.cache.whole.keys() | self.survivors.keys()) - self.roots
        stored = (each.way.stored_bytes(each.nbytes) for each in state.cache.stored.values())
        return sum(state.tape.values[value].nbytes for value in whole) + sum(stored)

    @property
    def ops(self) -> tuple[OpRecord, ...]:
        return self.trace.steps

    def module_of_node(self, sequence: int) -> str:
        """That which ran the op of the node with this sequence number."""
        own = sequence + 1 - self.first_node
        return next((op.module for op in self.ops if op.sequence >= own), "")

    def seconds_lost_to_smallest_tiles(self) -> float:
        scales = self.tiling.scales if self.tiling else ()
        smallest = {kind.region for kind, scale in scales if scale == 1}
        tiles = (tiled for place in self.tiled_places for tiled in place.tiled)
        return sum(tiled.round_seconds for tiled in tiles if tiled.region in smallest)

    def saved_in_plain_pytorch(self) -> list[SavedInfo | DeferredInfo]:
        """In order, with each deferred value in place of its operands."""
        found: list[SavedInfo | DeferredInfo] = [s for s in self.saved if not s.is_operand]
        found += self.deferred
        return sorted(found, key=lambda each: getattr(each, "after", each.save))

    def can_serve(self, state: CallState) -> bool:
        """Whether a call differs from this one in sizes alone."""
        return outline_of(state.tape) == self.outline and structure_of(state) == self.structure

    def resembles(self, state: CallState) -> bool:
        """`can_serve` for a call whose ops have not been compared as they ran."""
        if not self.can_serve(state) or [v.nbytes for v in state.tape.values] == self.value_bytes:
            return False  # at equal sizes something else must have changed
        return all(map(is_like, state.tape.ops, self.ops))

    def has_order_of(self, saves: Sequence[Layout]) -> bool:
        """Kernels choose their algorithm, and so their workspace, by the order of dimensions."""
        measured = (saved.layout for saved in self.trace.saves)
        pairs = {(id(a), id(b)): (a, b) for a, b in zip(saves, measured, strict=False)}
        return all(_memory_order(a, b) == _memory_order(b, a) for a, b in pairs.values())

    def own_bytes(self, values: Sequence[int]) -> Array:
        """A call's raw bytes with 0 for the sources, since an input may lie in any storage."""
        found: Array = np.array(values, np.int64) * self._is_own
        return found

    def with_values(self, raw: Array, inputs: Shapes | None = None) -> Analysis:
        """An estimate of the problems, for values of these bytes."""
        other, inputs = copy.copy(self), inputs or self.ledger.inputs
        other.problem = self.ledger.problem_at(raw, inputs)
        other.loss_bytes = 0
        other.plain, other.at_best = self.plain_ledger.problem_at(raw, inputs), None
        counted = self.ledger.counted_bytes(raw).tolist()
        other.survivors = {value: counted[value] for value in self.survivors}
        return other

    def rescaled(self, sizes: Sizes, inputs: Shapes) -> Analysis:
        """An estimate for a call that differs in sizes alone, to report on."""
        other = self.with_values(self.own_bytes(sizes.values), inputs)
        other.saved = [saved._replace(layout=sizes.saves[saved.save]) for saved in self.saved]
        layouts = dict(enumerate(sizes.deferred_saves))
        other.deferred = [d._replace(layout=layouts.get(d.save, d.layout)) for d in self.deferred]
        return other


def outline_of(tape: Tape) -> Hashable:
    """Equal for tapes that differ in sizes alone, where one's plan is a start for the other."""
    return len(tape.values), tuple((op.func, op.inputs, op.outputs) for op in tape.ops)


def structure_of(state: CallState) -> Hashable:
    """With the outline, all that a schedule relies on. Equal ones can share their schedules."""
    saves = list(state.live_saves())
    ways = map(state.way_to_store, {saved.buffer: None for saved in saves})
    return (
        tuple([(op.replayable, op.written) for op in state.tape.ops]),
        tuple([value.must_save for value in state.tape.values]),
        frozenset(state.cache.sources),
        tuple([(saved.index, saved.buffer.value.index, saved.need) for saved in saves]),
        tuple([way and way.exact for way in ways]),
        state.constraints(),
    )


def _memory_order(layout: Layout, other: Layout) -> list[tuple[int, bool]]:
    """Of the dimensions that have a say in both."""
    dims = [
        dim for dim, pair in enumerate(zip(layout.size, other.size, strict=False)) if min(pair) > 1
    ]
    return [(dim, layout.stride[dim] == 0) for dim in sorted(dims, key=layout.stride.__getitem__)]


def _describe(saved: SavedTensor, stage: Stage) -> SavedInfo:
    value, plain = saved.buffer.value, (saved.instead_of or saved.buffer).value
    where = saved.index, saved.module, stage.name, saved.layout
    facts = value.index, saved.need == "shape", value.must_save, plain.index
    return SavedInfo(*where, *facts, stage.load, saved.index in stage.operands)


def _tiled_places(sweeps: dict[int, Tiled], stages: list[Stage]) -> list[TiledPlace]:
    places, node = [TiledPlace("workspace", op, (tiled,)) for op, tiled in sweeps.items()], 0
    for stage in stages:
        is_node, load = bool(needed_by(stage, plainly=False)), stage.load
        if load.tiled:
            whole = load.whole_bytes + load.whole_saved_bytes
            places.append(TiledPlace("running" if is_node else "approach", node, load.tiled, whole))
        node += is_node
    return places


def _value_of(state: CallState, tensor: Tensor) -> int | None:
    buffer = state.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
    return buffer.value.index if buffer else None
