"""Follows samples through the forward pass, and keeps each tensor's marks.

Mixing is only noted here. It is refused once a gradient arrives, since a metric may mix freely:

    h = layer(x)      # `Owners`: row `i` is sample `i`'s
    m = h.std(0)      # `Mixed`, and harmless if it is only logged
    h[:, 0] = m[0]    # a write through a view, so `h` is mixed as well
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ops import kinds
from memfit.ownership import flow, indexing
from memfit.ownership.calls import OpCall, tensors_in
from memfit.ownership.owners import Mixing, along, are_several, filled, placed, varying
from memfit.samples import evidence, marking
from memfit.samples.counts import Counts, Operands, UncorrectableError
from memfit.samples.errors import BATCH_NORM_ADVICE, COUNT_ADVICE, EARLY_ADVICE, SampleError
from memfit.samples.escapes import Escapes
from memfit.samples.guesses import UNMARKED, Guess, GuessedMark, TensorState
from memfit.samples.leaks import Leaks
from memfit.samples.marks import Kind, Mark, Mixed, Owners, is_kind
from memfit.samples.modules import Modules
from memfit.samples.python_calls import PythonCalls

States = dict[int, TensorState]
"""By the ids of an op's operands."""


class Forward:
    def __init__(self, size: int, modules: Modules, python: PythonCalls | None) -> None:
        """`python` is given under a clip, which needs more."""
        self._states: Any = WeakIdKeyDictionary()
        self._leaks = Leaks()
        self._size, self._modules, self._python = size, modules, python
        self._has_input = False
        self.counts, self.escapes = Counts(size), Escapes(size, modules.model)

    def state_of(self, tensor: Tensor) -> TensorState | None:
        state: TensorState = self._states.get(tensor, UNMARKED)
        state = state.settled().with_leak(self._leaks.in_memory_of(tensor))
        return state if state.sure or state.guessed else None

    def mixed(self) -> list[tuple[Tensor, TensorState]]:
        """The living tensors with a graph that must not get a gradient."""
        states = [(x, state) for x, state in self._states.items() if x.requires_grad]
        refused = Kind.ANY, Kind.NORM, Kind.PAIRS
        return [(x, state) for x, state in states if is_kind(state.mark(), *refused)]

    def own(self, tensor: Tensor, numbers: Tensor) -> None:
        """For the model's first input, which is a batch for certain."""
        state = self.state_of(tensor) or UNMARKED
        for guess, entry in state.guessed.items():
            if entry.rows is not None and entry.rows.shape == numbers.shape:
                guess.is_right = True
        if not state.settled().sure:
            self._states[tensor] = TensorState(Owners(numbers), state.guessed)

    def suppose(self, tensor: Tensor, numbers: Tensor, guess: Guess) -> None:
        """Unless the tensor is being followed already."""
        if tensor not in self._states:
            self._states[tensor] = TensorState(
                None, {guess: GuessedMark(Owners(numbers), numbers, "An input")}
            )

    def keep_mixed(self, first: Tensor, dim: int) -> None:
        """Forgets the owners from before the model's call, since its input numbers the samples."""
        self._has_input = True
        own = (self.state_of(first) or UNMARKED).mark()
        if isinstance(own, Owners) and not torch.equal(own.numbers, along(dim, first.shape)):
            self.counts = Counts(self._size)  # the samples were counted in another order
        for tensor in list(self._states):
            mark = (self.state_of(tensor) or UNMARKED).mark()
            if mark is None or (isinstance(mark, Owners) and not mark.scaled_at):
                del self._states[tensor]
            elif isinstance(mark, Mixed) and mark.kind is not Kind.COUNT:
                advice = mark.advice or EARLY_ADVICE
                self._states[tensor] = TensorState(mark._replace(advice=advice), {})

    def mixing_along(self, first: Tensor, dim: int) -> Mixed | None:
        """If the rows of the model's input come from rows that were mixed."""
        for entry in (self.state_of(first) or UNMARKED).guessed.values():
            is_along = entry.rows is not None and varying(entry.rows) == [dim]
            if is_along and isinstance(entry.mark, Mixed):
                return entry.mark._replace(advice=entry.mark.advice or EARLY_ADVICE)
        return None

    def assign(self, tensor: Tensor, mark: Mark) -> None:
        self._states[tensor] = TensorState(mark, {})

    def as_target_count(self, given: Any) -> Tensor:
        """A copy that is known to be a count, even if it was counted outside the block."""
        count = given.detach().clone() if isinstance(given, Tensor) else torch.tensor(given)
        where = f"The number of targets {self._modules.place()}"
        self.assign(count, Mixed(where, Kind.COUNT, is_whole=True, advice=COUNT_ADVICE))
        self.counts.declare(count, given)
        return count

    def read(self, tensor: Tensor, what: str, caller: FrameType) -> None:
        """See `python_calls.Listener`."""
        if not (state := self.state_of(tensor)) or (mark := state.mark()) is None:
            return
        if what == "sizes":
            if self._size_is_a_count(tensor, mark):
                self.escapes.read_sizes(tensor, mark, self._modules.place(), caller)
        elif self.counts.is_same_for_all(tensor):
            return  # each sample alone would read the same
        elif what == "truth":
            self.escapes.read_truth(tensor, mark, self._modules.place())
        else:
            self.escapes.read_values(tensor, mark, self._modules.place(), caller)

    def _size_is_a_count(self, tensor: Tensor, mark: Mark) -> bool:
        if isinstance(mark, Owners):
            return self.counts.has_uneven_rows(tensor, mark.numbers)
        return self.escapes.has_found_size(tensor)

    def end_totals(self, tensor: Tensor) -> None:
        """For a result of the model that is too large to be its loss."""

        def ended(mark: Mark | None) -> Mark | None:
            if isinstance(mark, Owners):
                return Mixed(mark.scaled_at) if mark.scaled_at else mark
            return mark.fully_mixed() if mark and mark.kind is Kind.TOTAL else mark

        if state := self.state_of(tensor):
            self._states[tensor] = state.changed(ended)

    def run(self, call: OpCall, run: Callable[[], Any]) -> Any:
        """`run` runs the op."""
        states = {id(x): state for x in call.tensors if (state := self.state_of(x))}
        if index := self._leaks.index_of(call):
            states = _with_index(call, states, index)
        leak = self._leak_into(call, states)
        reads_marks = states and not call.info.reads_shape_only
        # A max_norm shortens an embedding's rows alike, whichever sample looks them up.
        if not (leak or reads_marks) or call.name == "embedding_renorm":
            return run()
        if call.name in kinds.BATCH_NORMS and self._modules.innermost():
            self._check_batch_norm(call, states)
        before = call
        if call.info.reshapes_in_place and id(call.tensors[0]) in states:
            old = call.tensors[0].detach()
            states[id(old)] = states.pop(id(call.tensors[0]))
            before = call.with_tensors(lambda _: old)
        if _guesses_in(states):
            states = self._without_refuted_guesses(before, states)
            states = _without_permutations(before, states, self._size)
        operands = self.counts.operands_of(before, states) if self._python else None
        output = run()
        if call.name == "_local_scalar_dense":
            self._leaks.note_number(output, states[id(call["self"])])
            if self._python and self._python.caller and self._is_statistic(call["self"]):
                self._python.converted.append(output)
        results, target = tensors_in(output), call.written
        for result, state in zip(results, self._states_for(before, states, results), strict=True):
            state = state.with_leak(leak)
            if self._python:
                self.escapes.follow(before, states, result)
            if operands and (result is results[0] or call.info.is_view):
                state = self._with_own_counts(before, operands, result, state)
            if not call.info.is_view:
                self._leaks.note_write(result, state)
            if result is target and (base := _torch.base_of(result)) is not None:
                self._write_through(base, result, state)
            self._set(result, state)
        return output

    def _is_statistic(self, tensor: Tensor) -> bool:
        mark = (self.state_of(tensor) or UNMARKED).mark()
        return isinstance(mark, Mixed) and not self.counts.is_same_for_all(tensor)

    def _leak_into(self, call: OpCall, states: States) -> TensorState | None:
        leak = self._leaks.among_arguments(call)
        if leak or not self._python:
            return leak
        mixed = self.escapes.leak_into(call, states, self._python)
        return TensorState(mixed, {}) if mixed else None

    def _with_own_counts(
        self, call: OpCall, operands: Operands, result: Tensor, state: TensorState
    ) -> TensorState:
        try:
            self.counts.follow(call, operands, result, state.mark())
        except UncorrectableError:
            return TensorState(Mixed(self._where(call), advice=COUNT_ADVICE), {})
        return state

    def _set(self, tensor: Tensor, state: TensorState) -> None:
        if state.sure or state.guessed:
            self._states[tensor] = state
        else:
            self._states.pop(tensor, None)

    def _without_refuted_guesses(self, call: OpCall, states: States) -> States:
        known = states if self._has_input else _with_widest_as_sure(call, states)
        for guess in _guesses_in(known):
            if evidence.shows_sharing(call, known, guess, self._size):
                guess.is_right = False
        return {key: state.settled() for key, state in states.items()}

    def _states_for(self, call: OpCall, states: States, results: list[Tensor]) -> list[TensorState]:
        if not results:
            return []
        where = self._where(call)

        def marks_for(guess: Guess | None) -> list[Mark | None]:
            marks = {key: mark for key, x in states.items() if (mark := x.supposing(guess))}
            return marking.marks_for(call, marks, results, self._size, where)

        found = [TensorState(mark, {}) for mark in marks_for(None)]
        for guess in _guesses_in(states):
            rows = _rows_for(call, states, guess, results)
            for state, mark, each in zip(found, marks_for(guess), rows, strict=True):
                if mark is not None:
                    is_lost = isinstance(mark, Mixed) and each is not None and not are_several(each)
                    state.guessed[guess] = entry = GuessedMark(
                        mark, None if is_lost else each, where
                    )
                    if evidence.shows_a_batch(state.sure, entry):
                        guess.is_right = True
        return found

    def _write_through(self, base: Tensor, view: Tensor, new: TensorState) -> None:
        old, was = self.state_of(base) or UNMARKED, self.state_of(view) or UNMARKED
        new = new.settled()

        def written(guess: Guess | None) -> Mark | None:
            whole, before, after = (state.supposing(guess) for state in (old, was, new))
            mixed = [mark for mark in (whole, after) if isinstance(mark, Mixed)]
            if mixed:
                worst = min(mixed, key=lambda mark: mark.kind)
                return worst.fully_mixed() if worst.kind is Kind.PAIRS else worst
            if not isinstance(after, Owners) or (
                isinstance(before, Owners) and torch.equal(before.numbers, after.numbers)
            ):
                return whole
            earlier = whole.numbers if isinstance(whole, Owners) else None
            numbers = flow.after_write(base, earlier, view, after.numbers)
            numbers = None if numbers is None else filled(numbers, self._size)
            return None if numbers is None else after._replace(numbers=numbers)

        guessed = {}
        for guess, entry in (old.guessed | new.guessed).items():
            whole, part = old.rows_of(guess), new.rows_of(guess)
            rows = whole if part is None else flow.after_write(base, whole, view, part)
            guessed[guess] = GuessedMark(written(guess), rows, entry.where)
        self._set(base, TensorState(written(None), guessed))

    def _check_batch_norm(self, call: OpCall, states: States) -> None:
        """Before it updates its statistics."""
        state = states.get(id(call["input"]))
        if state and isinstance(mark := state.mark(), Owners):
            try:
                marking.owners_of(call, {id(call["input"]): mark.numbers}, [call["input"]])
            except Mixing:
                raise SampleError(
                    f"{self._where(call)} is batch norm in train mode, which mixes samples. "
                    f"{BATCH_NORM_ADVICE}"
                ) from None

    def _where(self, call: OpCall) -> str:
        return f"The op {call.name.strip('_')} {self._modules.place()}"


