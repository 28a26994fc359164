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
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.device import backend_of
from memfit.device.threads import wait_for_autograd
from memfit.layout import Layout, flat
from memfit.rules import needs_of, result_serves
from memfit.runtime.backward import Recomputer
from memfit.runtime.execution_plan import is_like
from memfit.runtime.handles import Composite, Handle, Passthrough, SavedTensor
from memfit.runtime.listening import Listening
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.regions import Regions
from memfit.runtime.state import CallState, Pack, Phase
from memfit.runtime.substitutes import offer_substitute, take_substitutes
from memfit.runtime.traffic import Stop, weight_read_by
from memfit.runtime.watch import Watched
from memfit.tape import marks, writes
from memfit.tape.listener import TensorArgument
from memfit.tape.recorder import Recorder
from memfit.tape.records import Buffer, Hint, OpRecord, ValueRecord
from memfit.tape.replay import replaying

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


class Plugin(Protocol):
    """A feature that takes some ops of the forward pass itself, as tiles do."""

    def start(self, hooks: ForwardHooks, listening: Listening) -> None:
        """It may put a dispatch mode in front of the recorder."""

    def pack(self, hooks: ForwardHooks, tensor: Tensor) -> Composite | None:
        """What autograd is to hold for one of its own tensors. None for any other."""

    def finish(self, hooks: ForwardHooks) -> None:
        """After the model has returned, while ops are still heard."""

    def close(self) -> None:
        """However the forward pass has ended."""


