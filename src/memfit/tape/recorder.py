"""The recorder, which writes the tape. It has the form of a dispatch mode.

Each op runs as usual, and goes on the tape with what is needed to run it again. It is *replayable*
only if the tape can vouch for all that it reads. Any other result *must be saved*:

    a = x.sin()          # replayable: `x` is a source, and the listener holds and guards it
    b = Kernel.apply(a)  # must be saved, if it works through pointers and nobody vouches for it
    c = b.cos()          # replayable only if `b` is held anyway, or is tiny
    c.numpy()            # may be a write, so `c` gets a new value that must be saved

So must the results of ops that may not repeat their bits or make the host wait, those of ops on
sparse tensors, the arguments of collectives, and whatever Inductor's code or inference mode makes
or is handed, since the tape does not see their work. `foreign_steps.py` has the kernels from
outside ATen. A subclass that wraps other tensors is recorded by the ops on those.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import wraps_tensors
from memfit.device import HOST, backend_of
from memfit.device.streams import stream_of
from memfit.layout import Layout
from memfit.ops import OpInfo, Role, draws, op_info, settings
from memfit.ops.shortcuts import Shortcut, shortcut_for
from memfit.tape import marks, randomness, writes
from memfit.tape.call_stack import called_from, hides_its_work
from memfit.tape.foreign_steps import ForeignSteps
from memfit.tape.invocation import Invocation
from memfit.tape.listener import Listener, TensorArgument
from memfit.tape.records import SCRATCH, SHAPE_ONLY, OpRecord, TensorRef
from memfit.tape.replay import returned_tensors, unheard
from memfit.tape.sharding import LEAVES_A_UNIT, Units
from memfit.tape.tape import Tape

HIDDEN = "a compiled region or inference mode may write to it"
SHARED = "a special kind of tensor may share it"
DERIVED = "it is made from a pinned tensor that is not kept"
_shared_ref = functools.lru_cache(maxsize=2**15)(TensorRef)


class Recorder(_torch.DispatchMode):
    """The reference: it takes any op. The native follower only repeats what this has decided."""

    def __init__(self, tape: Tape, listener: Listener, recompute: bool) -> None:
        super().__init__()
        self.tape, self.listener = tape, listener
        self.must_save = None if recompute else "recompute is off"
        self.last_result: weakref.ref[Tensor] | None = None
        self._units = Units(tape)
        self.is_a_mode = True
        """If the native listener feeds it, a subclass's op comes here only on torch 2.11. The ops
        inside that would then go unheard, so it is recorded whole."""
        self._is_gathering = False
        self.foreign = ForeignSteps(weakref.proxy(self))
        self._thread = get_ident()

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if get_ident() != self._thread:
            self._note_thread()
        if self.is_a_mode and any(map(wraps_tensors, types)):
            return NotImplemented  # its own handler runs, and its real ops come here again
        if self.last_result is not None:
            self.announce_node()
        info, kwargs = op_info(func), kwargs or {}
        if self.foreign.inside:
            return self.foreign.run_inside(info, args, kwargs)
        if info.is_view and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            return _run_view(info, args, kwargs)
        return self._dispatch(info, args, kwargs)

    def _note_thread(self) -> None:
        """A backward pass in the call runs on the device's thread, which has its own count."""
        nodes, end = self.tape.nodes_by_thread, _torch.next_sequence_number()
        # An op's node is made just before the op gets here, or just after if it writes to a view.
        start = nodes[get_ident()].start if get_ident() in nodes else end - 2
        nodes[get_ident()] = range(start, end + 2)

    def announce_node(self) -> None:
        """Autograd attaches a node only after the mode has returned, so look one op later."""
        result = self.last_result() if self.last_result else None
        self.last_result = None
        if result is not None and _torch.base_of(result) is None and result.grad_fn is not None:
            _torch.free_iteratively(result.grad_fn)
            self.listener.on_node(result)

    def _dispatch(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_hidden = hides_its_work()
        for tensor in returned_tensors((args, tuple(kwargs.values()))) if is_hidden else ():
            if _torch.is_ordinary(tensor) and (buffer := self.tape.find(tensor.untyped_storage())):
                self.listener.require_saving(buffer, tensor.untyped_storage(), HIDDEN)
        if info.name == _torch.PROFILER_MARK:
            for leaving in self._units.leaving(args):
                self.listener.require_saving(*leaving, LEAVES_A_UNIT)
        if info.is_view:
            return _run_view(info, args, kwargs)
        return self._record(info, args, kwargs, HIDDEN if is_hidden else None)

    def _record(
        self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], must_save: str | None
    ) -> Any:
        self.listener.before_op(info.func)
        invocation = self.invocation(info, args, kwargs, checks_marks=True)
        if not info.is_aten:
            return self.foreign.record_op(invocation, must_save)
        arguments, device = invocation.arguments, invocation.device
        are_ordinary = invocation.are_ordinary
        self.start(invocation)
        can_rerun, generator = info.can_rerun and are_ordinary, None
        if can_rerun and draws(info, args, kwargs):
            generator = randomness.generator_for(info, args, kwargs, device)
            can_rerun = generator is not None
        result = self._run(invocation, generator)

        if not are_ordinary:
            self.require_saving_all(arguments)
        must_save = must_save or invocation.why_not_replayed()
        self.end(invocation, returned_tensors(result), must_save, can_rerun)
        return result

    def record_finished(
        self,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        generator: torch.Generator | None,
    ) -> None:
        """For an op that the follower has run, and whose result was not as the trace has it."""
        invocation = self.invocation(info, args, kwargs, checks_marks=False)
        invocation.op.generator = generator
        can_rerun = info.can_rerun and invocation.are_ordinary
        can_rerun &= generator is not None or not draws(info, args, kwargs)
        self.end(invocation, returned_tensors(result), invocation.why_not_replayed(), can_rerun)

    def invocation(
        self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], checks_marks: bool
    ) -> Invocation:
        arguments, are_ordinary = self._arguments(info, args, kwargs, checks_marks)
        func, grad_enabled = info.func, torch.is_grad_enabled()
        inputs = tuple([(a.value.index, a.layout, a.tensor.requires_grad) for a in arguments])
        op = OpRecord(func, (func, grad_enabled, inputs), grad_enabled=grad_enabled)
        devices = [argument.layout.device for argument in arguments]
        device = kwargs.get("device") or next((each for each in devices if each != HOST), HOST)
        op.stream = stream_of(device)
        return Invocation(op, info, args, kwargs, arguments, device, are_ordinary)

    def _arguments(
        self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], checks_marks: bool
    ) -> tuple[list[TensorArgument], bool]:
        """The ordinary tensors among the arguments, and whether those are all the tensors."""
        if info.name == "lift_fresh":  # `torch.tensor` shows its finished result
            return [], _torch.is_ordinary(args[0])
        roles, arguments, are_ordinary = info.roles_for(args, kwargs), [], True
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, arg in places:
            for tensor in returned_tensors(arg):
                if not _torch.is_ordinary(tensor):
                    are_ordinary = False
                    continue
                role, storage = roles.get(place, Role.READ), tensor.untyped_storage()
                buffer, layout = self.tape.buffer_of(storage), Layout.of(tensor)
                if checks_marks and buffer.value.op is not None and not marks.is_marked(tensor):
                    self.listener.require_saving(buffer, storage, writes.UNSEEN)
                buffer.last_read = len(self.tape.ops)
                arguments += [TensorArgument(tensor, storage, buffer, buffer.value, layout, role)]
        return arguments, are_ordinary

    def start(self, invocation: Invocation) -> None:
        if invocation.written or not invocation.info.is_aten:
            self._is_gathering = self.tape.is_sharded and called_from(_torch.FSDP_CODE)
            invocation.op.is_fsdps = self._is_gathering
        for argument in invocation.written:
            value = argument.buffer.value
            value.overwritten_at = len(self.tape.ops)
            # Gathering a weight again brings back what it held, so that needs no copy.
            if not (self._is_gathering and value.is_source):
                self.listener.before_write(argument.buffer, argument.storage)
            marks.unmark(argument.storage)

    def _run(self, invocation: Invocation, generator: torch.Generator | None) -> Any:
        """Call the kernel. What it only reads comes out as marked as it went in."""
        marked = [each.tensor for each in invocation.arguments if marks.is_marked(each.tensor)]
        run = functools.partial(_call_kernel, invocation, generator)
        if invocation.written:
            result = self.attempt(invocation, run)
        else:
            result = self.attempt(invocation, self.listener.making_room, run)
        for tensor in marked:
            if not marks.is_marked(tensor):
                marks.restore_mark(tensor)
        return result

    def attempt(self, invocation: Invocation, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:  # the model may catch it and go on, with a tensor half written
            op = invocation.op
            invocation.op = OpRecord(op.func, op.call, grad_enabled=op.grad_enabled)
            unheard(self.end, invocation, [], f"{invocation.info.name} failed", False)
            raise

    def end(
        self, invocation: Invocation, results: list[Tensor], must_save: str | None, can_rerun: bool
    ) -> None:
        """Fill in the record of an op that has run, and put it on the tape."""
        tape, op, info, written = self.tape, invocation.op, invocation.info, invocation.written
        if not all(map(_torch.is_ordinary, results)):
            can_rerun = False
            self.require_saving_all(invocation.arguments)
        if not can_rerun:
            must_save = must_save or f"{info.name} is not known to repeat"
        if op.stream is not None and op.stream not in tape.streams:
            # FSDP keeps its own streams in order, also in backward.
            if tape.is_sharded and called_from(_torch.FSDP_CODE):
                must_save = must_save or "FSDP makes it"
            else:
                tape.streams.add(op.stream)
        for argument in written:
            if argument.buffer.nbytes != argument.storage.nbytes():
                argument.buffer.nbytes = argument.storage.nbytes()
                must_save = must_save or f"{info.name} resizes it"
        # Only what an op seen in full has made can be told from the op alone.
        origin = None if must_save else len(tape.ops)
        updated = [argument for argument in written if argument.role is not Role.TRACK]
        if written and self._is_gathering:
            must_save = must_save or "FSDP gathers it"
        refilled = None if must_save or self.must_save else invocation.refilled(results)
        if refilled:
            updated = []
        for argument in updated:
            must_save = must_save or argument.value.must_save
        must_save = must_save or self.must_save

        fresh = self._fresh_among(results)
        result_bytes = sum(tensor.untyped_storage().nbytes() for tensor in fresh.values())
        result_bytes += sum(argument.buffer.nbytes for argument in written)
        is_replayable = bool(fresh or written) and not must_save
        refs, lacking = self._refs(invocation.arguments, result_bytes, is_replayable, refilled)
        if lacking:
            must_save = lacking if lacking.startswith(DERIVED) else f"{DERIVED} ({lacking})"
        op.shortcut = None if must_save else shortcut_for(op.func, invocation.args)
        op.note = op.shortcut and self._note_for(op.shortcut, results)

        first = len(tape.values)
        self._add_fresh(fresh.values(), origin, must_save)
        for each in written:
            self._add_written(each, origin, must_save)
        if refilled and not must_save:
            # Its replay makes a new tensor, and leaves the model's own alone.
            fresh, value = {0: refilled.tensor}, refilled.buffer.value
            value.op, value.is_source, value.keepable = origin, False, False
            _torch.make_copy_on_write(refilled.tensor)
        op.created = tuple(zip(fresh, itertools.count(first)))
        op.written = tuple([(a.value.index, a.buffer.value.index) for a in updated])
        op.refs = (*refs, op.note) if op.note else tuple(refs)
        op.roles = tuple([argument.role for argument in invocation.arguments])
        op.inputs = tuple({ref.value: None for ref in op.refs if ref.value >= 0})
        op.replayable = is_replayable and not lacking
        op.returned = len(results)
        op.layouts = tuple(map(Layout.of, fresh.values()))
        if can_rerun:
            remaining = iter(refs)
            op.args = tuple([_with_refs(arg, remaining) for arg in invocation.args])
            op.kwargs = {key: _with_refs(arg, remaining) for key, arg in invocation.kwargs.items()}
            on_host = all(backend_of(tensor.device).is_host for tensor in results)
            op.settings = settings.current(info.switches.on_host if on_host else info.switches)
        if results and op.grad_enabled:
            self.last_result = weakref.ref(results[0])
        op.arguments = self.listener.captured_arguments()
        self.listener.after_op(op)
        tape.append(op)

    def _note_for(self, shortcut: Shortcut, results: list[Tensor]) -> TensorRef | None:
        if shortcut.note_of is None:
            return None
        note = shortcut.note_of(results)
        return TensorRef(self.listener.hold_copy(note.untyped_storage()).index, Layout.of(note), 0)

    def _fresh_among(self, results: list[Tensor]) -> dict[int, Tensor]:
        """By its position, the first tensor in each storage that the tape does not know."""
        found: dict[int, tuple[int, Tensor]] = {}
        for position, tensor in enumerate(results):
            if _torch.is_ordinary(tensor) and not self.tape.find(tensor.untyped_storage()):
                found.setdefault(_torch.address_of(tensor.untyped_storage()), (position, tensor))
        return dict(found.values())

    def _refs(
        self,
        arguments: list[TensorArgument],
        result_bytes: int,
        for_replay: bool,
        refilled: TensorArgument | None,
    ) -> tuple[list[TensorRef], str | None]:
        """A reference for each argument, and the `must_save` of one that a replay would lack."""
        refs, lacking = [], None
        for argument in arguments:
            value = argument.value.index
            if argument.role in (Role.SHAPE, Role.TRACK) or argument is refilled:
                value = SHAPE_ONLY if argument.role is Role.SHAPE else SCRATCH
            elif argument.value.must_save and for_replay and not lacking:
                held = self.listener.hold_for_replay(argument, result_bytes)
                value, lacking = (held.index, None) if held else (value, argument.value.must_save)
            refs.append(_shared_ref(value, argument.layout, int(argument.tensor.storage_offset())))
        return refs, lacking

    def _add_fresh(
        self, fresh: Iterable[Tensor], origin: int | None, must_save: str | None
    ) -> None:
        """Give new storages their values, and mark those that the tape can vouch for."""
        for tensor in fresh:
            storage = tensor.untyped_storage()
            buffer = self.tape.add_buffer(storage, len(self.tape.ops), origin, must_save)
            if origin is not None:
                _torch.make_copy_on_write(tensor)
            self.listener.on_value(buffer, storage)

    def _add_written(
        self, argument: TensorArgument, origin: int | None, must_save: str | None
    ) -> None:
        """The same for a storage that an op has written to."""
        tensor, storage, buffer = argument.tensor, argument.storage, argument.buffer
        if self._is_gathering:
            buffer.allocated_at = None
            self.tape.set_value(buffer, None, must_save).is_gathered = True
        elif argument.role is Role.TRACK:
            self.tape.set_value(buffer, None, "it is a running statistic")
        elif buffer.allocated_at is None and argument.value.op is not None and not must_save:
            value = self.tape.set_value(buffer, origin, None)  # it was refilled before
            value.is_source = value.keepable = False
            _torch.make_copy_on_write(tensor)
        elif buffer.allocated_at is None or origin is None:
            self.tape.set_value(buffer, None, must_save)
        else:
            self.tape.set_value(buffer, origin, must_save)
            _torch.make_copy_on_write(tensor)
        self.listener.on_value(buffer, storage)

    def require_saving_all(self, arguments: list[TensorArgument]) -> None:
        for argument in arguments:
            self.listener.require_saving(argument.buffer, argument.storage, SHARED)


def _run_view(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On a backend with a generic fallback, even a view asks for a writable pointer."""
    base = args[0]
    was_marked = type(base) is Tensor and base.layout is torch.strided and marks.is_marked(base)
    view = info.kernel(*args, **kwargs)
    if was_marked and not marks.is_marked(base) and not info.reshapes_in_place:
        marks.restore_mark(base)
    return view


def _call_kernel(invocation: Invocation, generator: torch.Generator | None) -> Any:
    info, args, kwargs = invocation.info, invocation.args, invocation.kwargs
    if generator is None:
        return info.kernel(*args, **kwargs)
    result, invocation.op.generator = randomness.run_recorded(info, args, kwargs, generator)
    return result


def _with_refs(arg: Any, refs: Iterator[TensorRef]) -> Any:
    if isinstance(arg, Tensor):
        return next(refs)
    if not isinstance(arg, list | tuple):
        return arg
    items = [_with_refs(item, refs) for item in arg]
    return items if TensorRef in map(type, items) else tuple(items)
