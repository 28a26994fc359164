"""A forward pass that saves nothing, and walking back along it.

Autograd builds its usual graph, but gets an empty slot for each tensor that it saves. When backward
asks for one, the state is taken back to that step, which fills the step's slots. The graph is the
one that stored activations would have, so all that autograd can do works, and in the same order.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from memfit import _torch
from memfit.errors import MemfitError, OverwrittenError
from memfit.nn import streams
from memfit.nn.branches import Keywords, keywords_for
from memfit.nn.conditions import Conditions
from memfit.nn.steps import Join, State, Step
from memfit.nn.streams import value_of
from memfit.tape.layout import Layout


class PlainCaller:
    def __init__(self, kwargs: Keywords, log_dets: list[Tensor] | None) -> None:
        self.kwargs, self.log_dets = kwargs, log_dets

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """On copies, since a branch may start with an op in place."""
        return self._call(function, [each.clone() for each in inputs])

    aside = __call__

    def as_before(self, tensor: Tensor) -> Tensor:
        return tensor

    def _call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        return function(*inputs, **keywords_for(function, self.kwargs))


class _Footprint(PlainCaller):
    """What is left of one step."""

    def __init__(
        self, step: Step, plain: PlainCaller, arguments: Sequence[Tensor], last: Conditions | None
    ) -> None:
        super().__init__(plain.kwargs, plain.log_dets)
        self.step, self._arguments, self._last = step, arguments, last
        self.slots: list[weakref.ref[_Slot]] = []
        self.kept: State | None = None
        self.kept_versions: list[int] = []
        self.conditions: Conditions | None = None
        self._inputs: list[tuple[Layout, bool]] = []
        self._other: tuple[Layout, bool] | None = None

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if self.conditions:
            with self.conditions.restored():
                return self._call(function, list(map(_like, inputs, self._inputs)))
        copies = [each.clone() for each in inputs]
        self._inputs = [(Layout.of(each), each.requires_grad) for each in copies]
        self.conditions = Conditions(self.step.module, copies, self.step.name, self._last)
        result = self._call(function, copies)
        self.conditions.has_run(self._arguments)
        return result

    def aside(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        assert self.conditions
        with self.conditions.restored(), torch.no_grad():
            return super().__call__(function, *inputs)

    def as_before(self, tensor: Tensor) -> Tensor:
        if self._other:
            return _like(tensor, self._other)
        self._other = Layout.of(tensor), tensor.requires_grad
        return tensor


def _like(tensor: Tensor, model: tuple[Layout, bool]) -> Tensor:
    """A copy with the same strides and dtype, by which kernels are chosen."""
    layout, requires_grad = model
    if tensor.shape != layout.size:
        raise ValueError(
            f"An inverse gave shape {tuple(tensor.shape)} for an input of {tuple(layout.size)}. "
            "Check the block with memfit.nn.is_invertible."
        )
    stride = (
        layout.stride if layout.is_dense else Layout.contiguous(layout.size, *layout[2:4]).stride
    )
    copy = torch.empty_strided(layout.size, stride, dtype=layout.dtype, device=layout.device)
    return copy.copy_(tensor.detach().requires_grad_(requires_grad))


class _Slot:
    """Slots own the trail, so that it goes when autograd drops the last of them."""

    __slots__ = ("__weakref__", "form", "place", "tensor", "trail")

    def __init__(self, trail: Trail, place: int, tensor: Tensor) -> None:
        self.trail, self.place, self.form = trail, place, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = None


def _unpack(slot: _Slot) -> Tensor:
    return slot.trail.fill(slot) if slot.tensor is None else slot.tensor


class Trail:
    def __init__(self, note_drift: Callable[[float, bool, str], None]) -> None:
        """`note_drift` is told each error, whether there should be none, and where it was found."""
        self._note_drift = note_drift
        self._footprints: list[_Footprint] = []
        self._state: State = ()
        self._place = 0
        """The step that `_state` is before."""
        self._lock = threading.RLock()

    def lay(self, steps: Sequence[Step], state: State, plain: PlainCaller) -> State:
        arguments = [x for x in _torch.flatten(dict(plain.kwargs))[0] if isinstance(x, Tensor)]
        # Autograd holds a hook for as long as the node, which is longer than the slots.
        own, last = weakref.proxy(self), None
        with saved_tensors_hooks(lambda tensor: own._pack(tensor), _unpack):
            for step in steps:
                if step is steps[-1] and isinstance(step, Join):
                    self._state, self._place = _detached(state), len(self._footprints)
                    return step.take(state, plain)
                footprint = _Footprint(step, plain, arguments, last)
                state, last = self._take(footprint, state), footprint.conditions
        # The caller may write to what it gets.
        self._state = tuple(value_of(part).detach().clone() for part in state)
        self._place = len(self._footprints)
        return state

    def _take(self, footprint: _Footprint, state: State) -> State:
        step, is_first = footprint.step, not self._footprints
        self._footprints.append(footprint)
        after = step.with_changed(state, step.take(state, footprint))
        # The list holds the graph, which holds this.
        footprint.log_dets = footprint.log_dets if footprint.log_dets is None else []
        if is_first and not footprint.slots:  # backward will not come this far
            self._footprints.clear()
        elif is_first or step.keeps:
            footprint.kept = _detached(step.changed(state))
            footprint.kept_versions = _versions(footprint.kept)
        return after

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self, len(self._footprints) - 1, tensor)
        self._footprints[-1].slots.append(weakref.ref(slot))
        return slot

    def fill(self, slot: _Slot) -> Tensor:
        if not self._state:
            raise MemfitError(
                "A block of a ReversibleSequential ran a backward pass within its forward pass. "
                "Set enabled = False for such blocks."
            )
        with self._lock, torch.enable_grad():
            self._empty()
            while self._place <= slot.place:  # for a second backward pass
                self._go(forward=True)
            while self._place > slot.place:
                saved = self._go(forward=False)
            self._put(saved, self._footprints[slot.place])
        assert slot.tensor is not None
        return slot.tensor

    def _empty(self) -> None:
        """Autograd frees a node's slots once it has run, unless the graph is retained."""
        for footprint in self._footprints[self._place : self._place + 1]:
            for slot in filter(None, (reference() for reference in footprint.slots)):
                slot.tensor = None

    def _go(self, forward: bool) -> list[tuple[Tensor, int]]:
        """One step. Returns what it saved, with the versions."""
        footprint, state = self._footprints[self._place - (not forward)], self._state
        step, kept, saved = footprint.step, footprint.kept, []
        if kept and _versions(kept) != footprint.kept_versions:
            raise OverwrittenError(
                "The input of a ReversibleSequential has been modified by an inplace operation "
                "since the forward pass. Write to a copy, or write after the backward pass."
            )

        def note(tensor: Tensor) -> int:
            saved.append((tensor.detach(), _torch.version_of(tensor)))
            return len(saved) - 1

        with saved_tensors_hooks(note, lambda place: saved[place][0]):
            if forward:
                state = step.with_changed(state, kept) if kept else state
                parts = step.take(state, footprint)
            else:
                parts = step.take_back(state, footprint, kept)
        if footprint.log_dets:
            footprint.log_dets.clear()
        if kept and not forward:
            self._note_drift(max(map(streams.error, parts, kept)), step.is_exact, step.name)
            parts = tuple(map(streams.for_subtraction, kept))
        self._state = step.with_changed(_detached(state), tuple(map(streams.off_the_graph, parts)))
        self._place += 1 if forward else -1
        return saved

    def _put(self, saved: list[tuple[Tensor, int]], footprint: _Footprint) -> None:
        slots, name = [reference() for reference in footprint.slots], footprint.step.name
        if len(saved) != len(slots) or any(
            slot and slot.form != (tensor.shape, tensor.dtype)
            for slot, (tensor, _) in zip(slots, saved, strict=True)
        ):
            raise MemfitError(
                f"{name} ran other ops in the backward pass than in the forward pass. It must "
                "depend on its inputs, weights, buffers and the global random state alone."
            )
        for slot, (tensor, version) in zip(slots, saved, strict=True):
            if slot and _torch.version_of(tensor) != version:
                raise OverwrittenError(
                    f"{name} has a tensor that is needed for gradient computation and has been "
                    "modified by an inplace operation. Write to a copy."
                )
            if slot:
                slot.tensor = tensor


def _detached(state: State) -> State:
    return tuple(map(streams.detached, state))


def _versions(state: State) -> list[int]:
    return [_torch.version_of(part) for part in state if isinstance(part, Tensor)]
