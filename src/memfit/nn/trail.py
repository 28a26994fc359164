"""A forward pass that saves nothing, and walking back along it.

Autograd builds its usual graph, but gets an empty slot for each tensor that it saves. When backward
asks for one, the state is taken back to that step, which fills the step's slots. The graph is the
one that stored activations would have, so all that autograd can do works, and in the same order.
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
from memfit.nn import streams
from memfit.nn.callers import RULE, PlainCaller, RepeatingCaller, another_result_error, repeats_on
from memfit.nn.holds import Watch, Watches
from memfit.nn.steps import Join, State, Step
from memfit.nn.streams import value_of
from memfit.nn.surroundings import Surroundings
from memfit.ops.settings import Undo, with_undo

LARGE_DRIFT = 1e-3


class _Slot:
    """Slots own the trail, so that it goes when autograd drops the last of them."""

    __slots__ = ("__weakref__", "form", "is_state", "place", "tensor", "trail", "version")

    def __init__(self, trail: Trail, place: int, tensor: Tensor, is_state: bool) -> None:
        self.trail, self.place, self.form = trail, place, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor
        """It is emptied only when its step ends, since the step may take a gradient itself."""
        self.version = _torch.version_of(tensor)
        self.is_state = is_state
        """A buffer is never let go, so that backward sees later writes as it usually would."""


class _Footprint(RepeatingCaller):
    """What is left of one step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.slots: list[weakref.ref[_Slot]] = []
        self.cached_weights = 0
        self.kept: State | None = None
        self.watches: list[Watch] = []

    def living_slots(self) -> Iterator[_Slot]:
        return filter(None, (reference() for reference in self.slots))

    def empty(self) -> None:
        for slot in self.living_slots():
            if not slot.is_state:
                slot.tensor = None


def _unpack(slot: _Slot) -> Tensor:
    return slot.trail.tensor_of(slot)


