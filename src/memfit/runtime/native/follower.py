"""The Python half of a call that the native follower takes.

C++ has the call's state (`csrc/call.h`), and calls the methods here for what only Python can do:
codecs, write guards, random ops and ops from outside ATen. While it follows, the call's tape stays
empty. The trace stands for it, and `record_of` gives any step as this call has run it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.layout import Layout, flat, shared_layout
from memfit.ops import settings
from memfit.rules import resized_codec
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.handles import GONE, SavedTensor
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.native.extension import extension
from memfit.runtime.native.lowering import lowered, number_positions
from memfit.runtime.state import CallState
from memfit.runtime.trace import Trace
from memfit.tape import marks
from memfit.tape.records import OpRecord, TensorRef, ValueRecord
from memfit.tape.replay import refuse_result, replay, replaying
from memfit.tape.rerun import Rerun
from memfit.tape.writes import WriteGuard


class Follower:
    def __init__(self, trace: Trace, plan: ExecutionPlan, state: CallState) -> None:
        self.trace, self.tables = trace, lowered(trace)
        self.native = extension().Call(self.tables.native, weakref.ref(self), plan)
        self._state = weakref.ref(state)  # which owns this
        self._cache, self._replay_inputs = state.cache, state.replay_inputs
        self.generators: dict[int, torch.Generator] = {}
        """For each random step, a copy of its generator from before it."""
        self.reruns: dict[int, Rerun] = {}
        state.tape.reruns += trace.shared_reruns.values()  # for if it outlives the trace
        self.has_ended = False
        self.turns: Any = None
        """Those of its backward pass, once that has started."""
        self._marked: list[UntypedStorage] = []

    @property
    def state(self) -> CallState:
        state = self._state()
        assert state
        return state

    # What C++ asks for in the forward pass

    def deoptimize(self, reason: str) -> None:
        deoptimize(self.state, reason)

    def make_room(self, error: BaseException) -> bool:
        if not self.state.can_make_room_after(error):
            return False
        self.deoptimize("memory has run out")
        self.state.make_room()
        return True

    def settings_hold(self, index: int) -> bool:
        snapshot, may_race = self.tables.settings[index]
        if may_race and torch.is_deterministic_algorithms_warn_only_enabled():
            return False
        return settings.still_hold(snapshot)

    def has_same_autocast(self, index: int) -> bool:
        """As when the trace was made. A custom op's replay then needs nothing of this call."""
        stream = self.trace.steps[index].stream
        assert stream is not None
        kind = stream.device.type
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_on else None
        return dtype == self.trace.shared_reruns[index].autocast.get(kind)

    def guard(self, value: int, tensor: Tensor) -> bool:
        """False if it has changed since an earlier op read it."""
        if value in self.trace.sources:
            self._cache.keep(value, tensor.untyped_storage(), is_source=True)
        with _torch.without_torch_function():
            layout, offset = Layout.of(tensor), int(tensor.storage_offset())
            is_weight = value in self.trace.weights
            return self._replay_inputs.guard(value, tensor, layout, offset, is_weight)

    def guard_before_pointer(self, value: int, tensor: Tensor) -> None:
        """For a weight whose mark is about to end. This may come at any time, on any thread."""
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            if marks.OVERWRITTEN in (marks.notes_on(tensor.untyped_storage()) or ()):
                guard = WriteGuard.with_hash(tensor, None, is_weight=True)
            else:
                guard = WriteGuard(tensor, trusts_mark=False, is_weight=True, is_stand_in=True)
            self._cache.keep(value, tensor.untyped_storage(), is_source=True)
            self._cache.guard(value, guard, (Layout.of(tensor), int(tensor.storage_offset())))
        if _torch.in_backward():
            self._cache.compare_on_device(guard)

    def guard_copy(self, value: int, copy: int, tensor: Tensor, is_first: bool) -> bool:
        """Whether the copy of a value is still true."""
        with _torch.without_torch_function():
            if is_first:
                self._replay_inputs.note_copy(value, copy, tensor.untyped_storage())
                return True
            return self._replay_inputs.copy_of(value, tensor) == copy

    def mark_until_the_end(self, tensor: Tensor) -> None:
        with _torch.without_torch_function():
            storage = tensor.untyped_storage()
            self._marked.append(storage)
            marks.watch(tensor, storage)

    def unmark_weights(self) -> None:
        while self._marked:
            marks.stop_watching(self._marked.pop())

    def take_note(self, index: int, results: list[Tensor]) -> Tensor:
        shortcut = self.trace.steps[index].shortcut
        assert shortcut and shortcut.note_of  # noqa: PT018
        return replaying(shortcut.note_of, results)

    def encode(self, value: int, storage: UntypedStorage) -> bool:
        """False if its data allows no code."""
        way, maker = self.trace.ways.get(value), self.trace.values[value].op
        if way and maker is not None and self.native.own_step(maker):
            way = resized_codec(way, lambda: self.record_of(maker))
        return replaying(self._cache.put_away, value, storage, way)

    def make_stop(self, index: int) -> bool:
        """The timetable's work before this op. False if the call has to leave the follower."""
        state, cache = self.state, self._cache
        assert state.plan
        stop = state.plan.timetable.stops[index]
        for value in stop.sends:
            if (storage := self.native.held(value)) is None:
                continue
            self.native.hold(value, None)
            is_intact = self.trace.values[value].must_save or marks.storage_is_marked(storage)
            is_free = is_intact and not _torch.has_tensors(storage)
            cache.keep(value, storage)
            if not (is_free and cache.send(value, lands_later=True)):
                self.native.hold(value, cache.whole.pop(value))
                return False
            del storage
        try:
            cache.traffic.before_op(stop)
        except RuntimeError as error:
            if not self.make_room(error):
                raise
            return False
        return True

    # What it asks for in backward

    def start_fetching(self, value: int) -> None:
        self._cache.traffic.start_fetching(value, self._cache.stored.get(value))

    def decode(self, value: int) -> UntypedStorage:
        return self._cache.stored[value].get()

    def drop_codes(self, values: list[int]) -> None:
        for value in values:
            self._cache.stored.pop(value, None)

    def drop_guards(self, value: int) -> None:
        self._cache.guards.pop(value, None)

    def check_room(self, node: int) -> None:
        assert self.state.plan
        self.state.plan.check_room(node)

    def replay(self, index: int, read: list[Tensor], note: UntypedStorage | None) -> list[Tensor]:
        """`read` has a tensor for each operand that a replay reads."""
        step = self.record_of(index)
        if step.note and note is not None:
            read.append(step.note.layout.view(note))
        refs = [ref for ref in step.refs if ref.value >= 0]
        results = replay(step, dict(zip(refs, read, strict=True)).__getitem__)
        if rerun := step.own_rerun():
            rerun.verify(results, may_wait=False)
        return results

    def refuse_result(self, index: int, result: int, tensor: Tensor) -> None:
        step = self.record_of(index)
        refuse_result(step, tensor, step.layouts[result])

    # The end of the forward pass

    def finish(self) -> None:
        """Give the call's state what outlives the forward pass, or else deoptimize."""
        self._cache.traffic.settle()
        if surprise := self.native.confirm_end():
            self.deoptimize(surprise)
            return
        state, surviving = self.state, self.tables.surviving_saves
        self.has_ended = True
        # A saved tensor that outlives the call is watched as on the recorder's path.
        for index in sorted(pack for release in surviving for pack in release.packs):
            saved, tensor = self.take_saved(index)
            assert tensor is not None
            state.saves.append(saved)
            state.saves_on.setdefault(saved.buffer, []).append(saved)
            state.watch.add(saved, tensor, tensor.untyped_storage(), None)
            del tensor
        state.watch.finish(len(self.trace.steps), lambda *_: None)
        saved_values = {release.value for release in surviving}
        for buffer in self.trace.survivors:
            value = buffer.value
            storage = self.native.storage_for(value.index)
            state.outputs[value.index] = GONE if storage is None else weakref.ref(storage)
            if storage is not None:
                self._keep_survivor(value, storage, value.index in saved_values)
        state.survivors = list(self.trace.survivors)
        for index in self.tables.refilled:
            if (storage := self.native.storage_for(index)) is not None:
                marks.unmark(storage)

    def _keep_survivor(self, value: ValueRecord, storage: UntypedStorage, is_saved: bool) -> None:
        """Others may write to it, so it is kept only if it is saved, and then guarded."""
        trace, cache, index = self.trace, self._cache, value.index
        self.native.hold(index, None)
        if index not in cache.guards:
            marks.unmark(storage)
        if (is_saved and index in trace.needed) or index in trace.replay_inputs:
            cache.keep(index, storage)
            if not value.must_save:
                cache.guard(index, WriteGuard(flat(storage, torch.uint8), trusts_mark=True))

    # The trace's records, as this call would have made them

    def layout_of(self, pack: int) -> Layout:
        saved = self.trace.packs[pack].saved
        assert saved
        place = self.native.own_place(pack)
        return saved.layout if place is None else _with_place(saved.layout, place)

    def take_saved(self, pack: int) -> tuple[SavedTensor, Tensor | None]:
        """A record of this call's own, which its handle then has, and the tensor if it is held."""
        usual, place = self.trace.packs[pack].saved, self.native.own_place(pack)
        assert usual
        tensor, version, sequence, reference = self.native.take_saved(pack)
        storage = self.native.storage_for((usual.instead_of or usual.buffer).value.index)
        offset = usual.own_offset if place is None else place[2]
        with _torch.without_dispatch_modes(), _torch.without_torch_function():  # noqa: SIM117
            with _torch.sharing_versions():
                alias = None if tensor is None else _torch.detached(tensor)
        saved = replace(
            usual,
            layout=self.layout_of(pack),
            offset=usual.offset if usual.instead_of else offset,
            own_offset=offset,
            sequence=sequence,
            tensor=GONE if tensor is None else weakref.ref(tensor),
            storage=GONE if storage is None else weakref.ref(storage),
            handle=reference,
            alias=alias,
            version=version,
            final_version=version,
            released_at=usual.released_at if tensor is None else None,
        )
        if handle := reference():
            handle.saved = saved
        return saved, tensor

    def record_of(self, index: int) -> OpRecord:
        usual, own = self.trace.steps[index], self.native.own_step(index)
        if own is None and index not in self.generators and index not in self.reruns:
            return usual
        rerun = weakref.ref(self.reruns[index]) if index in self.reruns else usual.rerun
        step = replace(usual, generator=self.generators.get(index), rerun=rerun)
        operands, results, arguments = own or ((), (), None)
        if results:
            step.layouts = tuple(map(_with_place, usual.layouts, results))
        if operands:
            _move_operands(step, operands)
        if arguments:
            _change_numbers(step, arguments)
        return step


