"""Telling `optimize_step` whether a call's replays still need a weight that it wants to update."""

from __future__ import annotations

import weakref
from typing import Any

from torch import UntypedStorage

from memfit import _torch
from memfit.optimizers.readers import Use
from memfit.plan.schedule import REPLAY
from memfit.runtime.frame import CallFrame, State
from memfit.runtime.native.follower import Follower
from memfit.runtime.native.turns import Turns


class ReplayReads:
    """It goes by the schedule. Should that be made again, the weights' guards still hold."""

    def __init__(self, frame: CallFrame) -> None:
        self._frame = weakref.ref(frame)
        self._steps: list[Any] | None = None
        self._last_reads: dict[int, int] = {}

    @property
    def is_alive(self) -> bool:
        return self._frame() is not None

    def use_of(self, storage: UntypedStorage) -> Use:
        if (frame := self._frame()) is None:
            return Use(False, 0)
        if frame.follower:
            value, references = frame.follower.native.holds_of(storage)
            return Use(bool(references) and _follower_reads(frame.follower, value), references)
        values = [value for value, source in frame.cache.sources.items() if source is storage]
        views = sum(map(frame.cache.has_view, values))
        return Use(any(self._is_read_later(frame, value) for value in values), views)

    def _is_read_later(self, frame: CallFrame, value: int) -> bool:
        # With no schedule yet, any tensor that autograd still has to ask for may need it.
        if frame.state is not State.BACKWARD or frame.scheduled_pass is None:
            return any(frame.live_saves())
        steps = frame.schedule  # the next one is last
        if frame.scheduled_pass != _torch.backward_pass_id():
            # Either an earlier pass has had it, or this is a pass within that one.
            return bool(steps)
        if steps is not self._steps:
            self._steps, self._last_reads = steps, {}
            for place, (_, actions) in enumerate(steps):
                replayed = (frame.tape.ops[a.subject] for a in actions if a.kind == REPLAY)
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
