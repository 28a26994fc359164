"""One call of a reversible sequence: a forward pass that saves nothing, and the rebuilding after.

Autograd builds its usual graph, but saved-tensor hooks give it an empty *slot* for each tensor that
it saves. The frame holds only the last activations. When backward unpacks a slot, the frame inverts
steps until it has inverted that slot's, and the replay in there fills all the step's slots:

    forward     x0 -> x1 -> x2 -> x3     the frame holds x3, and x0 to check against
    unpack      a slot of step 2         x2 is rebuilt from x3, and step 2's slots are filled
    unpack      a slot of step 1         step 2's are emptied, and x1 is rebuilt from x2

The graph is the one that stored activations would have, so all that autograd can do works, and in
the same order. A second backward pass first runs the steps forward again.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit._torch_contexts import call_as_in_forward
from memfit._torch_hooks import call_with_hooks
from memfit.errors import MemfitError, OverwrittenError
from memfit.nn import fixed_point
from memfit.nn.callers import RULE, PlainCaller, ReplayingCaller, another_result_error, repeats_on
from memfit.nn.context_snapshot import ContextSnapshot
from memfit.nn.fixed_point import value_of
from memfit.nn.steps import Activations, Concat, InvertibleStep
from memfit.nn.tensor_snapshot import MutationGuard, MutationGuards
from memfit.ops.settings import Undo, with_undo

LARGE_DRIFT = 1e-3
Steps = Sequence[InvertibleStep]


class _Slot:
    """Slots own the frame, so that it goes when autograd drops the last of them."""

    __slots__ = ("__weakref__", "frame", "index", "is_buffer", "metadata", "tensor", "version")

    def __init__(self, frame: ReversibleFrame, index: int, tensor: Tensor, is_buffer: bool) -> None:
        self.frame, self.index, self.metadata = frame, index, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor
        """It is emptied only when its step ends, since the step may take a gradient itself."""
        self.version = _torch.version_of(tensor)
        self.is_buffer = is_buffer
        """A buffer is never let go, so that backward sees later writes as it usually would."""


class _StepRecord(ReplayingCaller):
    """What the frame holds for one step: how to replay it, its slots, and any input it keeps."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.slots: list[weakref.ref[_Slot]] = []
        self.cached_weights = 0
        self.kept: Activations | None = None
        self.guards: list[MutationGuard] = []

    def living_slots(self) -> Iterator[_Slot]:
        return filter(None, (reference() for reference in self.slots))

    def empty(self) -> None:
        for slot in self.living_slots():
            if not slot.is_buffer:
                slot.tensor = None


def _unpack(slot: _Slot) -> Tensor:
    return slot.frame.tensor_of(slot)


