"""Turning a call's tape into the planner's numbers."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from memfit import plan
from memfit.tape import values as taped
from memfit.tape.layout import allocated_bytes
from memfit.training import overheads
from memfit.training.call import Call
from memfit.training.costs import Costs


def bare_problem(call: Call, node: plan.Node) -> plan.Problem:
    """What depends on what, with no costs: enough to make a schedule from."""
    values = []
    for value in call.tape.values:
        codec = call.shelf.codes.get(value.index, (None,))[0]
        values.append(plan.Value(0, 0, code=plan.Code(1, codec.exact) if codec else None))
    ops = tuple(_bare_op(call, op) for op in call.tape.ops)
    return plan.Problem(tuple(values), ops, (node,))


def costed_problem(call: Call, costs: Costs, nodes: tuple[plan.Node, ...]) -> plan.Problem:
    """The call's problem, with what outlives it not yet taken to be held by the caller."""
    before, after = _forward_bytes(call)
    replays = [costs.op(op) for op in call.tape.ops]
    ops, unit = [], costs.bench.view_seconds()
    for index, (op, again) in enumerate(zip(call.tape.ops, replays, strict=True)):
        first = costs.op(replace(op, shortcut=None, note=None)) if op.shortcut else again
        seconds = again.seconds + unit * overheads.replay_units(call.tape, op)
        ops.append(
            replace(
                _bare_op(call, op),
                seconds=seconds,
                first_run_seconds=first.seconds,
                workspace=again.workspace,
                before=before[index],
                after=after[index] + first.workspace - again.workspace,
            )
        )
    overhead = unit * overheads.recording_units(call)
    problem = plan.Problem(_values(call, costs), tuple(ops), nodes, before[-1], 0, overhead)
    return replace(problem, refills=not call.tape.is_sharded)


def plain_problem(call: Call, problem: plan.Problem, nodes: tuple[plan.Node, ...]) -> plan.Problem:
    """The same step without memfit: whatever is saved is pinned, and nothing else is kept."""
    saved = {value for node in nodes for value in node.needs}
    values = tuple(
        plan.Value(size_of(value) if value.index in saved else 0, planned.released)
        for value, planned in zip(call.tape.values, problem.values, strict=True)
    )
    ops = tuple(replace(op, inputs=(), outputs=(), overwrites=()) for op in problem.ops)
    return plan.Problem(values, ops, nodes, problem.returned)


def with_held(problem: plan.Problem, held: dict[int, int]) -> plan.Problem:
    """The problem when the caller holds these values, of these sizes, all through backward."""
    values, ballast = list(problem.values), 0
    pinned = set(held).difference(*(op.outputs for op in problem.ops))
    for index, nbytes in held.items():
        if values[index].survives or (index in pinned and values[index].nbytes):
            values[index] = replace(values[index], held=True)
        else:
            ballast += nbytes
    return replace(problem, values=tuple(values), ballast=ballast)


def size_of(thing: taped.Value | taped.Buffer) -> int:
    return allocated_bytes(thing.nbytes, thing.device)


def _bare_op(call: Call, op: taped.Op) -> plan.Op:
    if not op.replayable:
        return plan.Op((), (), 0.0)
    inputs = tuple(value for value in op.inputs if value not in call.shelf.sources)
    return plan.Op(inputs, op.outputs, 0.0, overwrites=tuple(old for old, _ in op.written))


def _death(call: Call, buffer: taped.Buffer, survivors: set[taped.Buffer]) -> int:
    if buffer in survivors:
        return len(call.tape.ops) + 1
    # For what memfit holds whole in any case, the moment makes no difference to the sum.
    return buffer.last_read + 1 if buffer.died is None else buffer.died


def _forward_bytes(call: Call) -> tuple[list[int], list[int]]:
    """What the model itself holds before and after each op, and last of all as it returns."""
    survivors, count = set(call.survivors), len(call.tape.ops)
    born, died = [0] * (count + 2), [0] * (count + 2)
    for buffer in call.tape.buffers:
        if buffer.born is not None:
            born[buffer.born] += size_of(buffer)
            died[_death(call, buffer, survivors)] += size_of(buffer)
    after = list(accumulate(new - gone for new, gone in zip(born, died, strict=True)))[:-1]
    return [total - new for total, new in zip(after, born, strict=False)], after


def _values(call: Call, costs: Costs) -> tuple[plan.Value, ...]:
    shelf, survivors = call.shelf, set(call.survivors)
    last_in = {buffer.value.index: buffer for buffer in call.tape.buffers}
    values = []
    for value in call.tape.values:
        buffer = last_in.get(value.index)
        released = _death(call, buffer, survivors) if buffer else value.superseded or 0
        is_whole = value.index in shelf.whole
        if value.pin and not is_whole and value.index not in shelf.codes:
            values.append(plan.Value(0, released))
            continue
        codec = call.codec_of(buffer) if buffer and not is_whole else None
        copying = 0.0 if buffer or value.pin else costs.copy_seconds(value.nbytes, value.device)
        code = costs.code(codec, value) if codec else None
        survives = is_whole and not value.pin
        values.append(plan.Value(size_of(value), released, copying, code, value.keepable, survives))
    return tuple(values)
