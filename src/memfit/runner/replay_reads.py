"""Telling `optimize_step` whether a call's replays still need a weight that it wants to update."""

from __future__ import annotations

import weakref
from typing import Any

from torch import UntypedStorage

from memfit import _torch
from memfit.optimizers.readers import Use
from memfit.plan.schedule import REPLAY
from memfit.runtime.native.follower import Follower
from memfit.runtime.native.turns import Turns
from memfit.runtime.state import CallState, Phase


class ReplayReads:
    """It goes by the schedule. Should that be made again, the weights' guards still hold."""

    def __init__(self, state: CallState) -> None:
        self._state = weakref.ref(state)
        self._steps: list[Any] | None = None
        self._last_reads: dict[int, int] = {}

    @property
    def is_alive(self) -> bool:
        return self._state() is not None

    def use_of(self, storage: UntypedStorage) -> Use:
        if (state := self._state()) is None:
            return Use(False, 0)
        if state.follower:
            value, references = state.follower.native.holds_of(storage)
            return Use(bool(references) and _follower_reads(state.follower, value), references)
        values = [value for value, source in state.cache.sources.items() if source is storage]
        views = sum(map(state.cache.has_view, values))
        return Use(any(self._is_read_later(state, value) for value in values), views)

    def _is_read_later(self, state: CallState, value: int) -> bool:
        # With no schedule yet, any tensor that autograd still has to ask for may need it.
        if state.phase is not Phase.BACKWARD or state.scheduled_pass is None:
            return any(state.live_saves())
        steps = state.schedule  # the next one is last
        if state.scheduled_pass != _torch.backward_pass_id():
            # Either an earlier pass has had it, or this is a pass within that one.
            return bool(steps)
        if steps is not self._steps:
            self._steps, self._last_reads = steps, {}
            for place, (_, actions) in enumerate(steps):
                replayed = (state.tape.ops[a.subject] for a in actions if a.kind == REPLAY)
                for read in (read for op in replayed for read in op.inputs):
                    self._last_reads.setdefault(read, place)
        return self._last_reads.get(value, len(steps)) < len(steps)


def _follower_reads(follower: Follower, value: int) -> bool:
    turns: Turns | None = follower.turns
    if turns is None:
        return bool(follower.native.has_handles())
    if turns.backward_pass != _torch.backward_pass_id():
        return not turns.are_over
    return turns.will_read(value)
