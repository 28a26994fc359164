"""What a frame holds for one step: its slots, how to replay it, and how to check a replay."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.saved_hooks import call_with_hooks
from memfit.errors import OverwrittenError
from memfit.nn.callers import ReplayingCaller
from memfit.nn.steps import Activations
from memfit.nn.tensor_snapshot import MutationGuard
from memfit.nn.witnesses import Digest, Sketch
from memfit.ops.context_snapshot import ContextSnapshot
from memfit.ops.settings import Undo, with_undo

Saved = list[tuple[Tensor, int]]
"""What autograd saved in a replay, with the versions."""


class Slot:
    """What autograd holds in place of a saved tensor.

    Slots own the frame, so that it goes when autograd drops the last of them.
    """

    __slots__ = ("__weakref__", "frame", "index", "is_buffer", "metadata", "tensor", "version")

    def __init__(self, frame: Any, index: int, tensor: Tensor, is_buffer: bool) -> None:
        self.frame, self.index, self.metadata = frame, index, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor
        """It is emptied only when its step ends, since the step may take a gradient itself."""
        self.version = _torch.version_of(tensor)
        self.is_buffer = is_buffer
        """A buffer is never let go, so that backward sees later writes as it usually would."""


class Replay(NamedTuple):
    parts: Activations
    saved: Saved
    agrees: bool
    """Whether it saved and returned what the first run did, as far as shapes and digests show."""


class StepRecord(ReplayingCaller):
    def __init__(self, context: ContextSnapshot, device: torch.device, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device = device
        self._context, self._cached_weights = context, context.count_cached_weights()
        self.kept: Activations | None = None
        """The activations that the step replaced, if it keeps them."""
        self.whole_input: Activations | None = None
        """All activations from before it, if steps can be run forward from here."""
        self.guards: list[MutationGuard] = []
        self.input_sketches: Sequence[Sketch | None] = ()
        self.output_sketches: Sequence[Sketch | None] = ()
        """Those are of what it replaces and of the replacements, if its inverse may be off."""
        self._slots: list[weakref.ref[Slot]] = []
        self._digested: set[int] = set()
        """The indices of the slots that are in the digest."""
        self._first_digest = self.digest = Digest(device, self.step.is_exact)

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    def new_slot(self, frame: Any, index: int, tensor: Tensor) -> Slot:
        is_buffer = self.snapshot is not None and self.snapshot.is_buffer(tensor)
        # Weights are guarded, and the workspaces that kernels save may be uninitialized.
        if tensor.grad_fn is not None:
            self._digested.add(len(self._slots))
            self.digest.add(tensor)
        slot = Slot(frame, index, tensor, is_buffer)
        self._slots.append(weakref.ref(slot))
        return slot

    def living_slots(self) -> Iterator[Slot]:
        return filter(None, (reference() for reference in self._slots))

    def empty(self) -> None:
        for slot in self.living_slots():
            if not slot.is_buffer:
                slot.tensor = None

    def fill(self, saved: Saved) -> None:
        for reference, (tensor, version) in zip(self._slots, saved, strict=True):
            if (slot := reference()) and not slot.is_buffer:
                slot.tensor, slot.version = tensor, version

    def _check_kept(self) -> None:
        if any(guard.is_broken() for guard in self.guards):
            raise OverwrittenError(
                "The input of a ReversibleSequential has been modified by an inplace operation "
                "since the forward pass. Write to a copy, or write after the backward pass."
            )

    def replay(self, move: Callable[[], Activations], is_true: bool) -> Replay:
        """`move` runs the step forward, or inverts it. `is_true` if no rounding has reached it."""
        self._check_kept()
        return with_undo(partial(self._replay_in_context, move, is_true))

    def _replay_in_context(
        self, move: Callable[[], Activations], is_true: bool, undo: Undo
    ) -> Replay:
        self._context.restore(self._cached_weights, undo)
        saved: Saved = []
        self.digest = digest = Digest(self.device, self.step.is_exact)

        def note(tensor: Tensor) -> int:
            if len(saved) in self._digested:
                digest.add(tensor)
            saved.append((tensor.detach(), _torch.version_of(tensor)))
            return len(saved) - 1

        parts = call_with_hooks(note, lambda index: saved[index][0], move)
        if self.log_dets:
            self.log_dets.clear()
        digest.close()
        agrees = self._fits(saved) and self._first_digest.agrees_with(digest, is_true)
        return Replay(parts, saved, agrees)

    def _fits(self, saved: Saved) -> bool:
        if not self._slots:  # it may have run without grad mode
            return True
        slots = [reference() for reference in self._slots]
        return len(saved) == len(slots) and all(
            slot is None or slot.metadata == (tensor.shape, tensor.dtype)
            for slot, (tensor, _) in zip(slots, saved, strict=True)
        )