class ForwardHooks:
    """The recorder's `Listener` and autograd's pack hook. It keeps nothing beside the state."""

    def __init__(
        self,
        state: CallState,
        module_name: Callable[[], str],
        plugin: Plugin | None,
        regions: Regions,
    ) -> None:
        self.plugin, self.regions = plugin, regions
        self.state, self.tape, self.cache = state, state.tape, state.cache
        self.module_name, self.recomputer = module_name, Recomputer(state)
        self.hold_copy = state.replay_inputs.hold_copy
        self.listening: Listening | None = None
        """While the model runs."""
        self.may_replay = False
        self.fetched_in_function: dict[str, Tensor] | None = None
        """Inside a custom `Function`, the offloaded weight that it has read last."""

    def run(self, function: Callable[[], Any], recompute: bool) -> tuple[Any, Phase]:
        """The function's result, and the phase in which the forward pass ended."""
        state, follower, plugin = self.state, self.state.follower, self.plugin
        recorder, self.may_replay = Recorder(self.tape, self, recompute), recompute
        # Autograd keeps the hook for as long as the graph, and the call must go sooner.
        pack = functools.partial(_pack, weakref.ref(self))
        listening = Listening(recorder, pack, self.become_a_mode)
        if follower:
            listening.follow(follower, self.recomputer)

        def recorded() -> Any:
            output = run_as_call(self, function)
            if plugin:
                plugin.finish(self)
            return output

        try:
            self.listening = listening
            if plugin:
                plugin.start(self, listening)
            output = listening.run(recorded)
        finally:
            self.listening = None  # it holds the recorder, and that holds this object
            if plugin:
                plugin.close()
            if follower:
                follower.unmark_weights()
        state.is_heard_natively = listening.is_native

        self.regions.after_call(state)
        if state.follower:
            replaying(state.follower.finish)
        if state.follower and state.follower.native.is_resized:
            state.move_to(Phase.RESIZED)
        ended_in = state.phase
        state.move_to(Phase.UNPLANNED)
        if not state.follower:
            recorder.announce_node()
            # What a backward pass in the call has yet to free would be taken for an output.
            for device in {b.device for b in self.tape.buffers if self.tape.nodes_by_thread}:
                wait_for_autograd(device)
            replaying(self._finish)
            self._unmark_unguarded()
        return output, ended_in

    def become_a_mode(self, reason: str) -> None:
        """Hear the rest of the call's ops as a dispatch mode."""
        deoptimize(self.state, reason)
        if self.listening:
            self.listening.become_a_mode()

    def before_compiled_code(self) -> None:
        """A region has to run the same compiled code both times, and what that does is not seen."""
        self.become_a_mode("compiled code runs")
        self.regions.all_stay = True
        region = self.state.region
        if region and region.become_real and self.listening and self.listening.owns_hooks():
            become_real, region.become_real = region.become_real, None
            self.abandon_plan()
            become_real()

    def catch_up(self) -> None:
        """Do now what would be done just before the next op."""
        if self.listening:
            self.listening.announce_node()
        self.state.watch.try_all(len(self.tape.ops), self._on_release)

    def abandon_plan(self) -> None:
        deoptimize(self.state, "its plan is abandoned")
        self.state.abandon_plan()

    def close(self) -> None:
        """Let go of all that only the forward pass and its analysis need, however they ended."""
        if self.state.in_forward:
            self.state.move_to(Phase.UNPLANNED)
        self.state.watch.clear()
        self.cache.traffic.settle()
        self.state.save_by_value(saved for saved in self.state.saves if saved.alias is not None)
        self.state.to_encode.clear()
        if self.state.phase is not Phase.SEALED:
            self._unmark_unguarded()
        self.cache.stop_watching_host_sources()
        self.tape.close()

    def pack(self, tensor: Tensor) -> Handle | Passthrough:
        state = self.state
        if state.follower and (packed := state.follower.native.pack(tensor, self.recomputer)):
            return packed  # type: ignore[no-any-return]
        deoptimize(state, "autograd saves another tensor")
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
        index, planned = len(state.saves), state.plan.trace.saves if state.plan else ()
        if index < len(planned):
            module, due = planned[index].module, planned[index].released_at
        else:
            module, due = self.module_name(), -1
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
        state.saves.append(saved)
        state.packs.append(Pack(len(self.tape.ops), saved))
        if tensor.grad_fn is not None:
            _torch.free_iteratively(tensor.grad_fn)
        state.saves_on.setdefault(buffer, []).append(saved)
        state.watch.add(
            saved, tensor, storage, -1 if due is not None and due < len(self.tape.ops) else due
        )
        if buffer.value.must_save:
            self._hold(buffer, storage, encode=True)
        return handle

    def _pass_through(self, tensor: Tensor, is_input: bool) -> Passthrough:
        packed = Passthrough(tensor, is_input)
        self.state.packs.append(Pack(len(self.tape.ops), None, is_input, packed.tensor is tensor))
        if self.state.region:
            self.state.region.passed.append(packed)
        return packed

    def hint(self, tensor: Tensor, hint: Hint) -> None:
        if not self.state.in_forward:
            return
        deoptimize(self.state, "it has a hint")
        buffer = self.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
        if buffer is None or buffer.value.must_save:
            return
        buffer.hint = hint
        self.state.hints.append((buffer.value.index, hint))
        self._let_go(buffer)
        self.on_value(buffer, tensor.untyped_storage())

    # What the recorder reports

    def planned_step(self) -> OpRecord | None:
        steps = self.state.plan.trace.steps if self.state.plan else ()
        return steps[len(self.tape.ops)] if len(self.tape.ops) < len(steps) else None

    def hold_for_replay(self, read: TensorArgument, result_bytes: int) -> ValueRecord | None:
        held, buffer = self.state.replay_inputs.hold(read, result_bytes), read.buffer
        is_own = held is buffer.value and buffer.allocated_at is not None
        if is_own and self.state.goes_to_the_host(buffer):
            self.state.to_encode[buffer] = read.storage
        return held

    def captured_arguments(self) -> Any:
        return self.listening and self.listening.captured_arguments()

    def before_op(self, func: Any) -> None:
        state, index = self.state, len(self.tape.ops)
        if state.plan:
            steps = state.plan.trace.steps
            if index >= len(steps) or steps[index].func is not func:
                self.abandon_plan()
        if index in state.watch.due or state.watch.polled:
            state.watch.poll(index, self._on_release)
        if state.to_encode:
            self._encode_released()
        if state.spent:
            self._release_spent()
        if state.plan and (stop := state.plan.timetable.stops.get(index)):
            self.making_room(self._make_stop, stop)

    def _make_stop(self, stop: Stop) -> None:
        if self.state.plan:
            self.cache.traffic.before_op(stop)

    def after_op(self, op: OpRecord) -> None:
        state, values = self.state, self.tape.values
        op.sequence = _torch.next_sequence_number() - self.tape.first_node
        if not (plan := state.plan):
            op.module = self.module_name()
            return
        planned = plan.trace.steps[len(self.tape.ops)]
        op.module = planned.module
        if weight_read_by(op) != weight_read_by(planned):  # the plan would fetch the wrong ones
            self.abandon_plan()
            return
        if op.call != planned.call or op.result != planned.result:
            if not is_like(op, planned):
                self.abandon_plan()
                return
            state.move_to(Phase.RESIZED)
        for _, value in op.created if plan.limits is not None else ():
            if not plan.has_room_for(value, values[value].nbytes):
                self.abandon_plan()

    def making_room(self, work: Callable[..., Result], *args: Any) -> Result:
        try:
            return work(*args)
        except RuntimeError as error:
            if not self.state.can_make_room_after(error):
                raise
            deoptimize(self.state, "memory has run out")
            self.state.make_room()
        return work(*args)

    def on_node(self, result: Tensor) -> None:
        node = result.grad_fn
        if self.state.region:
            self.state.region.results.append(weakref.ref(result))
        for slot, rule in needs_of(node, self.state.rules):
            for packed in _torch.packed_in(node, slot):
                if isinstance(packed, Handle) and packed.server is self.recomputer:
                    packed.saved.need = rule(node, packed.saved.layout)
                    if packed.saved.need != "whole":
                        packed.saved.owner = len(self.tape.ops) - 1
                    if result_serves(node, packed.saved.need):
                        offer_substitute(self.state, packed.saved, result)

    def on_value(self, buffer: Buffer, storage: UntypedStorage) -> None:
        state, value = self.state, buffer.value
        if value.must_save:
            if state.has_saves(buffer):
                self._hold(buffer, storage, encode=True)
        elif buffer.hint:
            value.keepable = buffer.hint == "keep"
            if value.keepable:
                state.always_kept.add(value.index)
                self._hold(buffer, storage, encode=False)
        elif state.plan:
            choices = state.plan.choices
            is_put_away = value.index in choices.coded or value.index in choices.offloaded
            if is_put_away or value.index in choices.kept:
                self._hold(buffer, storage, encode=is_put_away)
        elif buffer.allocated_at == len(self.tape.ops) and backend_of(buffer.device).is_host:
            state.heap.allocated(buffer.nbytes)

    def before_write(self, buffer: Buffer, storage: UntypedStorage, intact: bool = True) -> None:
        state, value = self.state, buffer.value
        was_to_be_encoded = state.to_encode.pop(buffer, None) is not None
        state.save_by_value(state.saves_on.get(buffer, ()))
        is_set_aside = bool(state.tiling or state.regions) and state.set_aside(buffer)
        if value.index in self.cache.sources:
            value.is_source = False
        elif value.index not in self.cache.whole:
            return
        is_wanted = not was_to_be_encoded
        if value.must_save:
            is_wanted = is_set_aside or value.index in state.replay_inputs
        if value.index in state.always_kept and (buffer.hint or not intact):
            state.always_kept.remove(value.index)  # a hint goes with the tensor, to its next value
            value.keepable = is_wanted = False
        self.making_room(self._vacate, value, storage, intact and is_wanted)

    def _vacate(self, value: ValueRecord, storage: UntypedStorage, is_wanted: bool) -> None:
        """A plan that has run out of memory no longer wants what it kept."""
        is_kept = value.must_save or self.state.plan or value.index in self.state.always_kept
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
            self.state.to_encode[buffer] = storage

    def _let_go(self, buffer: Buffer) -> None:
        self.state.always_kept.discard(buffer.value.index)
        self.state.to_encode.pop(buffer, None)
        self.cache.drop(buffer.value.index)

    def _on_release(self, watched: Watched, is_shared: bool) -> None:
        """The watch's last look at a buffer."""
        buffer, storage, saves, aliases, _ = watched
        state, value = self.state, buffer.value
        if value.op is not None and not marks.is_marked(aliases[0]):
            self.require_saving(buffer, storage, writes.UNSEEN)
            return
        is_kept = state.plan and value.index in self.cache.whole and buffer not in state.to_encode
        if is_kept and not (is_shared or value.must_save or state.has_inner_backward):
            # It is out of everyone's reach, and needs no more checks.
            self.tape.forget(buffer, storage)
            marks.unmark(storage)
            self.cache.keep_view(value.index, saves[0].layout, saves[0].offset, aliases[0])

    def _encode_released(self) -> None:
        """Give each waiting buffer that the model has let go of its smallest form."""
        state, waiting = self.state, self.state.to_encode
        for buffer in [b for b, storage in waiting.items() if not _torch.has_tensors(storage)]:
            del waiting[buffer]
            self.tape.note_freed(buffer)
            if state.goes_to_the_host(buffer) and self._send(buffer):
                continue
            if buffer.value.index in state.replay_inputs:
                continue
            if state.is_needed(buffer):
                self.making_room(self.cache.shrink, buffer.value.index, state.way_to_store(buffer))
            else:
                self.cache.drop(buffer.value.index)
        if len(waiting) > CROWDED + state.to_encode_limit:
            for buffer in list(waiting)[: -CROWDED // 2]:
                stays_whole = state.is_needed(buffer) and state.way_to_store(buffer) is None
                if stays_whole and not state.goes_to_the_host(buffer):
                    del waiting[buffer]
            state.to_encode_limit = len(waiting)

    def _send(self, buffer: Buffer) -> bool:
        """False if nothing needs it. One that can't be sent stays whole."""
        state, value = self.state, buffer.value
        if (storage := self.cache.whole.get(value.index)) is None:
            return False
        if value.must_save:
            if not (value.index in state.replay_inputs or state.is_needed(buffer)):
                return False
        elif not marks.storage_is_marked(storage):  # it may have changed since its last read
            self.cache.drop(value.index)
            return True
        stop = state.plan and state.plan.timetable.stops.get(len(self.tape.ops))
        self.cache.send(value.index, lands_later=bool(stop and value.index in stop.sends))
        return True

    def _release_spent(self) -> None:
        """Let go of saved values that only a backward pass in the call has needed."""
        state = self.state
        freed = [saved.buffer for saved in state.spent if saved.handle() is None]
        state.spent = [saved for saved in state.spent if saved.handle() is not None]
        for buffer in freed:
            is_wanted = buffer.value.index in state.replay_inputs or state.has_saves(buffer)
            if buffer.value.must_save and not is_wanted:
                buffer.freed_at = buffer.freed_at and len(self.tape.ops)
                self._let_go(buffer)

    def _finish(self) -> None:
        """Note what outlives the call. Others may write to it, so it serves its own savers only."""
        state, cache = self.state, self.cache
        state.watch.finish(len(self.tape.ops), self._on_release)
        self._encode_released()
        cache.traffic.settle()
        take_substitutes(state)
        for buffer, storage in self.tape.living():
            if buffer.allocated_at is None:
                continue
            value, survives = buffer.value, _torch.has_tensors(storage)
            if survives:
                state.survivors.append(buffer)
                state.outputs[value.index] = weakref.ref(storage)
            if survives and state.is_needed(buffer):
                cache.keep(value.index, storage)
                if not value.must_save:
                    cache.guard(value.index, writes.WriteGuard(flat(storage, torch.uint8), True))
            elif survives and value.index not in state.replay_inputs:
                value.keepable = False
                cache.drop(value.index)
            elif not value.must_save and not marks.storage_is_marked(storage):
                self._let_go(buffer)  # it may have changed since its last read
        state.to_encode.clear()
        for saved in state.saves:
            # Where a stand-in takes memory, the real thing is no dearer if it is there anyway.
            if saved.need == "shape" and not backend_of(saved.layout.device).has_free_zeros:
                saved.need = "whole" if state.is_needed_whole(saved.buffer) else "shape"

    def _unmark_unguarded(self) -> None:
        for buffer, storage in self.tape.living():
            is_own = buffer.allocated_at is not None or not buffer.value.is_source
            if is_own and buffer.value.index not in self.cache.guards:
                marks.unmark(storage)


@_torch.never_compiled
def _pack(reference: weakref.ref[ForwardHooks], tensor: Tensor) -> Handle | Passthrough | Composite:
    if (hooks := reference()) is None:
        return Passthrough(tensor)
    region = hooks.state.region
    first = hooks.state.packs_done if region else 0
    if hooks.plugin and (packed := hooks.plugin.pack(hooks, tensor)):
        if region:
            region.composites.append(range(first, hooks.state.packs_done))
        return packed
    return hooks.pack(tensor)
