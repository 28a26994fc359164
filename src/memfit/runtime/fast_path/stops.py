"""Where a call can stop listening, if its plan keeps all that is saved from there on.

The rest of the forward pass then runs as plain PyTorch, at no cost. For memfit the call ends there,
and what is alive at that point is treated as its outputs are.

The dispatch mode can come off only while no op is on its way to it. That is so when autograd saves
an op's own result, so each stop is such a pack.
"""

from __future__ import annotations

from memfit.runtime.execution_plan import Stop
from memfit.runtime.fast_path.template import can_be_template
from memfit.runtime.frame import CallFrame


def stops_of(frame: CallFrame) -> list[Stop]:
    """In order. None has a saved tensor before it whose storage is still to be written to."""
    if frame.tiling or not can_be_template(frame):
        return []
    packs = [pack for pack in frame.packs if pack[1]]
    stops, unsettled_until = [], -1
    for (ops, saved, is_result), following in zip(packs, frame.saves[1:], strict=False):
        assert saved
        unsettled_until = max(unsettled_until, saved.buffer.value.made_at)
        if saved.instead_of:  # only the end of both shows that the result can stand in
            ends = (buffer.freed_at for buffer in (saved.buffer, saved.instead_of))
            unsettled_until = max(unsettled_until, *(end or len(frame.tape.ops) for end in ends))
        if is_result and following.sequence != saved.sequence and unsettled_until < ops:
            stops.append(Stop(saved.index, ops))
    return stops