class ReversibleFrame:
    def __init__(self, context: ContextSnapshot, note_drift: Callable[[float, str], None]) -> None:
        """`note_drift` is told each error, and where it was found."""
        self._context, self._note_drift = context, note_drift
        self._records: list[_StepRecord] = []
        self._state: Activations = ()
        self._position = 0
        """The index of the step whose input `_state` is."""
        self._lock = threading.RLock()

    def run_forward(
        self, steps: Steps, state: Activations, plain: PlainCaller, guards: MutationGuards
    ) -> Activations:
        # Autograd holds a hook for as long as the node, which is longer than the slots.
        own = weakref.proxy(self)
        run = partial(self._run_steps, steps, state, plain, guards)
        return call_with_hooks(lambda tensor: own._pack(tensor), _unpack, run)

    def _run_steps(
        self, steps: Steps, state: Activations, plain: PlainCaller, guards: MutationGuards
    ) -> Activations:
        record = None
        for step in steps:
            # The halves are held in place of their `cat`, which would round away the fixed point.
            if step is steps[-1] and isinstance(step, Concat):
                self._state, self._position = _detached(state), len(self._records)
                return step.forward(state, plain)
            record = _StepRecord(step, plain, guards, record)
            record.cached_weights = self._context.count_cached_weights()
            state = self._run_step(record, state)
        # The caller may write to what it gets.
        self._state = tuple(value_of(part).detach().clone() for part in state)
        self._position = len(self._records)
        return state

    def _run_step(self, record: _StepRecord, state: Activations) -> Activations:
        step, is_first = record.step, not self._records
        self._records.append(record)
        try:
            after = step.with_changed(state, step.forward(state, record))
        finally:
            record.empty()
            # The list holds the graph, which holds this.
            record.log_dets = record.log_dets if record.log_dets is None else []
        if is_first and not record.slots:  # backward will not come this far
            self._records.clear()
        elif is_first or step.keeps_input:
            record.kept = _detached(step.changed(state))
            record.guards = [MutationGuard(x) for x in record.kept if isinstance(x, Tensor)]
        return after

    def _pack(self, tensor: Tensor) -> _Slot:
        record = self._records[-1]
        is_buffer = record.snapshot is not None and record.snapshot.is_buffer(tensor)
        slot = _Slot(self, len(self._records) - 1, tensor, is_buffer)
        record.slots.append(weakref.ref(slot))
        return slot

    def tensor_of(self, slot: _Slot) -> Tensor:
        record = self._records[slot.index]
        record.runs_backward |= not self._state  # which is empty until the forward pass ends
        if (tensor := slot.tensor) is None:
            tensor = call_as_in_forward(partial(self._fill, slot))
        if _torch.version_of(tensor) != slot.version:
            raise OverwrittenError(
                f"{record.step.name} has a tensor that is needed for gradient computation and "
                "has been modified by an inplace operation. Write to a copy."
            )
        return tensor

    def _fill(self, slot: _Slot) -> Tensor:
        if not self._state:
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
            while self._position <= slot.index:  # for a second backward pass
                with_undo(partial(self._move, True))
            while self._position > slot.index:
                saved = with_undo(partial(self._move, False))
            _fill_slots(saved, self._records[slot.index])
            while not any(self._records[-1].living_slots()):  # nothing can ask for it again
                self._records.pop()
            assert slot.tensor is not None
            return slot.tensor

    def _move(self, forward: bool, undo: Undo) -> list[tuple[Tensor, int]]:
        """Replays or inverts one step. Returns what autograd saved in it, with the versions."""
        record, state = self._records[self._position - (not forward)], self._state
        step, kept, saved = record.step, record.kept, []
        if any(guard.is_broken() for guard in record.guards):
            raise OverwrittenError(
                "The input of a ReversibleSequential has been modified by an inplace operation "
                "since the forward pass. Write to a copy, or write after the backward pass."
            )

        def note(tensor: Tensor) -> int:
            saved.append((tensor.detach(), _torch.version_of(tensor)))
            return len(saved) - 1

        self._context.restore(record.cached_weights, undo)
        if forward:
            state = step.with_changed(state, kept) if kept else state
            move = partial(step.forward, state, record)
        else:
            move = partial(step.invert, state, record, kept)
        parts = call_with_hooks(note, lambda index: saved[index][0], move)
        if record.log_dets:
            record.log_dets.clear()
        if kept and not forward:
            self._check(step, parts, kept)
            parts = tuple(map(fixed_point.for_subtraction, kept))
        state = step.with_changed(
            _detached(state), tuple(map(fixed_point.detached_with_view, parts))
        )
        index = self._position + (1 if forward else -1)
        self._state, self._position, record.has_overwritten = state, index, False
        return saved

    def _check(self, step: InvertibleStep, found: Activations, kept: Activations) -> None:
        error = max(map(fixed_point.error, found, kept))
        if step.is_exact and error > (0 if repeats_on(kept[0].data.device) else LARGE_DRIFT):
            raise another_result_error(
                f"The input of {step.name} came back off by {error:.1e}, so this pass's gradients "
                "are wrong. A branch gave another result when it ran again."
            )
        self._note_drift(error, step.name)


def _fill_slots(saved: list[tuple[Tensor, int]], record: _StepRecord) -> None:
    slots = [reference() for reference in record.slots]
    if len(saved) != len(slots) or any(
        slot and slot.metadata != (tensor.shape, tensor.dtype)
        for slot, (tensor, _) in zip(slots, saved, strict=True)
    ):
        raise MemfitError(
            f"{record.step.name} ran other ops in the backward pass than in the forward pass. "
            f"{RULE}"
        )
    for slot, (tensor, version) in zip(slots, saved, strict=True):
        if slot and not slot.is_buffer:
            slot.tensor, slot.version = tensor, version


def _detached(state: Activations) -> Activations:
    return tuple(map(fixed_point.detached, state))
