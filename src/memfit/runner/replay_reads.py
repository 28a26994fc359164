"""Telling `optimize_step` whether a call's replays still need a weight that it wants to update."""

from __future__ import annotations

import weakref
from typing import Any

from torch import UntypedStorage

from memfit import _torch
from memfit.optimizers.readers import Use
from memfit.plan.schedule import REPLAY
from memfit.runtime.frame import CallFrame, State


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
        values = [value for value, source in frame.cache.sources.items() if source is storage]
        held = frame.fast_call.tensors if frame.fast_call else ()
        tensors = sum((value in held) + frame.cache.has_view(value) for value in values)
        return Use(any(self._is_read_later(frame, value) for value in values), tensors)

    def _is_read_later(self, frame: CallFrame, value: int) -> bool:
        call = frame.fast_call
        if frame.state is not State.BACKWARD or (call and call.turns is None):
            return _has_readers(frame)
        if (call.backward_pass if call else frame.scheduled_pass) != _torch.backward_pass_id():
            # Either an earlier pass has had it, or this is a pass within that one.
            return bool(call.turns if call else frame.schedule) or (not call and _is_stale(frame))
        steps: Any = call.turns if call else frame.schedule  # the next one is last
        if steps is not self._steps:
            self._steps, self._last_reads = steps, {}
            for place, step in enumerate(steps):
                for read in [each[0] for each in step.guarded] if call else _inputs(frame, step[1]):
                    self._last_reads.setdefault(read, place)
        return self._last_reads.get(value, len(steps)) < len(steps)


def _inputs(frame: CallFrame, actions: list[Any]) -> list[int]:
    replayed = (frame.tape.ops[action.subject] for action in actions if action.kind == REPLAY)
    return [value for op in replayed for value in op.inputs]


def _has_readers(frame: CallFrame) -> bool:
    """Before there is a schedule: whether autograd still has a tensor to ask for."""
    if frame.fast_call:
        return any(handle and handle() for handle in frame.fast_call.handles)
    return any(frame.live_saves())


def _is_stale(frame: CallFrame) -> bool:
    """Whether it has just left the fast path, and has no schedule of its own yet."""
    return frame.scheduled_pass is None and _has_readers(frame)
