"""Turning a call's tape into the planner's numbers: one problem with memfit, and one without.

The second gives plain PyTorch's peak, so that a model which does not fit never has to run plainly.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from memfit import plan
from memfit.analysis import overheads
from memfit.analysis.accounting import Accounting
from memfit.analysis.costs import Costs
from memfit.analysis.sweeps import Tiled, tiled_op
from memfit.device import backend_of
from memfit.device.host_weights import part_named
from memfit.ops import op_info
from memfit.plan.tables import Array
from memfit.runtime.on_demand import uncosted_op
from memfit.runtime.state import CallState
from memfit.runtime.trace import Trace
from memfit.runtime.traffic import can_leave, weight_read_by
from memfit.tape.records import Buffer, OpRecord
from memfit.tiling.sweep import tile_bytes
from memfit.tiling.tensor import Deferred

LOSS_COPIES = 4
"""Of an output, in single precision. A mean of squares takes four, and cross-entropy three."""


def loss_bytes(roots: Iterable[Tensor], counted: Accounting) -> int:
    """Room for a loss that is computed outside the call, when all that the plan keeps is there."""
    sizes = [(_at_once(root) * max(root.element_size(), 4), root.device) for root in roots]
    return LOSS_COPIES * sum(counted(*size) for size in sizes)


def _at_once(root: Tensor) -> int:
    """How many of its elements a loss reads at a time."""
    if not (isinstance(root, Deferred) and (view := root.view_of_storage).is_deferred):
        return root.numel()
    tile = int(view.storage.region.scale * tile_bytes(view.layout)) // root.element_size()
    return min(tile, root.numel())


def costed_problem(
    state: CallState,
    trace: Trace,
    costs: Costs,
    nodes: tuple[plan.Node, ...],
    loss: int,
    tiling_seconds: float,
    constant: int,
) -> tuple[plan.Problem, dict[int, Tiled]]:
    """The call's problem, with what outlives it not yet taken to be held, and its sweeps by op.

    `tiling_seconds` are what tiles add to the backward pass. `constant` bytes are held all through.
    """
    before, after = forward_bytes_of(state, costs.counted)
    before, after = ([nbytes + constant for nbytes in each] for each in (before, after))
    records = state.tape.ops
    replays = costs.ops(records)
    the_long_way = [replace(op, shortcut=None, note=None) for op in records if op.shortcut]
    longer = iter(costs.ops(the_long_way))
    pairs = zip(records, replays, strict=True)
    first_runs = [next(longer) if op.shortcut else again for op, again in pairs]
    ops, unit, sweeps = [], costs.bench.view_seconds(), {}
    delays = overheads.delays(records, first_runs, overheads.added_work(trace, costs), unit)
    for index, (op, first, again) in enumerate(zip(records, first_runs, replays, strict=True)):
        bare = uncosted_op(state, op)
        cold = overheads.replay_factor(trace, op) * again.seconds
        if tiled := tiled_op(op, again, costs):
            sweeps[index] = tiled
        rounds = tiled.round_seconds if tiled else 0.0
        ops.append(
            plan.Op(
                bare.inputs,
                bare.outputs,
                cold + again.added_by(unit * overheads.replay_units(trace, op)),
                again.workspace,
                bare.overwrites,
                before[index],
                after[index] + first.workspace - again.workspace,
                first.seconds - rounds,
                delays[index] + rounds,
            )
        )
    overhead = sum(op.recording_seconds for op in ops) + tiling_seconds
    # The host's work for a copy is free for as long as kernels outlast their launches.
    idle = sum(cost.slack for cost in replays) / (sum(cost.seconds for cost in replays) + 1e-12)
    sending = unit * overheads.TRANSFER * max(1 - idle, 0.1)
    values = _with_weights(_values(state, costs, sending), records, sending)
    problem = plan.Problem(values, tuple(ops), nodes, before[-1] + loss, constant, overhead)
    return replace(problem, refills=not state.tape.is_sharded), sweeps


def plain_problem(
    state: CallState, problem: plan.Problem, nodes: tuple[plan.Node, ...], counted: Accounting
) -> plan.Problem:
    """The same step without memfit: whatever is saved is kept, and nothing else is."""
    # An offloaded weight is not kept. Each node that reads it fetches it.
    weights = {v: each.nbytes for v, each in enumerate(problem.values) if each.weight is not None}
    saved = {value for node in nodes for value in node.needs} - weights.keys()
    if weights:
        fetched = [sum(weights.get(value, 0) for value in node.needs) for node in nodes]
        pairs = zip(nodes, fetched, strict=True)
        nodes = tuple(replace(node, running=node.running + nbytes) for node, nbytes in pairs)
    values = tuple(
        plan.Value(counted.of(value) if value.index in saved else 0, planned.released)
        for value, planned in zip(state.tape.values, problem.values, strict=True)
    )
    ops = tuple(
        plan.Op((), (), op.seconds, op.workspace, (), op.before, op.after, op.first_run_seconds)
        for op in problem.ops
    )
    return plan.Problem(values, ops, nodes, problem.returned)


def with_held(problem: plan.Problem, held: dict[int, int]) -> plan.Problem:
    """The problem when the caller holds these values, of these sizes, all through backward."""
    values, ballast = list(problem.values), problem.ballast
    must_save = set(held).difference(value for op in problem.ops for value in op.outputs)
    for index, nbytes in held.items():
        if values[index].survives or (index in must_save and values[index].nbytes):
            values[index] = replace(values[index], held=True)
        else:
            ballast += nbytes
    return replace(problem, values=tuple(values), ballast=ballast)


def _death(state: CallState, buffer: Buffer, survivors: set[Buffer]) -> int:
    if buffer in survivors:
        return len(state.tape.ops) + 1
    # For what memfit holds whole in any case, the moment makes no difference to the sum.
    return buffer.last_read + 1 if buffer.freed_at is None else buffer.freed_at


def forward_levels(sizes: Array, born: Array, died: Array, ops: int) -> tuple[Array, Array]:
    """What the model itself holds before and after each op, and last of all as it returns.

    Each buffer has its size, the op that makes it, and the first op that runs without it.
    """
    made, freed = (
        np.bincount(at, sizes, ops + 2)[: ops + 1].astype(np.int64) for at in (born, died)
    )
    after = np.cumsum(made - freed)
    return after - made, after


def forward_bytes_of(state: CallState, counted: Accounting) -> tuple[list[int], list[int]]:
    survivors = set(state.survivors)
    buffers = [buffer for buffer in state.tape.buffers if buffer.allocated_at is not None]
    sizes = np.array([counted.of(buffer) for buffer in buffers], np.int64)
    born = np.array([buffer.allocated_at for buffer in buffers], np.intp)
    died = np.array([_death(state, buffer, survivors) for buffer in buffers], np.intp)
    before, after = forward_levels(sizes, born, died, len(state.tape.ops))
    return before.tolist(), after.tolist()


def _values(state: CallState, costs: Costs, sending_seconds: float) -> tuple[plan.Value, ...]:
    cache, survivors, away = state.cache, set(state.survivors), state.cache.away()
    last_in = {buffer.value.index: buffer for buffer in state.tape.buffers}
    values = []
    for value in state.tape.values:
        buffer = last_in.get(value.index)
        released = _death(state, buffer, survivors) if buffer else value.overwritten_at or 0
        is_whole = value.index in cache.whole
        if value.must_save and not is_whole and value.index not in cache.stored:
            values.append(plan.Value(0, released))
            continue
        has_code = buffer and not is_whole and value.index not in away
        way = state.way_to_store(buffer) if buffer and has_code else None
        copying = (
            0.0 if buffer or value.must_save else costs.copy_seconds(value.nbytes, value.device)
        )
        code = costs.storing(way, value) if way else None
        survives = is_whole and not value.must_save
        planned = plan.Value(
            costs.counted.of(value), released, copying, code, value.keepable, survives
        )
        if buffer and released < len(state.tape.ops) and _can_leave(state, buffer):
            planned = replace(planned, sending_seconds=sending_seconds)
        values.append(planned)
    return tuple(values)


def _can_leave(state: CallState, buffer: Buffer) -> bool:
    value = buffer.value
    if buffer.allocated_at is None or not can_leave(value.nbytes, value.device):
        return False
    if len(state.tape.streams) > 1 or state.has_inner_backward:
        return False
    return not state.has_forced_code(buffer) if value.must_save else value.keepable


def _with_weights(
    values: Sequence[plan.Value], ops: Sequence[OpRecord], sending_seconds: float
) -> tuple[plan.Value, ...]:
    """Tell the planner which values are fetched from offloaded weights."""
    changed, firsts = list(values), dict[str, int]()
    # A kernel that asks for a writable pointer gets a copy of a lazy clone.
    exposed = {value for op in ops if not op_info(op.func).is_aten for value in op.inputs}
    for op in ops:
        if (name := weight_read_by(op)) and (part := part_named(name)):
            value = op.outputs[0]
            changed[value] = replace(
                values[value],
                sending_seconds=sending_seconds,
                weight=firsts.setdefault(name, value),
                is_pageable=not part.copy.is_pinned,
                shares_resident=backend_of(part.copy.link.device).reads_in_place
                and value not in exposed,
            )
    return tuple(changed)
