"""Tensors that may hold samples, or may have the batch's size by chance, as a mask can.

Until its use shows which, a tensor that is made from one has a mark for each of the two cases.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from memfit.samples.errors import MIXING_ADVICE, SampleError
from memfit.samples.marks import Kind, Mark, Mixed, is_kind, joined


@dataclass(eq=False)
class Guess:
    """That a tensor's rows are the samples'."""

    shape: tuple[int, ...]
    is_twin: bool = False
    """Whether it has the shape and the dtype of the model's first input."""
    is_right: bool | None = None

    @property
    def advice(self) -> str:
        return (
            f"A tensor of shape {self.shape} has the batch's size, so its rows count as the "
            "samples'. If all samples share it, make it a buffer of the model. If not, let each "
            "sample's loss read only its own row."
        )


class Trace(NamedTuple):
    """What a guess means for one tensor."""

    mark: Mark | None
    """If the guess is right."""
    rows: Tensor | None
    """Where the guessed rows lie, as owners. They are also followed through ops that mix them."""
    where: str
    """The op that made the tensor."""


class State(NamedTuple):
    sure: Mark | None
    """If no open guess is right."""
    traces: dict[Guess, Trace]

    def settled(self) -> State:
        """Without the guesses that have been decided."""
        if all(guess.is_right is None for guess in self.traces):
            return self
        sure, traces = self.sure, {g: x for g, x in self.traces.items() if g.is_right is None}
        for right in (trace for guess, trace in self.traces.items() if guess.is_right):
            sure = right.mark if sure is self.sure else joined(sure, right.mark, right.where)
            for guess, trace in traces.items():
                traces[guess] = trace._replace(mark=joined(trace.mark, right.mark, right.where))
        return State(sure, traces)

    def supposing(self, guess: Guess | None) -> Mark | None:
        return self.traces[guess].mark if guess in self.traces else self.sure

    def changed(self, change: Callable[[Mark | None], Mark | None]) -> State:
        traces = {guess: x._replace(mark=change(x.mark)) for guess, x in self.traces.items()}
        return State(change(self.sure), traces)

    def mixed_part(self) -> State:
        """What also holds for a tensor of another shape that has some of these values."""
        mixed = (each for each in self.traces.items() if isinstance(each[1].mark, Mixed))
        traces = {guess: trace._replace(rows=None) for guess, trace in mixed}
        return State(self.sure if isinstance(self.sure, Mixed) else None, traces)

    def with_leak(self, leak: State | None) -> State:
        """`leak` is the mixed part of values that got in unseen."""
        if leak is None:
            return self
        leak, traces = leak.settled(), {}
        for guess, trace in (leak.traces | self.traces).items():
            mark = joined(self.supposing(guess), leak.supposing(guess), trace.where)
            traces[guess] = trace._replace(mark=mark)
        return State(joined(self.sure, leak.sure, ""), traces)

    def mark(self) -> Mark | None:
        """An open guess counts as right, since that errs towards refusing."""
        return self._verdict()[0]

    def error(self) -> SampleError:
        mark, guess = self._verdict()
        assert isinstance(mark, Mixed)
        return mark.error(guess.advice if guess else MIXING_ADVICE)

    def _verdict(self) -> tuple[Mark | None, Guess | None]:
        """Also the guess without which the tensor would not be mixed."""
        mark, traces = self.settled()
        if is_kind(mark, Kind.ANY):
            return mark, None
        for guess, trace in traces.items():
            if is_kind(mark := joined(mark, trace.mark, trace.where), Kind.ANY):
                return mark, guess
        return mark, None


UNMARKED = State(None, {})
