"""A stretch of a reversible sequence: a forward pass that saves nothing, and the rebuilding after.

Autograd builds its usual graph, but saved-tensor hooks give it an empty *slot* for each tensor that
it saves. The frame holds only the first and the last activations. When backward unpacks a slot, the
frame inverts steps until it has inverted that slot's, and the replay in there fills all its slots:

    forward     x0 -> x1 -> x2 -> x3     the frame holds x3 and x0
    unpack      a slot of step 2         x2 is rebuilt from x3, and step 2's slots are filled
    unpack      a slot of step 1         step 2's are emptied, and x1 is rebuilt from x2

The graph is the one that stored activations would have, so all that autograd can do works, and in
the same order. A second backward pass first runs the steps forward again.

Each replay is checked before its slots are filled (`witnesses`). If an inverse has drifted, the
activation is *recovered*: computed forward from the last one that is held. On the way the frame
keeps *waypoints*, each at half the remaining distance, so that the next recoveries start nearer:

    x0 ........................ x32 .......... x48 ... x56 ... x63     recovering x63 from x0

So the gradients never rest on an inverse. At worst, n steps hold log(n) activations and run
n log(n) times.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit._torch.saved_hooks import call_with_hooks
from memfit._torch.thread_contexts import call_as_in_forward
from memfit.errors import MemfitError, OverwrittenError
from memfit.nn import fixed_point
from memfit.nn.callers import PlainCaller, another_result_error
from memfit.nn.fixed_point import value_of
from memfit.nn.record import Replay, Saved, Slot, StepRecord
from memfit.nn.steps import Activations, InvertibleStep
from memfit.nn.tensor_snapshot import MutationGuard, MutationGuards
from memfit.nn.witnesses import LARGE_ERROR, Sketch, repeats_on
from memfit.ops.context_snapshot import ContextSnapshot

RECOVERIES_PER_WAYPOINT = 4
"""A recovery keeps no waypoint for a distance that so few more of them are likely to cover."""


def _unpack(slot: Slot) -> Tensor:
    tensor: Tensor = slot.frame.tensor_of(slot)
    return tensor


class ReversibleFrame:
    """Call `run_step` for each step, and then `end`."""

    def __init__(self, guards: MutationGuards, note_drift: Callable[[float], None]) -> None:
        """`note_drift` is told the error of each rebuilt activation that backward uses."""
        self._note_drift = note_drift
        self._records: list[StepRecord] = []
        self._lock = threading.RLock()

        # These serve the forward pass.
        self._guards = guards
        self._context: ContextSnapshot | None = None
        self._sketches: tuple[Any, ...] = ()
        """One for each current activation, or None where no step has needed it."""
        self._paused: Activations | None = None
        """The current activations, while user code runs between two steps."""

        # These serve the backward pass.
        self._state: Activations = ()
        self._position = 0
        """The index of the step whose input `_state` is."""
        self._true_position = 0
        """The last position at which the state owed nothing to an inverse."""
        self._waypoints: dict[int, Activations] = {}

    @property
    def has_ended(self) -> bool:
        return bool(self._state)

    def run_step(self, step: InvertibleStep, state: Activations, plain: PlainCaller) -> Activations:
        # A hook may have drawn random numbers, or entered a context such as autocast.
        if self._context is None or self._paused is not None:
            self._context, last = ContextSnapshot(part.data for part in state), None
        else:
            last = self._records[-1] if self._records else None
        record = StepRecord(self._context, state[0].data.device, step, plain, self._guards, last)
        is_first, self._paused = not self._records, None
        self._records.append(record)
        # Autograd holds a hook for as long as the node, which is longer than the slots.
        own = weakref.proxy(self)
        try:
            run = partial(step.forward, state, record)
            parts = call_with_hooks(lambda tensor: own._pack(tensor), _unpack, run)
        finally:
            record.empty()
            # The list holds the graph, which holds this.
            record.log_dets = record.log_dets if record.log_dets is None else []
        record.digest.close()
        if is_first and not record.has_slots:  # backward will not come this far
            self._records.clear()
        else:
            self._sketch(record, state, parts)
            if is_first or step.keeps_input:
                self._keep_input(record, state, is_first)
        return step.with_changed(state, parts)

    def _pack(self, tensor: Tensor) -> Slot:
        return self._records[-1].new_slot(self, len(self._records) - 1, tensor)

    def _sketch(self, record: StepRecord, state: Activations, parts: Activations) -> None:
        """What one step made is what a later one replaces, and is sketched only once."""
        step = record.step
        if not step.may_drift:
            self._sketches = ()
            return
        known = self._sketches or (None,) * len(state)
        pairs = zip(step.changed(known), step.changed(state), strict=True)
        record.input_sketches = [sketch or _sketch_of(part) for sketch, part in pairs]
        record.output_sketches = made = tuple(map(_sketch_of, parts))
        self._sketches = step.with_changed(known, made)
        if None in record.input_sketches:  # its inverse could not be checked
            step.keeps_input = True

    def _keep_input(self, record: StepRecord, state: Activations, is_first: bool) -> None:
        step = record.step
        held = record.kept = _detached(step.changed(state))
        # Exact steps need no recovery, and subtract from their activations in place.
        if not step.is_exact and (is_first or step.starts_block):
            held = record.whole_input = _detached(state)
        record.guards = [MutationGuard(x) for x in held if isinstance(x, Tensor)]

    def pause(self, state: Activations) -> None:
        """Before a hook runs. If that runs a backward pass, the frame ends here."""
        self._paused = _detached(state)

    def end(self, state: Activations) -> None:
        # The caller may write to what it gets.
        parts = [part.clone() if isinstance(part, Tensor) else part for part in _detached(state)]
        self._position = self._true_position = len(self._records)
        self._state, self._paused, self._sketches = tuple(parts), None, ()

    def tensor_of(self, slot: Slot) -> Tensor:
        if self._paused is not None:
            self.end(tuple(map(fixed_point.for_subtraction, self._paused)))
        record = self._records[slot.index]
        record.runs_backward |= not self.has_ended
        if (tensor := slot.tensor) is None:
            tensor = call_as_in_forward(partial(self._fill, slot))
        if _torch.version_of(tensor) != slot.version:
            raise OverwrittenError(
                f"{record.step.name} has a tensor that is needed for gradient computation and "
                "has been modified by an inplace operation. Write to a copy."
            )
        return tensor

    def _fill(self, slot: Slot) -> Tensor:
        if not self.has_ended:
            raise MemfitError(
                "A block of a ReversibleSequential ran a backward pass through an earlier block "
                "within its forward pass. Set enabled = False for such blocks."
            )
        with self._lock:
            if self._position and self._records[self._position - 1].has_overwritten:
                raise MemfitError(
                    "An earlier backward pass through this ReversibleSequential was interrupted "
                    "while it rebuilt an activation. Run the forward pass again."
                )
            # Autograd frees a node's slots once it has run, unless the graph is retained.
            for record in self._records[self._position : self._position + 1]:
                record.empty()
            if self._position <= slot.index:
                self._pass_again(slot.index)
            while self._position > slot.index + 1:
                self._step_back()
            self._records[slot.index].fill(self._step_back())
            while not any(self._records[-1].living_slots()):  # nothing can ask for it again
                self._records.pop()
            assert slot.tensor is not None
            return slot.tensor

    def _pass_again(self, index: int) -> None:
        """Goes forward past a step, for a second backward pass. Only a true state can do that."""
        start = self._last_whole_input(index)
        is_true = self._records[self._position].step.is_exact
        if start is not None and (start > self._position or not is_true):
            self._go_to(start)
        while self._position <= index:
            self._step_forward()
        self._true_position = self._position

    def _step_back(self) -> Saved:
        """Moves to the input of the step before. Returns what autograd saved in that step."""
        index = self._position - 1
        record = self._records[index]
        if record.step.is_exact:
            return self._subtract(record)
        if self._whole_input(index) is None:
            saved = self._try_to_invert(record)
            if saved is not None:
                return saved
            self._recover(index)
        else:
            self._go_to(index)
        saved = self._replay_truly(record).saved
        self._waypoints.pop(index, None)
        self._true_position = index
        return saved

    def _subtract(self, record: StepRecord) -> Saved:
        step, kept = record.step, record.kept
        move = partial(step.invert, self._state, record, kept)
        parts, saved, agrees = record.replay(move, is_true=True)
        if not agrees:
            raise another_result_error(f"{step.name} gave another result when it ran again.")
        if kept:
            error = max(map(fixed_point.error, parts, kept))
            if error > (0 if repeats_on(record.device) else LARGE_ERROR):
                raise another_result_error(
                    f"The input of {step.name} came back off by {error:.1e}, so this pass's "
                    "gradients are wrong. A branch gave another result when it ran again."
                )
            self._note_drift(error)
            parts = tuple(map(fixed_point.for_subtraction, kept))
        state = _with_changed(step, self._state, parts)
        self._state, self._position, record.has_overwritten = state, self._position - 1, False
        return saved

    def _try_to_invert(self, record: StepRecord) -> Saved | None:
        """None if what it rebuilds is too far off, and then the state is as it was."""
        step, kept = record.step, record.kept
        if kept:  # one half is known, and the other has been rebuilt
            move = partial(step.forward, step.with_changed(self._state, kept), record)
            sketches = record.output_sketches
        else:
            move = partial(step.invert, self._state, record, None)
            sketches = record.input_sketches
        found, saved, agrees = record.replay(move, is_true=False)
        error = _error_within(sketches, found, at_least=0.0) if agrees else None
        if error is None:
            return None
        self._note_drift(error)
        state = _with_changed(step, self._state, kept or found)
        self._state, self._position = state, self._position - 1
        return saved

    def _recover(self, index: int) -> None:
        """Computes the input of a step forward, from the last activations that are held."""
        reach = max(self._true_position - index, 1)
        start = self._last_whole_input(index)
        assert start is not None, "the first inexact step keeps its whole input"
        self._go_to(start)
        while self._position < index:
            self._step_forward()
            is_halfway = self._position == (start + index + 1) // 2
            if is_halfway and index - start > RECOVERIES_PER_WAYPOINT * reach:
                start = self._position
                self._waypoints[start] = self._state

    def _step_forward(self) -> None:
        record = self._records[self._position]
        state = _with_changed(record.step, self._state, self._replay_truly(record).parts)
        self._state, self._position = state, self._position + 1

    def _replay_truly(self, record: StepRecord) -> Replay:
        """Runs the step forward from a true state, so a difference can only be its own."""
        step, state = record.step, self._state
        if record.kept:
            state = step.with_changed(state, record.kept)
        replay = record.replay(partial(step.forward, state, record), is_true=True)
        at_least = 0.0 if repeats_on(record.device) else LARGE_ERROR
        error = _error_within(record.output_sketches, replay.parts, at_least)
        if not replay.agrees or error is None:
            raise another_result_error(f"{step.name} gave another result when it ran again.")
        return replay

    def _whole_input(self, index: int) -> Activations | None:
        return self._records[index].whole_input or self._waypoints.get(index)

    def _last_whole_input(self, index: int) -> int | None:
        return next(filter(self._whole_input, range(index, -1, -1)), None)

    def _go_to(self, index: int) -> None:
        """To a step whose whole input is held."""
        held = self._whole_input(index) or ()
        self._state, self._position = tuple(map(fixed_point.for_subtraction, held)), index


def _sketch_of(part: fixed_point.Activation) -> Sketch | None:
    tensor = value_of(part)
    return Sketch(tensor) if _torch.is_ordinary(tensor) else None


def _error_within(
    sketches: Sequence[Sketch | None], parts: Activations, at_least: float
) -> float | None:
    """The largest error, or None if one is above both its sketch's tolerance and `at_least`."""
    largest = 0.0
    for sketch, part in zip(sketches, parts, strict=False):
        if sketch:
            error = sketch.error_of(value_of(part))
            if not error <= max(sketch.tolerance, at_least):
                return None
            largest = max(largest, error)
    return largest


def _with_changed(step: InvertibleStep, state: Activations, parts: Activations) -> Activations:
    return step.with_changed(_detached(state), tuple(map(fixed_point.detached_with_view, parts)))


def _detached(state: Activations) -> Activations:
    return tuple(map(fixed_point.detached, state))
