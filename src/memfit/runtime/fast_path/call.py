"""One call on the fast path: what its guards share, and where it differs from its template.

A method that returns False has met something that the template does not have.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import ref as weak

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit._torch import next_sequence_number, read_base, read_version
from memfit.layout import Layout, flat, shared_layout
from memfit.ops import WRITES
from memfit.ops.shortcuts import has_shortcut, shortcut_for
from memfit.rules import Codec, resized_codec
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.fast_path.template import (
    Ending,
    Release,
    Template,
    arguments_of,
    operands_of,
    with_refs,
)
from memfit.runtime.frame import CallFrame
from memfit.runtime.handles import GONE, Handle, Passthrough, SavedTensor, Server
from memfit.tape import marks, writes
from memfit.tape.generated import MISS
from memfit.tape.records import OpRecord, TensorRef, ValueRecord


class FastCall:
    def __init__(
        self, template: Template, plan: ExecutionPlan, frame: CallFrame, may_stop: bool
    ) -> None:
        self.template, self.limits = template, plan.limits
        self.stop = plan.stop if may_stop else None
        self.stops_after = template.ending(self.stop).packs if self.stop else -1
        """So many packs."""
        self.kept, self.coded = plan.choices.kept, plan.choices.coded
        self.cache, self.replay_inputs = frame.cache, frame.replay_inputs
        self.mark = _torch.quickest_copy_on_write()
        self.index = 0
        """How many ops are confirmed."""
        self.storages: list[weak[UntypedStorage]] = [GONE] * len(template.values)
        """By each buffer's first value."""
        self.sources_met: dict[int, int] = {}
        """The first value of each source, by the address of its storage."""
        self.tensors: dict[int, Tensor] = {}
        """The sources and the kept values, each as a tensor at the start of its storage."""
        self._unread = template.unread_by.get((self.kept, self.coded), frozenset())
        self.watched: dict[int, tuple[UntypedStorage, tuple[Layout, int], marks.Notes]] = {}
        """Weights that the plan's replays don't read. They have a mark, and no guard yet."""
        self.unfinished: list[Any] = []
        """The result of an op that has run, but not ended as the template's did."""

        # By the index of the pack
        self._packs = template.packs_and_end
        self.handles: list[weak[Handle] | None] = []
        self.held: list[Any] = [None] * len(template.packs)
        """The saved tensors themselves, until the model lets go of their storages."""
        self.sequences = [0] * len(template.packs)
        self.places = template.places.copy()

        # What differs
        self.reads: dict[int, tuple[Any, ...]] = {}
        self.results: dict[int, tuple[Layout, ...]] = {}
        self.generators: dict[int, torch.Generator] = {}
        self.nbytes: dict[int, int] = {}
        self.is_exact = True
        self.is_resized = False

        # The backward pass
        self.turns: list[Any] | None = None
        self.backward_pass = -1

    # What the guards call

    def guard_input(self, value: int, tensor: Tensor, loses_mark: bool) -> bool:
        if value in self.watched:
            self.guard_watched(value)
        offset = int(tensor.storage_offset())
        if not self.replay_inputs.guard(value, tensor, Layout.of(tensor), offset, loses_mark):
            return False
        if value in self.template.sources and value not in self.tensors:
            self.cache.sources[value] = tensor.untyped_storage()
            dtype = self.template.dtypes[value]
            self.tensors[value] = (
                _torch.restrided(tensor, (0,), (1,), -offset)
                if tensor.dtype is dtype
                else _torch.empty_tensor_on(tensor.untyped_storage(), dtype)
            )
        return True

    def guard_weight(self, value: int, tensor: Tensor, place: tuple[Layout, int]) -> bool:
        """The usual case of `guard_input`: the first read of a parameter, as in the template."""
        storage = tensor.untyped_storage()
        if (table := marks.watch(tensor, storage)) is None:
            return False
        if value in self._unread:
            self.watched[value] = storage, place, table
            return True
        self.cache.guards[value] = {place: writes.WriteGuard.of_weight(tensor, place, table)}
        self.cache.sources[value] = storage
        self.tensors[value] = _torch.restrided(tensor, (0,), (1,), -place[1])
        return True

    def guard_watched(self, value: int) -> None:
        """A weight's fingerprint can be taken late, for as long as it has its mark."""
        storage, place, table = self.watched.pop(value)
        self.cache.sources[value] = storage
        self.tensors[value] = tensor = _torch.empty_tensor_on(storage, place[0].dtype)
        if storage.nbytes() >= self.bytes_of(value):
            tensor = _torch.restrided(tensor, *place[0][:2], place[1])
        self.cache.guards[value] = {place: writes.WriteGuard.of_weight(tensor, place, table)}

    def copy_input(self, value: int, copy: int, tensor: Tensor) -> bool:
        if copy in self.cache.whole:
            return self.replay_inputs.copy_of(value, tensor) == copy
        storage = tensor.untyped_storage()
        self.nbytes[copy] = storage.nbytes()
        self.cache.keep(copy, storage.clone())
        self.replay_inputs.note_copy(value, copy, storage)
        return True

    def keep_copy(self, value: int, tensor: Tensor) -> None:
        self.cache.keep(value, tensor.untyped_storage().clone())

    def take_note(self, index: int, results: list[Tensor]) -> None:
        op: Any = self.template.ops[index]
        self.tensors[op.note.value] = op.shortcut.note_of(results)

    restore_marks = staticmethod(marks.restore_marks)

    def note_reads(self, index: int, reads: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
        op = self.template.ops[index]
        self.reads[index], self.is_exact = reads, False
        if not self.is_resized:
            layouts = [(*layout[:2],) for _, layout, _ in op.call[2]]
            self.is_resized = layouts != [reads[3 * n : 3 * n + 2] for n in range(len(layouts))]
        if op.replayable and has_shortcut(op.func):
            # A note has one size, and the shortcut may not suit these.
            has_same_note = not op.note or args[0].size(1) == op.note.layout.size[1]
            return has_same_note and shortcut_for(op.func, args) is op.shortcut
        return True

    def note_results(self, index: int, fresh: list[Tensor], written: list[Tensor]) -> bool:
        template, limits = self.template, self.limits
        op = template.ops[index]
        layouts = tuple(map(Layout.of, fresh))
        if layouts != op.layouts:
            self.results[index], self.is_exact, self.is_resized = layouts, False, True
        for (_, value), tensor, layout, usual in zip(op.created, fresh, layouts, op.layouts):  # noqa: B905
            self.nbytes[value] = nbytes = tensor.untyped_storage().nbytes()
            if layout[2:] != usual[2:] or (limits is not None and nbytes > limits[value]):
                return False
        operands = [each for each in operands_of(op) if each.role in WRITES] if written else []
        for tensor, operand in zip(written, operands, strict=True):
            old, nbytes = template.values[operand.value], tensor.untyped_storage().nbytes()
            # A dropout mask's codec relies on its ops writing to all of it.
            was_all = operand.ref.layout.nbytes == old.nbytes
            if nbytes != self.bytes_of(old.index) or (was_all and tensor.nbytes != nbytes):
                return False
        return True

    def give_up(self, result: Any) -> object:
        self.unfinished.append(result)
        return MISS

    # Saved tensors

    def pack(self, tensor: Tensor, server: Server) -> Handle | Passthrough | None:
        index = len(self.handles)
        ops_before, saved, first, is_input = self._packs[index]
        if ops_before != self.index:
            return None
        if saved is None:
            self.handles.append(None)
            return Passthrough(tensor, is_input)
        try:
            if tensor.untyped_storage() is not self.storages[first]():
                return None
            place = tensor.shape, tensor.stride(), tensor.storage_offset(), read_version(tensor)
        except RuntimeError:  # it has no storage or no strides
            return None
        if tensor.dtype is not saved.layout.dtype:
            return None
        if place != self.places[index]:
            # A result can stand in only for an input that is laid out as it is.
            if saved.instead_of and not (
                place[2] == saved.own_offset and Layout.of(tensor).is_dense
            ):
                return None
            self.is_resized |= place[:2] != self.places[index][:2]
            self.places[index], self.is_exact = place, False
        self.held[index], self.sequences[index] = tensor, next_sequence_number()
        handle = Handle(saved, server)
        self.handles.append(weak(handle))
        return handle

    def release(self, releases: Iterable[Release]) -> bool:
        """What `SavedWatch` does, at the one op where the model is expected to have let go."""
        held, places = self.held, self.places
        for first, value, packs, is_marked, must_save in releases:
            storage: Any = self.storages[first]()
            for index in packs:
                tensor = held[index]
                place = tensor.shape, tensor.stride(), tensor.storage_offset(), read_version(tensor)
                if place != places[index] or tensor.untyped_storage() is not storage:
                    return False
            if is_marked and not marks.is_marked(tensor):
                return False
            owner = weak(tensor if (base := read_base(tensor)) is None else base)
            tensor = base = None
            for index in packs:
                held[index] = None
            if _torch.tensor_count(storage) > (value in self.tensors):
                self._hold_again(packs, storage, owner())
                return False
            if must_save or value in self.coded:
                self._shrink(value, storage, must_save)
        return True

    def _hold_again(
        self, packs: Sequence[int], storage: UntypedStorage, owner: Tensor | None
    ) -> None:
        """The model still has a tensor there. If that shares their version counter, so do these."""
        for index in packs:
            layout, (_, _, offset, version) = self.layout_of(index), self.places[index]
            if owner is not None and _torch.place_of(owner) == self.places[index]:
                self.held[index] = owner
                continue
            with _torch.without_dispatch_modes(), _torch.without_torch_function():
                base = _torch.empty_tensor_on(storage, layout.dtype)
                tensor = _torch.restrided(base, layout.size, layout.stride, offset)
                if owner is not None and _torch.version_of(owner) == version:
                    with _torch.sharing_versions():
                        view, tensor = tensor, _torch.detached(owner)
                    tensor.data = view
            self.held[index], self.places[index] = tensor, _torch.place_of(tensor)

    def _shrink(self, value: int, storage: UntypedStorage, must_save: bool) -> None:
        template, cache = self.template, self.cache
        if value in template.held or value in template.needed:
            cache.keep(value, storage)
        if value not in template.held and (not must_save or value in template.encoded):
            cache.shrink(value, self.codec_of(value))

    @property
    def ending(self) -> Ending:
        return self.template.ending(self.stop)

    def finish(self, frame: CallFrame) -> bool:
        """Confirm the end of the forward pass, and give the frame what outlives it."""
        template, tensors, guards = self.template, self.tensors, self.cache.guards
        ops, packs, due, shared, unused, passing, survivors = self.ending
        if (
            (self.index, len(self.handles)) != (ops, packs)
            or not self.release(due)
            or any(handle and handle() for handle in map(self.handles.__getitem__, unused))
            or not all(map(self._is_as_saved, shared))
        ):
            return False
        living = [
            (value, storage)
            for first, value in passing
            if (storage := self.storages[first]()) is not None
        ]
        for value, storage in living:
            is_kept = value in tensors
            if _torch.tensor_count(storage) > is_kept or (
                is_kept and not marks.is_marked(tensors[value])
            ):
                return False
        for value, storage in living:
            if value not in guards:
                storage.data_ptr()  # this clears its mark
        for index in sorted(index for release in shared for index in release.packs):
            self._hand_over(frame, index)
        frame.watch.finish(self.index, lambda *_: None)
        saved = {release.first for release in shared}
        for last in (buffer.value for buffer in survivors):
            if (survivor := self.storages[last.first]()) is not None:
                self._keep_survivor(last, survivor, last.first in saved)
            if last.index in template.surviving:
                frame.outputs[last.index] = self.storages[last.first]
        frame.survivors = survivors
        template.note_outcome(stayed=True)
        return True

    def _is_as_saved(self, release: Release) -> bool:
        storage, saves = self.storages[release.first](), [self.held[i] for i in release.packs]
        return (
            all(tensor.untyped_storage() is storage for tensor in saves)
            and [*map(_torch.place_of, saves)] == [self.places[index] for index in release.packs]
            and (not release.is_marked or marks.is_marked(saves[0]))
        )

    def _hand_over(self, frame: CallFrame, index: int) -> None:
        """A saved tensor that outlives the call is watched as on any other path."""
        saved, tensor = self.own_saved(index), self.held[index]
        self.held[index] = None
        frame.saves.append(saved)
        frame.saves_on.setdefault(saved.buffer, []).append(saved)
        frame.watch.add(saved, tensor, tensor.untyped_storage(), None)

    def _keep_survivor(self, value: ValueRecord, storage: UntypedStorage, is_saved: bool) -> None:
        """Others may write to it, so it is kept only if it is saved, and then guarded."""
        template, cache, index = self.template, self.cache, value.index
        self.tensors.pop(index, None)
        if index not in cache.guards:
            marks.unmark(storage)
        if is_saved and (index in template.needed or index in template.held):
            cache.keep(index, storage)
            if not value.must_save:
                cache.guard(index, writes.WriteGuard(flat(storage, torch.uint8), True))

    # The template's records, as this call would have made them

    def bytes_of(self, value: int) -> int:
        first = self.template.values[value].first
        return self.nbytes.get(first, self.template.values[first].nbytes)

    def sizes(self) -> tuple[tuple[int, ...], tuple[Layout, ...]]:
        """The bytes of each value, and the layout of each saved tensor."""
        values, nbytes = self.template.values, self.nbytes
        sizes = [nbytes.get(value.first, value.nbytes) for value in values]
        if self.stop:  # the rest was not seen, and is taken to have changed as equal ones have
            heard = sum(value.made_at < self.index for value in values)
            changed = {
                v.nbytes: size
                for v, size in zip(values[:heard], sizes, strict=False)
                if not v.is_source
            }
            sizes[heard:] = [
                v.nbytes if v.is_source else changed.get(v.nbytes, v.nbytes) for v in values[heard:]
            ]
        return tuple(sizes), tuple(map(self.layout_of, self.template.pack_of))

    def layout_of(self, pack: int) -> Layout:
        saved: Any = self.template.packs[pack].saved
        return shared_layout(*self.places[pack][:2], *saved.layout[2:])

    def codec_of(self, value: int) -> Codec | None:
        codec, maker = self.template.codecs.get(value), self.template.values[value].op
        if codec is None or self.is_exact or maker is None:
            return codec
        return resized_codec(codec, lambda: self.record_of(maker))

    def own_saved(self, index: int) -> SavedTensor:
        """A record of this call's own for a pack, which its handle then has."""
        _, usual, first, _ = self.template.packs[index]
        tensor, reference, (_, _, offset, version) = (
            self.held[index],
            self.handles[index],
            self.places[index],
        )
        assert usual
        assert reference
        with _torch.without_torch_function(), _torch.sharing_versions():
            alias = None if tensor is None else _torch.detached(tensor)
        saved = replace(
            usual,
            layout=self.layout_of(index),
            offset=usual.offset if usual.instead_of else offset,
            own_offset=offset,
            sequence=self.sequences[index],
            tensor=GONE if tensor is None else weak(tensor),
            storage=self.storages[first],
            handle=reference,
            alias=alias,
            version=version,
            final_version=version,
            released_at=usual.released_at if tensor is None else None,
        )
        if handle := reference():
            handle.saved = saved
        return saved

    def record_of(self, index: int) -> OpRecord:
        op, reads = self.template.ops[index], self.reads.get(index)
        if index in self.generators or index in self.results or reads:
            generator, layouts = self.generators.get(index), self.results.get(index, op.layouts)
            op = replace(op, generator=generator, layouts=layouts, details=None)
        if not reads:
            return op
        func, grad_enabled, inputs = op.call
        refs = [
            TensorRef(
                value, shared_layout(*reads[3 * n : 3 * n + 2], *layout[2:]), reads[3 * n + 2]
            )
            for n, (value, layout, _) in enumerate(op.refs[: len(inputs)])
        ]
        numbers = dict(zip(self.template.numbers_of(index), reads[3 * len(refs) :], strict=True))
        remaining = iter(refs)

        args = {place: with_refs(arg, remaining) for place, arg in arguments_of(op)}
        args |= {place: tuple(n) if type(n) is list else n for place, n in numbers.items()}
        op.args = tuple(args[place] for place in range(len(op.args or ())))
        op.kwargs = {key: args[key] for key in op.kwargs}
        op.refs = (*refs, *op.refs[len(refs) :])
        pairs = zip(inputs, refs, strict=True)
        op.call = func, grad_enabled, tuple([(a[0], ref.layout, a[2]) for a, ref in pairs])
        return op
