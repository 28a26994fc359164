"""Under `memory`, the calls whose backward passes have not started.

Each plan has a share of the room, by how many calls the loop is known to make before one pass. When
a step makes more, the earlier ones let go of all that they can recompute.
"""

from __future__ import annotations

import weakref

from memfit.runner.calls import CallSummary
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.state import CallState, Phase


class WaitingCalls:
    def __init__(self) -> None:
        self._calls: list[tuple[weakref.ref[CallState], CallSummary]] = []

    def add(self, state: CallState, call: CallSummary) -> None:
        self._calls.append((weakref.ref(state), call))

    def make_room(self, expected: int) -> None:
        """For one more, where the plans have room for so many in all."""
        living = [(state, call) for each, call in self._calls if (state := each())]
        waiting = [(state, call) for state, call in living if state.phase is Phase.SEALED]
        if len(waiting) < expected:
            self._calls = [(weakref.ref(state), call) for state, call in waiting]
            return
        self._calls = []
        for state, call in waiting:
            # Another thread may be starting its backward pass, and then waits for the runner.
            if state.lock.acquire(blocking=False):
                try:
                    _displace(state, call)
                finally:
                    state.lock.release()


def _displace(state: CallState, call: CallSummary) -> None:
    if state.phase is Phase.SEALED:
        call.is_displaced = True
        deoptimize(state, "another call needs its room")
        state.abandon_plan()
