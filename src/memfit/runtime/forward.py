"""The forward pass: what autograd gets in place of each saved tensor, and what is held on to.

With a plan, that is what the plan keeps, for as long as the ops are the planned ones. Without one
it is only what can't be recomputed. For `y = relu(x)` under a plan that encodes `y`:

    on_value     `y` is made, and held whole for now
    pack         autograd saves `y`, and gets a `Handle`
    on_node      the rules find that relu's backward needs only the signs
    before_op    the model has let go of `y`, so it is encoded, and its memory is freed
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.device import backend_of
from memfit.device.backends import is_out_of_memory
from memfit.layout import Layout, flat
from memfit.rules import needs_of, result_serves
from memfit.runtime.backward import Recomputer
from memfit.runtime.deferred_saves import DeferredSave
from memfit.runtime.execution_plan import is_like
from memfit.runtime.frame import CallFrame, Pack, State
from memfit.runtime.handles import Handle, Passthrough, SavedTensor
from memfit.runtime.listening import Listening
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.substitutes import offer_substitute, take_substitutes
from memfit.runtime.watch import Watched
from memfit.tape import marks, writes
from memfit.tape.recorder import Recorder
from memfit.tape.records import Buffer, Hint, OpRecord, ValueRecord
from memfit.tape.replay import replaying
from memfit.tiling.tensor import Deferred
from memfit.tiling.tiler import Tiler

Result = TypeVar("Result")
CROWDED = 64
"""With more buffers than this waiting to be encoded, those that can only stay whole are let be."""
_thread = threading.local()


def run_as_call(hooks: ForwardHooks | None, function: Callable[[], Any]) -> Any:
    """Marks an optimized call on this thread. One that bypasses the tape has no hooks."""
    try:
        _thread.hooks = hooks
        return function()
    finally:
        del _thread.hooks


def inside_a_call() -> bool:
    return hasattr(_thread, "hooks")


def current_hooks() -> ForwardHooks | None:
    return getattr(_thread, "hooks", None)


class ForwardHooks:
    """The recorder's `Listener` and autograd's pack hook. All their state is in the frame."""

    def __init__(self, frame: CallFrame, module_name: Callable[[], str]) -> None:
        self.frame, self.tape, self.cache = frame, frame.tape, frame.cache
        self._module_name, self.recomputer = module_name, Recomputer(frame)
        self.hold_for_replay = frame.replay_inputs.hold
        self.hold_copy = frame.replay_inputs.hold_copy
        self._listening: Listening | None = None

    def run(self, function: Callable[[], Any], recompute: bool) -> tuple[Any, State]:
        """The function's result, and the state in which the forward pass ended."""
        frame, follower = self.frame, self.frame.follower
        recorder = Recorder(self.tape, self, recompute)
        # Autograd keeps the hook for as long as the graph, and the frame must go sooner.
        listening = Listening(recorder, functools.partial(_pack, weakref.ref(self)))
        if follower:
            listening.follow(follower, self.recomputer)
        tiler = self._tiler_for(listening)

        def recorded() -> Any:
            output = run_as_call(self, function)
            if tiler:
                frame.tiling, frame.first_tiled_step = tiler.finish(), tiler.first_step
            return output

        try:
            self._listening = listening
            output = listening.run(recorded)
        finally:
            self._listening = None  # it holds the recorder, and that holds this object
            if tiler:
                tiler.close()
            if follower:
                follower.unmark_weights()
        frame.is_heard_natively = listening.is_native

        if frame.follower:
            replaying(frame.follower.finish)
        if frame.follower and frame.follower.native.is_resized:
            frame.move_to(State.RESIZED)
        ended_in = frame.state
        frame.move_to(State.UNPLANNED)
        if not frame.follower:
            recorder.announce_node()
            replaying(self._finish)
            self._unmark_unguarded()
        return output, ended_in

    def _tiler_for(self, listening: Listening) -> Tiler | None:
        tiling, follower = self.frame.tiling, self.frame.follower
        if not (tiling and tiling.defers):
            self.frame.tiling = None
            return None
        tiler = Tiler(listening, self.tape, tiling)
        # Up to where the trace has deferred its first value, the tiler has nothing to do.
        is_known = follower and not tiling.discovers_from
        listening.put_in_front(tiler, follower.trace.first_tiled_step if is_known else 0)
        return tiler

    def prepare_for_compiled_code(self) -> None:
        deoptimize(self.frame, "compiled code runs")
        if self._listening:
            self._listening.become_a_mode()

    def abandon_plan(self) -> None:
        deoptimize(self.frame, "its plan is abandoned")
        self.frame.abandon_plan()

    def close(self) -> None:
        """Let go of all that only the forward pass and its analysis need, however they ended."""
        if self.frame.in_forward:
            self.frame.move_to(State.UNPLANNED)
        self.frame.watch.clear()
        self.frame.to_encode.clear()
        if self.frame.state is not State.SEALED:
            self._unmark_unguarded()
        self.cache.stop_watching_host_sources()
        self.tape.close()

    def pack(self, tensor: Tensor) -> Handle | Passthrough:
        frame = self.frame
        if frame.follower and (packed := frame.follower.native.pack(tensor, self.recomputer)):
            return packed  # type: ignore[no-any-return]
        deoptimize(frame, "autograd saves another tensor")
        if type(tensor) is nn.Parameter or not _torch.is_ordinary(tensor):
            return self._pass_through(tensor, is_input=False)
        storage = tensor.untyped_storage()
        buffer = self.tape.by_address.get(id(storage))
        if buffer is None or (watch := buffer.storage) is None or watch() is not storage:
            return self._pass_through(tensor, is_input=True)
        if buffer.allocated_at is None:
            return self._pass_through(tensor, buffer.value.is_untouched)
        if buffer.value.op is not None and not marks.is_marked(tensor):
            self.require_saving(buffer, storage, writes.UNSEEN)
        index, planned = len(frame.saves), frame.plan.saves if frame.plan else ()
        module, due = planned[index] if index < len(planned) else (self._module_name(), -1)
        with _torch.without_torch_function():
            alias, version = _torch.detached(tensor), _torch.version_of(tensor)
        offset = int(tensor.storage_offset())
        saved = SavedTensor(
            index,
            buffer,
            Layout.of(tensor),
            offset,
            offset,
            _torch.next_sequence_number(),
            module,
            weakref.ref(tensor),
            watch,
            alias,
            version,
            version,
        )
        handle = Handle(saved, self.recomputer)
        saved.handle = weakref.ref(handle)
        frame.saves.append(saved)
        frame.packs.append(Pack(len(self.tape.ops), saved))
        if tensor.grad_fn is not None:
            _torch.free_iteratively(tensor.grad_fn)
        frame.saves_on.setdefault(buffer, []).append(saved)
        frame.watch.add(
            saved, tensor, storage, -1 if due is not None and due < len(self.tape.ops) else due
        )
        if buffer.value.must_save:
            self._hold(buffer, storage, encode=True)
        return handle

    def pack_deferred(self, tensor: Deferred) -> DeferredSave:
        layouts = self.frame.deferred_saves
        layouts.append(tensor.view_of_storage.layout)
        module = None if self.frame.follower else self._module_name()
        save = DeferredSave(len(layouts) - 1, module, tensor, self.pack)
        self.frame.operand_guards.update(guard for guard, _ in save.guards)
        return save

    def _pass_through(self, tensor: Tensor, is_input: bool) -> Passthrough:
        packed = Passthrough(tensor, is_input)
        self.frame.packs.append(Pack(len(self.tape.ops), None, is_input, packed.tensor is tensor))
        return packed

    def hint(self, tensor: Tensor, hint: Hint) -> None:
        if not self.frame.in_forward:
            return
        deoptimize(self.frame, "it has a hint")
        buffer = self.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
        if buffer is None or buffer.value.must_save:
            return
        buffer.hint = hint
        self.frame.hints.append((buffer.value.index, hint))
        self._let_go(buffer)
        self.on_value(buffer, tensor.untyped_storage())

    # What the recorder reports

    @property
    def has_plan(self) -> bool:
        return self.frame.plan is not None

    def captured_arguments(self) -> Any:
        return self._listening and self._listening.captured_arguments()

    def before_op(self, func: Any) -> None:
        frame, index = self.frame, len(self.tape.ops)
        if frame.plan and (index >= len(frame.plan.ops) or frame.plan.ops[index].func is not func):
            self.abandon_plan()
        if index in frame.watch.due or frame.watch.polled:
            frame.watch.poll(index, self._on_release)
        if frame.to_encode:
            self._encode_released()
        if frame.spent:
            self._release_spent()

    def after_op(self, op: OpRecord) -> None:
        frame, values = self.frame, self.tape.values
        if not (plan := frame.plan):
            return
        planned = plan.ops[len(self.tape.ops)]
        if op.call != planned.call or op.result != planned.result:
            if not is_like(op, planned):
                self.abandon_plan()
                return
            frame.move_to(State.RESIZED)
        for _, value in op.created if plan.limits is not None else ():
            if not plan.has_room_for(value, values[value].nbytes):
                self.abandon_plan()

    def _make_room(self, error: Exception) -> bool:
        frame = self.frame
        if not (frame.plan and frame.lower_budget and is_out_of_memory(error)):
            return False
        self.abandon_plan()
        frame.lower_budget()
        return True

    def making_room(self, work: Callable[..., Result], *args: Any) -> Result:
        try:
            return work(*args)
        except RuntimeError as error:
            if not self._make_room(error):
                raise
        return work(*args)

    def on_node(self, result: Tensor) -> None:
        node = result.grad_fn
        for slot, rule in needs_of(node, self.frame.rules):
            for packed in _torch.packed_in(node, slot):
                if isinstance(packed, Handle) and packed.server is self.recomputer:
                    packed.saved.need = rule(node, packed.saved.layout)
                    if packed.saved.need != "whole":
                        packed.saved.owner = len(self.tape.ops) - 1
                    if result_serves(node, packed.saved.need):
                        offer_substitute(self.frame, packed.saved, result)

    def on_value(self, buffer: Buffer, storage: UntypedStorage) -> None:
        frame, value = self.frame, buffer.value
        if value.must_save:
            if frame.has_saves(buffer):
                self._hold(buffer, storage, encode=True)
        elif buffer.hint:
            value.keepable = buffer.hint == "keep"
            if value.keepable:
                frame.always_kept.add(value.index)
                self._hold(buffer, storage, encode=False)
        elif frame.plan:
            choices = frame.plan.choices
            if value.index in choices.kept or value.index in choices.coded:
                self._hold(buffer, storage, encode=value.index in choices.coded)
        elif buffer.allocated_at == len(self.tape.ops) and backend_of(buffer.device).is_host:
            frame.heap.allocated(buffer.nbytes)

    def before_write(self, buffer: Buffer, storage: UntypedStorage, intact: bool = True) -> None:
        frame, value = self.frame, buffer.value
        was_to_be_encoded = frame.to_encode.pop(buffer, None) is not None
        is_set_aside = bool(frame.tiling) and frame.set_aside(buffer)
        if value.index in self.cache.sources:
            value.is_source = False
        elif value.index not in self.cache.whole:
            return
        is_wanted = not was_to_be_encoded
        if value.must_save:
            is_wanted = is_set_aside or value.index in frame.replay_inputs
        if value.index in frame.always_kept and (buffer.hint or not intact):
            frame.always_kept.remove(value.index)  # a hint goes with the tensor, to its next value
            value.keepable = is_wanted = False
        self.making_room(self._vacate, value, storage, intact and is_wanted)

    def _vacate(self, value: ValueRecord, storage: UntypedStorage, is_wanted: bool) -> None:
        """A plan that has run out of memory no longer wants what it kept."""
        is_kept = value.must_save or self.frame.plan or value.index in self.frame.always_kept
        self.cache.vacate(value.index, storage, copy=is_wanted and bool(is_kept))

    def require_saving(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        old = buffer.value
        if old.must_save:
            old.op = None
            return
        old.keepable, old.overwritten_at = False, len(self.tape.ops)
        self.before_write(buffer, storage, intact=False)
        self.tape.set_value(buffer, None, reason)
        self.on_value(buffer, storage)

    # Holding and letting go

    def _hold(self, buffer: Buffer, storage: UntypedStorage, encode: bool) -> None:
        self.cache.keep(buffer.value.index, storage)
        if encode:
            self.frame.to_encode[buffer] = storage

    def _let_go(self, buffer: Buffer) -> None:
        self.frame.always_kept.discard(buffer.value.index)
        self.frame.to_encode.pop(buffer, None)
        self.cache.drop(buffer.value.index)

    def _on_release(self, watched: Watched, is_shared: bool) -> None:
        """The watch's last look at a buffer."""
        buffer, storage, saves, aliases, _ = watched
        frame, value = self.frame, buffer.value
        if value.op is not None and not marks.is_marked(aliases[0]):
            self.require_saving(buffer, storage, writes.UNSEEN)
            return
        is_kept = frame.plan and value.index in self.cache.whole and buffer not in frame.to_encode
        if is_kept and not (is_shared or value.must_save or frame.has_inner_backward):
            # It is out of everyone's reach, and needs no more checks.
            self.tape.forget(buffer, storage)
            marks.unmark(storage)
            self.cache.keep_view(value.index, saves[0].layout, saves[0].offset, aliases[0])

    def _encode_released(self) -> None:
        """Give each waiting buffer that the model has let go of its smallest form."""
        frame, waiting = self.frame, self.frame.to_encode
        for buffer in [b for b, storage in waiting.items() if not _torch.has_tensors(storage)]:
            del waiting[buffer]
            self.tape.note_freed(buffer)
            if buffer.value.index in frame.replay_inputs:
                continue
            if frame.is_needed(buffer):
                self.making_room(self.cache.shrink, buffer.value.index, frame.codec_of(buffer))
            else:
                self.cache.drop(buffer.value.index)
        if len(waiting) > CROWDED + frame.to_encode_limit:
            for buffer in list(waiting)[: -CROWDED // 2]:
                if frame.is_needed(buffer) and frame.codec_of(buffer) is None:
                    del waiting[buffer]
            frame.to_encode_limit = len(waiting)

    def _release_spent(self) -> None:
        """Let go of saved values that only a backward pass in the call has needed."""
        frame = self.frame
        freed = [saved.buffer for saved in frame.spent if saved.handle() is None]
        frame.spent = [saved for saved in frame.spent if saved.handle() is not None]
        for buffer in freed:
            is_wanted = buffer.value.index in frame.replay_inputs or frame.has_saves(buffer)
            if buffer.value.must_save and not is_wanted:
                buffer.freed_at = buffer.freed_at and len(self.tape.ops)
                self._let_go(buffer)

    def _finish(self) -> None:
        """Note what outlives the call. Others may write to it, so it serves its own savers only."""
        frame, cache = self.frame, self.cache
        frame.watch.finish(len(self.tape.ops), self._on_release)
        self._encode_released()
        take_substitutes(frame)
        for buffer, storage in self.tape.living():
            if buffer.allocated_at is None:
                continue
            value, survives = buffer.value, _torch.has_tensors(storage)
            if survives:
                frame.survivors.append(buffer)
                frame.outputs[value.index] = weakref.ref(storage)
            if survives and frame.is_needed(buffer):
                cache.keep(value.index, storage)
                if not value.must_save:
                    cache.guard(value.index, writes.WriteGuard(flat(storage, torch.uint8), True))
            elif survives and value.index not in frame.replay_inputs:
                value.keepable = False
                cache.drop(value.index)
            elif not value.must_save and not marks.storage_is_marked(storage):
                self._let_go(buffer)  # it may have changed since its last read
        frame.to_encode.clear()
        for saved in frame.saves:
            # Where a stand-in takes memory, the real thing is no dearer if it is there anyway.
            if saved.need == "shape" and not backend_of(saved.layout.device).has_free_zeros:
                saved.need = "whole" if frame.is_needed_whole(saved.buffer) else "shape"

    def _unmark_unguarded(self) -> None:
        for buffer, storage in self.tape.living():
            if buffer.allocated_at is not None and buffer.value.index not in self.cache.guards:
                marks.unmark(storage)


@_torch.never_compiled
def _pack(
    reference: weakref.ref[ForwardHooks], tensor: Tensor
) -> Handle | Passthrough | DeferredSave:
    if (hooks := reference()) is None:
        return Passthrough(tensor)
    if type(tensor) is Deferred:
        return hooks.pack_deferred(tensor)
    return hooks.pack(tensor)
