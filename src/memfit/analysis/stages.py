"""Which node asks for which saved tensors, and merging the nodes that ask for none.

The search takes time for each node, and many need no data. So those are folded into the next one:

    autograd       sum, view, add, gelu(h), addmm(x)
    the planner    gelu needs `h`, after the peak of the first three; addmm needs `x`
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.analysis.accounting import Accounting
from memfit.analysis.graph import Graph, op_name
from memfit.analysis.loads import Load
from memfit.analysis.tiled_nodes import deferred_saves_in
from memfit.device import backend_of, host_weights
from memfit.device.backends import most_allocated_bytes
from memfit.layout import Layout
from memfit.plan import Node, Problem
from memfit.runtime.handles import Handle, Passthrough, SavedTensor, parts_in
from memfit.runtime.state import CallState
from memfit.runtime.traffic import weight_read_by
from memfit.tape.records import ValueRecord
from memfit.tiling.saves import DeferredSave
from memfit.utils.nested import tensors_in


class Stage(NamedTuple):
    name: str
    saves: list[SavedTensor]
    load: Load
    outside_bytes: int = 0
    """Of the weights and inputs that its node has saved, and of its tiles."""
    operands: frozenset[int] = frozenset()
    """The indices of those `saves` that are operands of deferred values."""
    deferred: tuple[DeferredInfo, ...] = ()
    may_write: bool = False
    """Whether its node is not known to leave the saved tensors as they are."""
    fetches: tuple[int, ...] = ()
    """The offloaded weights that its node has held on to, and fetches by itself."""


class DeferredInfo(NamedTuple):
    """A deferred value that a node has saved."""

    save: int
    module: str
    op: str
    layout: Layout
    after: int
    """The index of a saved tensor beside it."""


def stages_of(state: CallState, graph: Graph, loads: list[Load]) -> list[Stage]:
    """A stage for each node of the graph, and for saved tensors that no node of it shows."""
    unclaimed = set(state.live_saves())
    stages: list[Stage] = []
    opaque: dict[int, Stage] = {}
    weights = _offloaded_weights(state)
    for node, load in zip(graph.order, loads, strict=True):
        packed = parts_in(node)
        saves = [h.saved for h in packed if isinstance(h, Handle) and h.saved in unclaimed]
        unclaimed.difference_update(saves)
        outside = [each.tensor for each in packed if isinstance(each, Passthrough)]
        name = op_name(type(node).__name__, _torch.is_generated(node))
        nbytes = sum(tensor.nbytes for tensor in outside if _torch.is_ordinary(tensor))
        nbytes += max((tiled.workspace for tiled in load.tiled), default=0)
        operands = {h.saved.index for h in packed if isinstance(h, Handle) and h.by_value}
        deferred = deferred_saves_in(node) if state.deferred_saves else ()
        described = tuple(_describe(save, name) for save in deferred)
        may_write = _torch.is_custom(node)
        stages.append(Stage(name, saves, load, nbytes, frozenset(operands), described, may_write))
        if weights:  # bitsandbytes puts its weight on `ctx`
            outside += tensors_in(vars(node)) if may_write and hasattr(node, "__dict__") else ()
            stages[-1] = _fetching(stages[-1], outside, weights)
        if not packed and not _torch.is_generated(node):
            opaque[_torch.sequence_number(node)] = stages[-1]

    # The node of an in-place op on a view hides its slots, but it is made just as they are filled.
    strays: defaultdict[int, list[SavedTensor]] = defaultdict(list)
    for saved in sorted(unclaimed, key=lambda saved: saved.index):
        owners = (opaque.get(saved.sequence - back) for back in range(3))
        owner = next(filter(None, owners), None)
        (owner.saves if owner else strays[saved.sequence]).append(saved)

    # The rest belong to side branches, such as a loss that a hook has collected.
    pending = sorted(strays)
    merged: list[Stage] = []
    waiting = mark = 0
    for node, stage in zip([*graph.order, None], [*stages, None], strict=True):
        waiting, mark = (stage.load.waiting, stage.load.marks[0]) if stage else (waiting, mark)
        while pending and (node is None or pending[-1] > _torch.sequence_number(node)):
            saves = strays[pending.pop()]
            running = waiting + 2 * max(saved.layout.nbytes for saved in saves)
            defers = bool(merged) and merged[-1].load.defers
            load = Load(waiting, running, waiting, 0.0, marks=(mark,) * 4, defers=defers)
            merged.append(Stage("side branch", saves, load, may_write=True))
        merged += [stage] if stage else []
    return merged


def _offloaded_weights(state: CallState) -> dict[str, ValueRecord]:
    """By name, the first value that is fetched from each."""
    fetches = ((weight_read_by(op), op) for op in reversed(state.tape.ops))
    return {name: state.tape.values[op.outputs[0]] for name, op in fetches if name}


def _fetching(stage: Stage, held: list[Tensor], weights: dict[str, ValueRecord]) -> Stage:
    names = {part.name: None for tensor in held for part in host_weights.parts_in(tensor)}
    values = [weights[name] for name in names if name in weights]
    nbytes = sum(most_allocated_bytes(value.nbytes, value.device) for value in values)
    load = stage.load._replace(
        running=stage.load.running + nbytes, workspace=stage.load.workspace + nbytes
    )
    fetches = tuple(value.index for value in values)
    return stage._replace(load=load, fetches=fetches, outside_bytes=stage.outside_bytes + nbytes)


def _describe(save: DeferredSave, op: str) -> DeferredInfo:
    near = next((part.saved for part in save.parts if isinstance(part, Handle)), None)
    module, after = (near.module, near.index) if near else ("", -1)
    module = module if save.module is None else save.module
    return DeferredInfo(save.index, module, op, save.layout, after)


def joined(stages: Iterable[Stage], state: CallState, counted: Accounting) -> list[Stage]:
    """Those that hand on a deferred gradient are one to the planner, since it holds their saves."""
    found: list[Stage] = []
    for stage in stages:
        if not (found and found[-1].load.defers):
            found.append(stage)
            continue
        first, load = found[-1], stage.load
        before = max(first.load.running, first.load.after)
        # Only the last one gains from overwriting.
        taken = 0 if load.overwrites is None else counted.of(state.tape.values[load.overwrites])
        running = max(before + taken, load.running)
        plainly = max(first.load.running + first.load.spared, load.running + load.spared)
        load = load._replace(
            waiting=first.load.waiting,
            running=running,
            seconds=first.load.seconds + load.seconds,
            workspace=max(first.load.workspace, load.workspace),
            requests=first.load.requests + load.requests,
            marks=(first.load.marks[0], *load.marks[1:]),
            blocks=first.load.blocks + load.blocks,
            tiled=first.load.tiled + load.tiled,
            spared=plainly - running,
            whole_bytes=max(first.load.whole_bytes, load.whole_bytes),
            whole_saved_bytes=first.load.whole_saved_bytes + load.whole_saved_bytes,
        )
        outside, operands = (
            first.outside_bytes + stage.outside_bytes,
            first.operands | stage.operands,
        )
        saves, may_write = first.saves + stage.saves, first.may_write or stage.may_write
        fetches = first.fetches + stage.fetches
        found[-1] = Stage(stage.name, saves, load, outside, operands, (), may_write, fetches)
    return found


def nodes_of(
    stages: Iterable[Stage], counted: Accounting, plainly: bool
) -> tuple[tuple[Node, ...], tuple[tuple[int, ...], ...]]:
    """The planner's nodes, and for each the indices of its saved tensors.

    Stages that need no data only count towards the next node's approach. `plainly` applies no
    saving rule.
    """
    nodes, groups = [], []
    approach, seconds = 0, 0.0
    for stage in stages:
        load, needed = stage.load, needed_by(stage, plainly)
        running = load.running + (load.spared if plainly else stand_in_bytes(stage, counted))
        seconds += load.seconds
        if needed:
            buffers = [(plainly and saved.instead_of) or saved.buffer for saved in needed]
            needs = tuple({buffer.value.index: None for buffer in buffers})
            overwrites = None if plainly else load.overwrites
            levels = approach, load.waiting, running
            before = seconds - load.seconds
            node = Node(needs, seconds, *levels, overwrites, stage.may_write, before, stage.fetches)
            nodes.append(node)
            groups.append(tuple(saved.index for saved in needed))
            approach, seconds = load.after, 0.0
        else:
            approach = max(approach, running, load.after)
            # memfit gets no say at such a node, so the copy has to start at the last one.
            if stage.fetches and nodes and not (plainly or nodes[-1].fetches):
                nodes[-1] = replace(nodes[-1], fetches=stage.fetches)
    return (*nodes, Node((), seconds, approach)), (*groups, ())


def requests_after(stages: Iterable[Stage], problem: Problem) -> tuple[tuple[int, ...], ...]:
    """For each node, the largest blocks that autograd holds at once from there to the next."""
    nodes, values = problem.nodes, problem.values
    made: list[list[int]] = [[]]
    for _, saves, load, *_ in stages:
        made += [[]] if any(saved.need != "shape" for saved in saves) else []
        made[-1] += load.requests
    found = []
    for (node, following), sizes in zip(pairwise(nodes), made[1:], strict=True):
        rise = max(node.running, following.approach) - node.waiting
        # A gradient that is written over a saved value allocates nothing.
        rise -= 0 if node.overwrites is None else values[node.overwrites].nbytes
        held = []
        for size in sorted(sizes, reverse=True):
            if 0 < size <= rise:
                held.append(size)
                rise -= size
        found.append(tuple(held))
    return tuple(found)


def needed_by(stage: Stage, plainly: bool) -> list[SavedTensor]:
    if plainly:
        return [saved for saved in stage.saves if saved.index not in stage.operands]
    return [saved for saved in stage.saves if saved.need != "shape"]


def stand_in_bytes(stage: Stage, counted: Accounting) -> int:
    layouts = [saved.layout for saved in stage.saves if saved.need == "shape"]
    costly = [layout for layout in layouts if not backend_of(layout.device).has_free_zeros]
    return sum(counted(layout.span, layout.device) for layout in costly)