def _guesses_in(states: States) -> list[Guess]:
    return list({guess: None for state in states.values() for guess in state.guessed})


def _with_widest_as_sure(call: OpCall, states: States) -> States:
    """Before the model's call no sample is known for sure, so the likeliest are the measure."""
    guesses = _guesses_in(states)
    widest = max(guesses, key=lambda guess: len(guess.shape))
    others = [x for x in guesses if x is not widest]
    if call.name not in kinds.PRODUCTS:
        others = [x for x in others if len(x.shape) < len(widest.shape)]
    if not others:
        return states
    return {
        key: TensorState(x.supposing(widest), {g: x.guessed[g] for g in others if g in x.guessed})
        for key, x in states.items()
    }


def _with_index(call: OpCall, states: States, index: TensorState) -> States:
    """For `select`. A label owns its row of a table, and a rank may not pick a sample."""
    source, mark = call["self"], index.mark()
    if not states and isinstance(mark, Owners):
        numbers = placed(mark.numbers, 0, source.dim())
        guessed = {g: GuessedMark(Owners(numbers), None, x.where) for g, x in index.guessed.items()}
        return {id(source): TensorState(Owners(numbers) if index.sure else None, guessed)}
    own = states.get(id(source), UNMARKED).mark()
    if is_kind(mark, Kind.ANY) and isinstance(own, Owners) and own.numbers.size(call["dim"]) > 1:
        return {id(source): states[id(source)].with_leak(index.mixed_part())}
    return states


