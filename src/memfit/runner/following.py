"""Deciding whether a call of a known kind starts with the native follower."""

from __future__ import annotations

from memfit.runtime.state import CallState
from memfit.runtime.trace import Trace
from memfit.utils.log import logger

MISSES = 3
"""After so many calls in a row have left the follower, the next is recorded as a new trace."""
LONGEST_REST = 64


class TraceChoice:
    """The trace that the calls of one kind follow.

    Calls with the same ops and sizes can still differ in a way that the follower does not take,
    such as a new dropout rate. A deoptimized call costs more than one that is recorded from its
    start. So a trace that keeps missing is replaced, and tried ever more rarely if that fails too.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._misses = 0
        self._rest = 0
        """How many calls are still to be recorded, before the follower is tried again."""
        if trace.obstacle:
            logger.debug("This kind of call can't be followed natively: %s.", trace.obstacle)

    def for_next_call(self, rules: tuple[str, ...]) -> Trace | None:
        if self._rest:
            self._rest -= 1
            return None
        return None if self._trace.obstacle or self._trace.rules != rules else self._trace

    def note(self, state: CallState) -> None:
        """A call of this kind has ended its forward pass."""
        if state.follower:
            self._misses = 0
        elif state.was_deoptimized:
            self._misses += 1
            if self._misses >= MISSES:
                self._rest = min(2 ** (self._misses - MISSES + 1), LONGEST_REST)
        elif self._misses >= MISSES or self._trace.rules != state.rules:
            self._trace = Trace(state)
