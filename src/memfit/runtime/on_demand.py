"""Serving a backward pass that runs before there is a plan, such as a gradient penalty's.

    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)    # inside the call

The first node that asks has all recomputed that the pass can reach from there, in one go. That
stays at hand only if the pass retains its graph.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import UntypedStorage

from memfit import _torch
from memfit.errors import MemfitError
from memfit.layout import flat
from memfit.plan import Code, Node, Op, Plan, Problem, Value
from memfit.plan.simulator import Action, Simulator
from memfit.runtime.handles import Handle, handles_in
from memfit.runtime.state import CallState
from memfit.tape import marks
from memfit.tape.records import OpRecord

PASSING = "it was rebuilt for a backward pass inside the call"


def recompute_on_demand(state: CallState, handle: Handle) -> UntypedStorage:
    recording = state.in_forward
    if recording and not state.has_inner_backward:
        _follow_all_kept(state)
    cache, value = state.cache, handle.saved.buffer.value.index
    lasts = not recording or _torch.graph_is_retained()
    if lasts and not handle.saved.buffer.value.must_save:
        state.always_kept.add(value)
    if value in cache.whole or value in cache.stored:
        return cache.whole[value] if value in cache.whole else cache.stored[value].get()
    handles = [each for each in {handle, *_ahead(handle)} if each.saved.need != "shape"]
    if recording:
        _drop_doubtful(state)
    found, rebuilt = _storages(state, handles)
    if lasts:
        for index, storage in (found | rebuilt).items():
            cache.keep(index, storage)
        # The tape must come out the same whether a value was kept or rebuilt.
        for buffer in {each.saved.buffer for each in handles} if recording else ():
            if buffer.value.index in rebuilt:
                state.tape.follow(buffer, rebuilt[buffer.value.index])
                marks.mark(flat(rebuilt[buffer.value.index], torch.uint8))
        return cache.whole[value]

    # Autograd frees each handle as its node runs. Until then the forward pass holds these.
    for storage in rebuilt.values():
        if not state.tape.find(storage):
            state.tape.add_buffer(storage, len(state.tape.ops), None, PASSING)
    found |= rebuilt
    for each in handles:
        each.ready = found.get(each.saved.buffer.value.index)
    return found[value]


def possible(actions: list[list[Action]] | None) -> list[list[Action]]:
    if actions is None:
        raise MemfitError(
            "Backward asks again for a tensor that was freed after its last use. "
            "Pass retain_graph=True to the earlier backward pass."
        )
    return actions


def _follow_all_kept(state: CallState) -> None:
    """They are about to be read by ops again, so the tape must know those that it has forgotten."""
    state.has_inner_backward = True
    state.cache.forget_views()
    for buffer in state.saves_on:
        storage = buffer.storage() if buffer.storage else None
        if storage is not None and not state.tape.find(storage):
            state.tape.follow(buffer, storage)
            marks.mark(_torch.empty_tensor_on(storage))


def _drop_doubtful(state: CallState) -> None:
    """No replay may start from a value that is kept, but may have been written to unseen."""
    state.cache.stop_watching_host_sources()
    for buffer, storage in state.tape.living():
        index = buffer.value.index
        is_kept = not buffer.value.must_save and state.cache.whole.get(index) is storage
        if is_kept and not marks.storage_is_marked(storage):
            state.cache.drop(index)


def _ahead(handle: Handle) -> Iterator[Handle]:
    """The same call's unserved handles, in the running node and all that it leads to."""
    pending = [node] if (node := _torch.running_node()) is not None else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield from (h for h in handles_in(node) if h.server is handle.server and h.ready is None)
        successors = {successor for successor, _ in node.next_functions} - seen - {None}
        seen |= successors
        pending += successors


def _storages(
    state: CallState, handles: list[Handle]
) -> tuple[dict[int, UntypedStorage], dict[int, UntypedStorage]]:
    """Of the values that are not in the cache, those that are still alive, and the rebuilt rest."""
    cache, alive, missing = state.cache, {}, set()
    at_hand = cache.at_hand()
    for buffer in {handle.saved.buffer for handle in handles}:
        if buffer.value.index in at_hand:
            continue
        if buffer.storage and (storage := buffer.storage()) is not None:
            alive[buffer.value.index] = storage
        else:
            missing.add(buffer.value.index)
    needs = tuple(sorted(missing))
    simulator = Simulator(_uncosted_problem(state, Node(needs, 0.0)))
    actions = simulator.schedule(Plan(), cache.whole.keys(), cache.stored.keys(), [0], at_hand)
    try:
        return alive, cache.run(possible(actions)[0], needs, state.way_for)
    finally:
        cache.forget_views()


def _uncosted_problem(state: CallState, node: Node) -> Problem:
    """What depends on what, which is enough to make a schedule from."""
    codes = {value: Code(1, each.way.exact) for value, each in state.cache.stored.items()}
    values = tuple(Value(0, 0, code=codes.get(value.index)) for value in state.tape.values)
    return Problem(values, tuple(uncosted_op(state, op) for op in state.tape.ops), (node,))


def uncosted_op(state: CallState, op: OpRecord) -> Op:
    if not op.replayable:
        return Op((), (), 0.0)
    inputs = tuple(value for value in op.inputs if value not in state.cache.sources)
    return Op(inputs, op.outputs, 0.0, overwrites=tuple(old for old, _ in op.written))