def _without_permutations(call: OpCall, states: States, size: int) -> States:
    """An index that puts the samples in another order has their number, but belongs to none."""

    def owners(tensor: Tensor) -> Tensor | None:
        mark = states.get(id(tensor), UNMARKED).mark()
        return mark.numbers if isinstance(mark, Owners) else None

    states = dict(states)
    for index in indexing.moving_samples(call, owners):
        state = states.get(id(index), UNMARKED)
        if state.guessed and indexing.is_permutation(index, size):
            states[id(index)] = TensorState(state.sure, state.mixed_part().guessed)
    return states


def _rows_for(
    call: OpCall, states: States, guess: Guess, results: list[Tensor]
) -> list[Tensor | None]:
    """Where an op mixes the guessed rows, those of one operand may still make an axis."""
    guessed = {key: state.guessed[guess] for key, state in states.items() if guess in state.guessed}
    rows = {key: entry.rows for key, entry in guessed.items() if entry.rows is not None}
    alone = [{key: each} for key, each in rows.items()] if len(rows) > 1 else []
    for some in [rows, *alone] if rows else []:
        try:
            return marking.owners_of(call, some, results)
        except Mixing:
            continue
    first, keeps_axes = call.tensors[0], call.has("dim") or call.has("normalized_shape")
    return [rows.get(id(first)) if keeps_axes and x.shape == first.shape else None for x in results]
