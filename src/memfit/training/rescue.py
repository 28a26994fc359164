"""Serving a backward pass that runs before there is a plan, such as a gradient penalty's."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import UntypedStorage

from memfit import _torch
from memfit.errors import MemfitError
from memfit.plan import Node, Plan
from memfit.plan.simulator import Simulator, Step
from memfit.tape import writes
from memfit.tape.layout import flat
from memfit.training.call import Call
from memfit.training.handles import Handle, handles_in
from memfit.training.problems import bare_problem

PASSING = "it was rebuilt for a backward pass inside the call"


def rescue(call: Call, handle: Handle, recording: bool) -> UntypedStorage:
    """Rebuilds at once all that the pass can reach from here, and no other branch."""
    shelf, value = call.shelf, handle.saved.buffer.value.index
    lasts = not recording or _torch.graph_is_retained()
    if lasts and not handle.saved.buffer.value.pin:
        call.insisted.add(value)
    if value in shelf.whole or value in shelf.codes:
        return shelf.whole[value] if value in shelf.whole else shelf.decode(value)
    handles = [each for each in {handle, *_ahead(handle)} if each.saved.need != "shape"]
    if recording:
        _drop_doubtful(call)
    found, rebuilt = _storages(call, handles)
    if lasts:
        shelf.whole |= found | rebuilt
        # The tape must come out the same whether a value was kept or rebuilt.
        for buffer in {each.saved.buffer for each in handles} if recording else ():
            if buffer.value.index in rebuilt:
                call.tape.follow(buffer, rebuilt[buffer.value.index])
                writes.mark(flat(rebuilt[buffer.value.index], torch.uint8))
        return shelf.whole[value]

    # Autograd frees each handle as its node runs. Until then the forward pass holds these.
    for storage in rebuilt.values():
        if not call.tape.find(storage):
            call.tape.set_value(call.tape.add_buffer(storage, len(call.tape.ops)), None, PASSING)
    found |= rebuilt
    for each in handles:
        each.ready = found.get(each.saved.buffer.value.index)
    return found[value]


def possible(steps: list[list[Step]] | None) -> list[list[Step]]:
    if steps is None:
        raise MemfitError(
            "Backward asks again for a tensor that was freed after its last use. "
            "Pass retain_graph=True to the earlier backward pass."
        )
    return steps


def _drop_doubtful(call: Call) -> None:
    """No replay may start from a value that is kept, but may have been written to unseen."""
    for buffer, storage in call.tape.living():
        index = buffer.value.index
        is_kept = not buffer.value.pin and call.shelf.whole.get(index) is storage
        if is_kept and not writes.storage_is_marked(storage):
            del call.shelf.whole[index]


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
    call: Call, handles: list[Handle]
) -> tuple[dict[int, UntypedStorage], dict[int, UntypedStorage]]:
    """Of the values that are not on the shelf, those that are still alive, and the rebuilt rest."""
    shelf, alive, missing = call.shelf, {}, set()
    at_hand = shelf.whole.keys() | shelf.codes.keys()
    for buffer in {handle.saved.buffer for handle in handles}:
        if buffer.value.index in at_hand:
            continue
        if buffer.storage and (storage := buffer.storage()) is not None:
            alive[buffer.value.index] = storage
        else:
            missing.add(buffer.value.index)
    needs = tuple(sorted(missing))
    simulator = Simulator(bare_problem(call, Node(needs, 0.0)))
    steps = simulator.steps(Plan(), shelf.whole.keys(), shelf.codes.keys(), [0], at_hand)
    try:
        return alive, shelf.carry_out(possible(steps)[0], needs, call.codec_for)
    finally:
        shelf.forget_views()