class Trail:
    def __init__(
        self, surroundings: Surroundings, note_drift: Callable[[float, str], None]
    ) -> None:
        """`note_drift` is told each error, and where it was found."""
        self._surroundings, self._note_drift = surroundings, note_drift
        self._footprints: list[_Footprint] = []
        self._state: State = ()
        self._place = 0
        """The step that `_state` is before."""
        self._lock = threading.RLock()

    def lay(
        self, steps: Sequence[Step], state: State, plain: PlainCaller, watches: Watches
    ) -> State:
        # Autograd holds a hook for as long as the node, which is longer than the slots.
        own = weakref.proxy(self)
        walk = partial(self._take_all, steps, state, plain, watches)
        return call_with_hooks(lambda tensor: own._pack(tensor), _unpack, walk)

    def _take_all(
        self, steps: Sequence[Step], state: State, plain: PlainCaller, watches: Watches
    ) -> State:
        footprint = None
        for step in steps:
            if step is steps[-1] and isinstance(step, Join):
                self._state, self._place = _detached(state), len(self._footprints)
                return step.take(state, plain)
            footprint = _Footprint(step, plain, watches, footprint)
            footprint.cached_weights = self._surroundings.count_cached_weights()
            state = self._take(footprint, state)
        # The caller may write to what it gets.
        self._state = tuple(value_of(part).detach().clone() for part in state)
        self._place = len(self._footprints)
        return state

    def _take(self, footprint: _Footprint, state: State) -> State:
        step, is_first = footprint.step, not self._footprints
        self._footprints.append(footprint)
        try:
            after = step.with_changed(state, step.take(state, footprint))
        finally:
            footprint.empty()
            # The list holds the graph, which holds this.
            footprint.log_dets = footprint.log_dets if footprint.log_dets is None else []
        if is_first and not footprint.slots:  # backward will not come this far
            self._footprints.clear()
        elif is_first or step.keeps:
            footprint.kept = _detached(step.changed(state))
            footprint.watches = [Watch(x) for x in footprint.kept if isinstance(x, Tensor)]
        return after

    def _pack(self, tensor: Tensor) -> _Slot:
        footprint = self._footprints[-1]
        is_state = footprint.conditions is not None and footprint.conditions.is_state(tensor)
        slot = _Slot(self, len(self._footprints) - 1, tensor, is_state)
        footprint.slots.append(weakref.ref(slot))
        return slot

    def tensor_of(self, slot: _Slot) -> Tensor:
        footprint = self._footprints[slot.place]
        footprint.runs_backward |= not self._state
        if (tensor := slot.tensor) is None:
            tensor = call_as_in_forward(partial(self._fill, slot))
        if _torch.version_of(tensor) != slot.version:
            raise OverwrittenError(
                f"{footprint.step.name} has a tensor that is needed for gradient computation and "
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
            if self._place and self._footprints[self._place - 1].has_overwritten:
                raise MemfitError(
                    "An earlier backward pass through this ReversibleSequential was interrupted "
                    "while it rebuilt an activation. Run the forward pass again."
                )
            # Autograd frees a node's slots once it has run, unless the graph is retained.
            for footprint in self._footprints[self._place : self._place + 1]:
                footprint.empty()
            while self._place <= slot.place:  # for a second backward pass
                with_undo(partial(self._go, True))
            while self._place > slot.place:
                saved = with_undo(partial(self._go, False))
            _put(saved, self._footprints[slot.place])
            while not any(self._footprints[-1].living_slots()):  # nothing can ask for it again
                self._footprints.pop()
            assert slot.tensor is not None
            return slot.tensor

    def _go(self, forward: bool, undo: Undo) -> list[tuple[Tensor, int]]:
        """One step. Returns what it saved, with the versions."""
        footprint, state = self._footprints[self._place - (not forward)], self._state
        step, kept, saved = footprint.step, footprint.kept, []
        if any(watch.is_broken() for watch in footprint.watches):
            raise OverwrittenError(
                "The input of a ReversibleSequential has been modified by an inplace operation "
                "since the forward pass. Write to a copy, or write after the backward pass."
            )

        def note(tensor: Tensor) -> int:
            saved.append((tensor.detach(), _torch.version_of(tensor)))
            return len(saved) - 1

        self._surroundings.restore(footprint.cached_weights, undo)
        if forward:
            state = step.with_changed(state, kept) if kept else state
            move = partial(step.take, state, footprint)
        else:
            move = partial(step.take_back, state, footprint, kept)
        parts = call_with_hooks(note, lambda place: saved[place][0], move)
        if footprint.log_dets:
            footprint.log_dets.clear()
        if kept and not forward:
            self._check(step, parts, kept)
            parts = tuple(map(streams.for_subtraction, kept))
        state = step.with_changed(_detached(state), tuple(map(streams.off_the_graph, parts)))
        place = self._place + (1 if forward else -1)
        self._state, self._place, footprint.has_overwritten = state, place, False
        return saved

    def _check(self, step: Step, found: State, kept: State) -> None:
        error = max(map(streams.error, found, kept))
        if step.is_exact and error > (0 if repeats_on(kept[0].data.device) else LARGE_DRIFT):
            raise another_result_error(
                f"The input of {step.name} came back off by {error:.1e}, so this pass's gradients "
                "are wrong. A branch gave another result when it ran again."
            )
        self._note_drift(error, step.name)


def _put(saved: list[tuple[Tensor, int]], footprint: _Footprint) -> None:
    slots = [reference() for reference in footprint.slots]
    if len(saved) != len(slots) or any(
        slot and slot.form != (tensor.shape, tensor.dtype)
        for slot, (tensor, _) in zip(slots, saved, strict=True)
    ):
        raise MemfitError(
            f"{footprint.step.name} ran other ops in the backward pass than in the forward pass. "
            f"{RULE}"
        )
    for slot, (tensor, version) in zip(slots, saved, strict=True):
        if slot and not slot.is_state:
            slot.tensor, slot.version = tensor, version


def _detached(state: State) -> State:
    return tuple(map(streams.detached, state))