def _with_place(layout: Layout, place: tuple[Any, ...]) -> Layout:
    """`place` has sizes, strides and an offset."""
    return shared_layout(place[0], place[1], *layout[2:])


def _move_operands(step: OpRecord, places: list[tuple[Any, ...]]) -> None:
    refs = [
        TensorRef(ref.value, _with_place(ref.layout, place), place[2])
        for ref, place in zip(step.refs, places, strict=False)  # a note comes last, and stays
    ]
    func, grad_enabled, inputs = step.call
    pairs = zip(inputs, refs, strict=True)
    step.call = func, grad_enabled, tuple([(old[0], ref.layout, old[2]) for old, ref in pairs])
    step.refs = (*refs, *step.refs[len(refs) :])
    if step.args is not None:
        remaining = iter(refs)
        step.args = tuple([_with_refs(arg, remaining) for arg in step.args])
        step.kwargs = {name: _with_refs(arg, remaining) for name, arg in step.kwargs.items()}


def _with_refs(arg: Any, refs: Iterator[TensorRef]) -> Any:
    if type(arg) is list:
        return [_with_refs(item, refs) for item in arg]
    return next(refs) if type(arg) is TensorRef else arg


def _change_numbers(step: OpRecord, arguments: Any) -> None:
    args, kwargs = list(step.args or ()), dict(step.kwargs)
    for position, place in number_positions(step).items():
        if isinstance(place, int):
            args[place] = arguments.number_at(position)
        else:
            kwargs[place] = arguments.number_at(position)
    step.args, step.kwargs, step.arguments = tuple(args), kwargs, arguments
