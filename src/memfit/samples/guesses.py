"""Tensors that may hold samples, or may have the batch's size by chance, as a mask can.

Until its use shows which, a tensor that is made from one has a mark for each of the two cases.
With 8 samples of 8 tokens, a tensor of shape (8, 8) may be their labels or a causal mask.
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
    is_like_input: bool = False
    """Whether it has the shape and the dtype of the model's first input."""
    is_right: bool | None = None

    @property
    def advice(self) -> str:
        return (
            f"A tensor of shape {self.shape} has the batch's size, so its rows count as the "
            "samples'. If all samples share it, make it a buffer of the model. If not, let each "
            "sample's loss read only its own row."
        )


class GuessedMark(NamedTuple):
    """What a guess means for one tensor."""

    mark: Mark | None
    """If the guess is right."""
    rows: Tensor | None
    """Where the guessed rows lie, as owners. They are also followed through ops that mix them."""
    where: str
    """The op that made the tensor."""


class TensorState(NamedTuple):
    sure: Mark | None
    """If no open guess is right."""
    guessed: dict[Guess, GuessedMark]

    def settled(self) -> TensorState:
        """Without the guesses that have been decided."""
        if all(guess.is_right is None for guess in self.guessed):
            return self
        sure, guessed = self.sure, {g: x for g, x in self.guessed.items() if g.is_right is None}
        for right in (entry for guess, entry in self.guessed.items() if guess.is_right):
            sure = right.mark if sure is self.sure else joined(sure, right.mark, right.where)
            for guess, entry in guessed.items():
                guessed[guess] = entry._replace(mark=joined(entry.mark, right.mark, right.where))
        return TensorState(sure, guessed)

    def supposing(self, guess: Guess | None) -> Mark | None:
        return self.guessed[guess].mark if guess in self.guessed else self.sure

    def rows_of(self, guess: Guess) -> Tensor | None:
        return self.guessed[guess].rows if guess in self.guessed else None

    def changed(self, change: Callable[[Mark | None], Mark | None]) -> TensorState:
        guessed = {guess: x._replace(mark=change(x.mark)) for guess, x in self.guessed.items()}
        return TensorState(change(self.sure), guessed)

    def mixed_part(self) -> TensorState:
        """What also holds for a tensor of another shape that has some of these values."""
        mixed = (each for each in self.guessed.items() if isinstance(each[1].mark, Mixed))
        guessed = {guess: entry._replace(rows=None) for guess, entry in mixed}
        return TensorState(self.sure if isinstance(self.sure, Mixed) else None, guessed)

    def with_leak(self, leak: TensorState | None) -> TensorState:
        """`leak` is the mixed part of values that got in unseen."""
        if leak is None:
            return self
        leak, guessed = leak.settled(), {}
        for guess, entry in (leak.guessed | self.guessed).items():
            mark = joined(self.supposing(guess), leak.supposing(guess), entry.where)
            guessed[guess] = entry._replace(mark=mark)
        return TensorState(joined(self.sure, leak.sure, ""), guessed)

    def mark(self) -> Mark | None:
        """An open guess counts as right, since that errs towards refusing."""
        return self._verdict()[0]

    def error(self) -> SampleError:
        mark, guess = self._verdict()
        assert isinstance(mark, Mixed)
        return mark.error(guess.advice if guess else MIXING_ADVICE)

    def _verdict(self) -> tuple[Mark | None, Guess | None]:
        """Also the guess without which the tensor would not be mixed."""
        mark, guessed = self.settled()
        if is_kind(mark, Kind.ANY):
            return mark, None
        for guess, entry in guessed.items():
            if is_kind(mark := joined(mark, entry.mark, entry.where), Kind.ANY):
                return mark, guess
        return mark, None


UNMARKED = TensorState(None, {})
