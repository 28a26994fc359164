"""The dispatch mode that writes the tape.

An op is replayable only if the tape can vouch for everything that it reads. Whatever might have
been written unseen is pinned: it gets a new value that has no op behind it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.tape import randomness, settings, writes
from memfit.tape.effects import Effects, Role, effects_of
from memfit.tape.frames import called_from, hides_its_work
from memfit.tape.layout import Layout
from memfit.tape.listener import Argument, Listener
from memfit.tape.replay import returned_tensors
from memfit.tape.sharding import LEAVES_A_UNIT, Units
from memfit.tape.shortcuts import shortcut_for
from memfit.tape.tape import Tape
from memfit.tape.values import SCRATCH, SHAPE_ONLY, Buffer, Op, Ref

HIDDEN = "a compiled region or inference mode may write to it"
DERIVED = "it is made from a pinned tensor that is not kept"
_CPU = torch.device("cpu")
_shared_ref = functools.lru_cache(maxsize=2**15)(Ref)
WRITES = (Role.UPDATE, Role.FILL, Role.TRACK)


class Recorder(_torch.DispatchMode):
    def __init__(self, tape: Tape, listener: Listener, recompute: bool) -> None:
        super().__init__()
        self.tape, self.listener, self.recompute = tape, listener, recompute
        self._last_result: weakref.ref[Tensor] | None = None
        self._units = Units(tape)
        self._gathering = False

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.announce_node()
        return self._dispatch(func, args, kwargs or {})

    def announce_node(self) -> bool:
        """Autograd attaches a node only after the mode has returned, so look one op later."""
        result = self._last_result() if self._last_result else None
        self._last_result = None
        if result is None or _torch.base_of(result) is not None or result.grad_fn is None:
            return False
        return self.listener.node_made(result)

    def inspect(self, tensor: Tensor, storage: UntypedStorage) -> Buffer:
        """A tensor's buffer, pinned first if it shows signs of writes that the tape missed."""
        buffer = self.tape.buffer_of(storage)
        if buffer.value.op is not None and not writes.is_marked(tensor):
            self.listener.pin(buffer, storage, writes.UNSEEN)
        return buffer

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        effects = effects_of(func)
        hidden = hides_its_work()
        if hidden:
            for tensor in _tensors_in(args, kwargs):
                self._pin_tensor(tensor, HIDDEN)
        if effects.name == _torch.PROFILER_MARK:
            for leaving in self._units.leaving(args):
                self.listener.pin(*leaving, LEAVES_A_UNIT)
        if not effects.is_view:
            return self._record(effects, args, kwargs, HIDDEN if hidden else None)
        return effects.kernel(*args, **kwargs)

    def _record(
        self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any], pin: str | None
    ) -> Any:
        arguments: list[Argument] = []
        if effects.name == "lift_fresh":  # `torch.tensor` shows its finished result
            ordinary = _torch.is_ordinary(args[0])
        else:
            arguments, ordinary = self._arguments(effects, args, kwargs)
        func, grad_enabled = effects.func, torch.is_grad_enabled()
        inputs = tuple([(a.value.index, a.layout, a.tensor.requires_grad) for a in arguments])
        op = Op(func, (func, grad_enabled, inputs), grad_enabled=grad_enabled)
        self._start(op, _written(arguments))

        device = kwargs.get("device") or (arguments[0].layout.device if arguments else _CPU)
        rerunnable = effects.can_rerun and ordinary
        generator = None
        if rerunnable and randomness.draws(effects, args, kwargs):
            generator = effects.argument("generator", args, kwargs)
            generator = generator or randomness.default_generator(device)
            rerunnable = generator is not None
        result = self._run(op, effects, args, kwargs, arguments, generator)

        if not ordinary:
            self._pin_all(arguments)
        if not effects.repeats_on(device):
            pin = pin or f"{effects.name} is not known to repeat"
        self._end(op, effects, args, kwargs, arguments, returned_tensors(result), pin, rerunnable)
        return result

    def _run(
        self,
        op: Op,
        effects: Effects,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: list[Argument],
        generator: torch.Generator | None = None,
    ) -> Any:
        """Call the kernel. What it only reads comes out as marked as it went in."""
        marked = [a for a in arguments if writes.is_marked(a.tensor)]
        # An op from outside ATen may not tell of its writes. Only the CPU can check without a wait.
        doubts = []
        if not effects.is_aten:
            marked = [a for a in marked if a.value.op is not None or not a.tensor.is_cpu]
            doubts = [(a, writes.WriteGuard(a.tensor, False)) for a in marked if a.tensor.is_cpu]
            for argument in arguments:
                writes.unmark(argument.storage)
        try:
            if generator is None:
                result = effects.kernel(*args, **kwargs)
            else:
                result, op.generator = randomness.run_recorded(effects, args, kwargs, generator)
        except Exception:  # the model may catch it and go on, with a tensor half written
            failed = Op(op.func, op.call, grad_enabled=op.grad_enabled)
            self._end(failed, effects, args, kwargs, arguments, [], f"{effects.name} failed", False)
            raise
        if cleared := [a for a in marked if not writes.is_marked(a.tensor)]:
            changed = {a.buffer for a, guard in doubts if guard.is_broken()}
            for argument in cleared:
                if argument.buffer not in changed:
                    writes.restore_mark(argument.tensor)
            for argument in arguments:
                argument.loses_mark = True
        return result

    def _arguments(
        self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Argument], bool]:
        """The ordinary tensors among the arguments, and whether those are all the tensors."""
        roles = effects.roles_for(args, kwargs)
        arguments, ordinary = [], True
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, arg in places:
            for tensor in returned_tensors(arg):
                if not _torch.is_ordinary(tensor):
                    ordinary = False
                    continue
                role, storage = roles.get(place, Role.READ), tensor.untyped_storage()
                buffer = self.inspect(tensor, storage)
                buffer.last_read = len(self.tape.ops)
                layout = Layout.of(tensor)
                arguments.append(Argument(tensor, storage, buffer, buffer.value, layout, role))
        return arguments, ordinary

    def _start(self, op: Op, written: list[Argument]) -> None:
        self.listener.op_starts(op)
        if not written:
            return
        self._gathering = self.tape.is_sharded and called_from(_torch.FSDP_CODE)
        for argument in written:
            value = argument.buffer.value
            value.superseded = len(self.tape.ops)
            # Gathering a weight again brings back what it held, so that is not to be set aside.
            if not (self._gathering and value.is_source):
                self.listener.value_ends(argument.buffer, argument.storage)
            writes.unmark(argument.storage)

    def _end(
        self,
        op: Op,
        effects: Effects,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: list[Argument],
        tensors: list[Tensor],
        pin: str | None,
        rerunnable: bool,
    ) -> None:
        """Fill in the record of an op that has run, and put it on the tape."""
        tape, written = self.tape, _written(arguments)
        if not all(map(_torch.is_ordinary, tensors)):
            rerunnable = False
            self._pin_all(arguments)
        if not rerunnable:
            pin = pin or f"{effects.name} is not known to repeat"
        for argument in written:
            if argument.buffer.nbytes != argument.storage.nbytes():
                argument.buffer.nbytes = argument.storage.nbytes()
                pin = pin or f"{effects.name} resizes it"
        # Only what an op seen in full has made can be told from the op alone.
        origin = None if pin else len(tape.ops)
        updated = [argument for argument in written if argument.role is not Role.TRACK]
        if written and self._gathering:
            pin = pin or "FSDP gathers it"
        for argument in updated:
            pin = pin or argument.value.pin
        pin = pin or (None if self.recompute else "recompute is off")

        fresh = self._fresh(tensors)
        result_bytes = sum(tensor.untyped_storage().nbytes() for tensor in fresh.values())
        result_bytes += sum(argument.buffer.nbytes for argument in written)
        refs, lacking = self._refs(arguments, result_bytes, bool(fresh or written) and not pin)
        if lacking and not pin:
            pin = lacking if lacking.startswith(DERIVED) else f"{DERIVED} ({lacking})"
        op.shortcut = None if pin else shortcut_for(op.func, args)
        if op.shortcut and op.shortcut.note_of:
            note = op.shortcut.note_of(tensors)
            op.note = Ref(self.listener.hold_note(note.untyped_storage()).index, Layout.of(note), 0)

        first = len(tape.values)
        self._enter(list(fresh.values()), written, origin, pin)
        op.created = tuple(zip(fresh, itertools.count(first)))
        op.written = tuple([(a.value.index, a.buffer.value.index) for a in updated])
        op.refs = (*refs, op.note) if op.note else tuple(refs)
        op.inputs = tuple({ref.value: None for ref in op.refs if ref.value >= 0})
        op.replayable = not pin and bool(fresh or written)
        op.layouts = tuple(map(Layout.of, fresh.values()))
        if rerunnable:
            remaining = iter(refs)
            op.args = tuple([_with_refs(arg, remaining) for arg in args])
            op.kwargs = {name: _with_refs(arg, remaining) for name, arg in kwargs.items()}
            op.settings = settings.current(effects.switches)
        if tensors and op.grad_enabled:
            self._last_result = weakref.ref(tensors[0])
        self.listener.op_ends(op)
        tape.append(op)
        if origin is not None and not lacking:
            self._recorded(op, effects, args, kwargs, arguments, tensors, pin)

    def _recorded(
        self,
        op: Op,
        effects: Effects,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: list[Argument],
        tensors: list[Tensor],
        pin: str | None,
    ) -> None:
        """For subclasses: an op that was seen in full has gone on the tape."""

    def _fresh(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """By its position, the first tensor in each storage that the tape does not know."""
        found: dict[int, tuple[int, Tensor]] = {}
        for position, tensor in enumerate(tensors):
            if _torch.is_ordinary(tensor) and not self.tape.find(
                storage := tensor.untyped_storage()
            ):
                found.setdefault(_torch.address_of(storage), (position, tensor))
        return dict(found.values())

    def _refs(
        self, arguments: list[Argument], result_bytes: int, for_replay: bool
    ) -> tuple[list[Ref], str | None]:
        """A reference for each argument, and the pin of one that a replay would have to lack."""
        refs, lacking = [], None
        for argument in arguments:
            value = argument.value.index
            if argument.role is Role.SHAPE or argument.role is Role.TRACK:
                value = SHAPE_ONLY if argument.role is Role.SHAPE else SCRATCH
            elif argument.value.pin and for_replay and not lacking:
                secured = self.listener.secure(argument, result_bytes)
                value, lacking = (secured.index, None) if secured else (value, argument.value.pin)
            refs.append(_shared_ref(value, argument.layout, int(argument.tensor.storage_offset())))
        return refs, lacking

    def _enter(
        self,
        fresh: list[Tensor],
        written: list[Argument],
        origin: int | None,
        pin: str | None,
    ) -> None:
        """Give an op's results their values."""
        tape, listener = self.tape, self.listener
        for tensor in fresh:
            storage = tensor.untyped_storage()
            buffer = tape.add_buffer(storage, len(tape.ops))
            tape.set_value(buffer, origin, pin)
            if origin is not None:
                _torch.make_copy_on_write(tensor)
            listener.value_made(buffer, storage)
        for argument in written:
            buffer = argument.buffer
            if self._gathering:
                buffer.born = None
                tape.set_value(buffer, None, pin).is_gathered = True
            elif argument.role is Role.TRACK:
                tape.set_value(buffer, None, "it is a running statistic")
            else:
                tape.set_value(buffer, origin if buffer.born is not None else None, pin)
            if buffer.value.op is not None:
                _torch.make_copy_on_write(argument.tensor)
            listener.value_made(buffer, argument.storage)

    def _pin_all(self, arguments: list[Argument]) -> None:
        for argument in arguments:
            self.listener.pin(
                argument.buffer, argument.storage, "a special kind of tensor may share it"
            )

    def _pin_tensor(self, tensor: Tensor, reason: str) -> None:
        if _torch.is_ordinary(tensor) and (buffer := self.tape.find(tensor.untyped_storage())):
            self.listener.pin(buffer, tensor.untyped_storage(), reason)


def _written(arguments: list[Argument]) -> list[Argument]:
    """One argument for each storage that is written to."""
    return list({a.buffer: a for a in arguments if a.role in WRITES}.values())


def _tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return returned_tensors((args, tuple(kwargs.values())))


def _with_refs(arg: Any, refs: Iterator[Ref]) -> Any:
    if isinstance(arg, Tensor):
        return next(refs)
    if not isinstance(arg, list | tuple):
        return arg
    items = [_with_refs(item, refs) for item in arg]
    return items if Ref in map(type, items) else tuple(items)
