"""The tensors that one call has at hand, and carrying out a schedule's steps on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor, UntypedStorage

from memfit.errors import OverwrittenError
from memfit.plan import schedule
from memfit.plan.simulator import Step
from memfit.rules import Codec
from memfit.tape.layout import Layout
from memfit.tape.replay import check_result, replay
from memfit.tape.tape import Tape
from memfit.tape.values import Op, Ref
from memfit.tape.writes import WriteGuard, is_marked, restore_mark

WHOLE_STORAGE = None
"""In `Shelf.guards`, in place of the layout and offset of one read."""


class UncodableError(Exception):
    """A schedule asked for a code that this call's data does not allow."""

    def __init__(self, value: int) -> None:
        self.value = value


class Shelf:
    """All tables go by the value's index."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.whole: dict[int, UntypedStorage] = {}
        self.codes: dict[int, tuple[Codec, Tensor]] = {}
        self.sources: dict[int, UntypedStorage] = {}
        """Weights and inputs. They cost nothing to hold, so plans don't know of them."""
        self.guards: dict[int, dict[tuple[Layout, int] | None, WriteGuard]] = {}
        """For the values that others can still write to."""
        self._views: dict[int, tuple[Layout, int, Tensor]] = {}
        """The last tensor that a replay had on each value, since making one takes a while."""

    def encode(self, value: int, codec: Codec | None) -> bool:
        code = codec.encode(self.whole[value]) if codec else None
        if codec is None or code is None:
            return False
        self.codes[value] = codec, code
        return True

    def decode(self, value: int) -> UntypedStorage:
        codec, code = self.codes[value]
        return codec.decode(code, self.tape.values[value].nbytes)

    def carry_out(
        self, steps: Iterable[Step], needs: Iterable[int], codec_for: Callable[[int], Codec | None]
    ) -> dict[int, UntypedStorage]:
        """Run the steps that lead up to one node. Returns the storages that it needs."""
        served: dict[int, UntypedStorage] = {}
        whole = self.whole
        for step in steps:
            kind, subject = step.kind, step.subject
            if kind == schedule.REPLAY:
                self._replay(self.tape.ops[subject], step)
            elif kind == schedule.RUN:
                for value in needs:
                    if value not in served:
                        served[value] = whole[value]
            elif kind == schedule.DECODE:
                whole[subject] = self.decode(subject)
            elif kind == schedule.LEND:
                served[subject] = self.decode(subject)
            elif kind == schedule.ENCODE and not self.encode(subject, codec_for(subject)):
                raise UncodableError(subject)
            for value in step.frees:
                whole.pop(value, None)
                self._views.pop(value, None)
                self.guards.pop(value, None)
            for value in step.code_frees:
                self.codes.pop(value, None)
        return served

    def forget_views(self) -> None:
        """For when the forward pass goes on, and may overwrite what they show."""
        self._views.clear()

    def _replay(self, op: Op, step: Step) -> None:
        whole, views = self.whole, self._views
        marked = self._check(op) if not self.guards.keys().isdisjoint(op.inputs) else ()
        spared = {}
        for old, _ in op.written:
            if old not in step.frees:
                spared[old], whole[old] = whole[old], whole[old].clone()
                views.pop(old, None)
        try:
            tensors = replay(op, self._tensor_for)
            results = {new: (whole[old], views.get(old)) for old, new in op.written}
        finally:
            for old, _ in op.written:
                views.pop(old, None)
                del whole[old]
            whole |= spared
        for tensor in marked:
            if not is_marked(tensor):
                restore_mark(tensor)
        for (position, value), layout in zip(op.created, op.layouts, strict=True):
            tensor = tensors[position]
            check_result(op, tensor, layout)
            offset = int(tensor.storage_offset())
            results[value] = tensor.untyped_storage(), (layout, offset, tensor)
        for value, (storage, view) in results.items():
            if value not in step.discards:
                whole[value] = storage
                self.guards.pop(value, None)
                if view:
                    views[value] = view

    def _tensor_for(self, ref: Ref) -> Tensor:
        value, layout, offset = ref
        view = self._views.get(value)
        if view is None or view[0] is not layout or view[1] != offset:
            storage = self.sources[value] if value in self.sources else self.whole[value]
            view = self._views[value] = layout, offset, layout.view(storage, offset)
        return view[2]

    def _check(self, op: Op) -> list[Tensor]:
        """Raises if an input has changed. Returns those that are marked, and are only read."""
        marked = []
        for ref in op.refs:
            guards = self.guards.get(ref.value)
            guard = guards and (guards.get(ref[1:]) or guards.get(WHOLE_STORAGE))
            if not guard:
                continue
            storage = (
                self.sources[ref.value] if ref.value in self.sources else self.whole[ref.value]
            )
            # A view would make a storage that has been freed grow again.
            is_freed = storage.nbytes() < self.tape.values[ref.value].nbytes
            if is_freed or guard.is_broken(tensor := self._tensor_for(ref)):
                raise OverwrittenError(
                    f"Backward has to replay {op.func}, but its input [{ref.layout.dtype} "
                    f"{list(ref.layout.size)}] was modified in place or freed after it was read. "
                    "Change it after the backward pass, give the model a copy, or pass "
                    "recompute=False."
                )
            if not op.written and is_marked(tensor):
                marked.append(tensor)
        return marked
