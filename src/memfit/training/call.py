"""All that is known of one optimized call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from memfit.rules import Codec, exact_codec, rule_names
from memfit.tape.tape import Tape
from memfit.tape.values import Buffer, Hint
from memfit.training.handles import Saved
from memfit.training.shelf import Shelf


class Call:
    def __init__(self, rules: tuple[str, ...] | None) -> None:
        self.rules = rule_names() if rules is None else rules
        self.tape = Tape()
        self.shelf = Shelf(self.tape)
        self.saves: list[Saved] = []
        self._saves_on: dict[Buffer, list[Saved]] = {}
        self._buffers: dict[int, Buffer] = {}
        self.anchored: set[int] = set()
        """Pinned values that replays read."""
        self.insisted: set[int] = set()
        """Values that are kept under any plan: by a hint, or for a backward pass in the call."""
        self.spent: list[Saved] = []
        """What a backward pass in the call has been served, and is about to free."""
        self.hints: list[tuple[int, Hint]] = []
        self.survivors: list[Buffer] = []
        """What was made in the call and outlives it."""

    def add(self, saved: Saved) -> None:
        self.saves.append(saved)
        self._saves_on.setdefault(saved.buffer, []).append(saved)

    def move(self, saved: Saved, buffer: Buffer, offset: int) -> None:
        self._saves_on[saved.buffer].remove(saved)
        self._saves_on[buffer].append(saved)
        saved.instead_of, saved.buffer, saved.offset = saved.buffer, buffer, offset

    def has_saves(self, buffer: Buffer) -> bool:
        return buffer in self._saves_on and any(self.live_saves(buffer))

    def live_saves(self, buffer: Buffer | None = None) -> Iterator[Saved]:
        """The saved tensors that autograd still has, all of them or those on one buffer."""
        saves = self.saves if buffer is None else self._saves_on.get(buffer, ())
        return (saved for saved in saves if saved.handle() is not None)

    def is_needed(self, buffer: Buffer) -> bool:
        """Whether backward reads any of a buffer's data."""
        return any(saved.need != "shape" for saved in self.live_saves(buffer))

    def is_needed_whole(self, buffer: Buffer) -> bool:
        return any(saved.need == "whole" for saved in self.live_saves(buffer))

    def codec_of(self, buffer: Buffer) -> Codec | None:
        """A smaller form that serves everyone who has saved the buffer."""
        needs = {saved.need for saved in self.live_saves(buffer)} - {"shape"}
        if not needs or not buffer.nbytes:
            return None
        codec = exact_codec(self.tape, buffer.value, self.rules)
        if codec is None and len(needs) == 1 and isinstance(need := needs.pop(), Codec):
            codec = need
        return codec if codec and codec.code_bytes(buffer.nbytes) < buffer.nbytes else None

    def codec_for(self, value: int) -> Codec | None:
        """`codec_of` by the value's index, once the forward pass is over."""
        if not self._buffers:
            self._buffers = {buffer.value.index: buffer for buffer in self._saves_on}
        return self.codec_of(self._buffers[value]) if value in self._buffers else None

    def ending(self) -> Hashable:
        """With the ops, what tells this call from another that needs a different plan."""
        return (
            len(self.tape.values),
            tuple([(s.index, s.buffer.value.index, s.layout, s.need) for s in self.live_saves()]),
            self.constraints(),
        )

    def constraints(self) -> Hashable:
        """What the model, and not the plan, has decided about its values."""
        survivors = frozenset([buffer.value.index for buffer in self.survivors])
        return survivors, frozenset(self.insisted), tuple(self.hints)
