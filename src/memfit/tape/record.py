"""The dispatch mode that writes the tape.

An op is replayable only if the tape can vouch for everything that it reads. Whatever might have
been written unseen is pinned: it gets a new value that has no op behind it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.tape import randomness, settings
from memfit.tape.effects import Effects, Role, effects_of
from memfit.tape.frames import handed_to_custom_function
from memfit.tape.layout import Layout
from memfit.tape.replay import returned_tensors
from memfit.tape.tape import Tape
from memfit.tape.values import SCRATCH, SHAPE_ONLY, Buffer, Op, Ref, Value

CUSTOM = "a custom Function or compiled region may write to it"
UNSEEN = "it is written to outside PyTorch's ops"
_CPU = torch.device("cpu")
_shared_ref = functools.lru_cache(maxsize=2**15)(Ref)
_WRITES = (Role.UPDATE, Role.FILL, Role.TRACK)


class Listener(Protocol):
    """Whoever holds tensors on the tape's behalf."""

    def node_made(self, node: Any) -> None:
        """Autograd has made this node for the last op."""

    def op_starts(self, op: Op) -> None: ...

    def op_ends(self, op: Op) -> None: ...

    def value_made(self, buffer: Buffer, storage: UntypedStorage) -> None: ...

    def value_ends(self, buffer: Buffer, storage: UntypedStorage, intact: bool) -> None:
        """A buffer is about to be written to. If not `intact`, that may have happened already."""

    def secure(self, read: Argument, result_bytes: int) -> Value | None:
        """Hold on to a pinned input for replays, or decline. May answer with a copy's value."""


class Argument(NamedTuple):
    tensor: Tensor
    storage: UntypedStorage
    buffer: Buffer
    value: Value
    layout: Layout
    role: Role


class Recorder(_torch.DispatchMode):
    def __init__(self, tape: Tape, listener: Listener, recompute: bool) -> None:
        super().__init__()
        self.tape, self.listener, self.recompute = tape, listener, recompute
        self._last_result: weakref.ref[Tensor] | None = None

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.announce_node()
        effects = effects_of(func)
        hidden = not _torch.in_forward_mode()
        if hidden:
            for tensor in (*handed_to_custom_function(), *_tensors_in(args, kwargs)):
                self._pin_tensor(tensor, CUSTOM)
        if not effects.is_view:
            return self._record(func, effects, args, kwargs, CUSTOM if hidden else None)
        if effects.reshapes_in_place and (buffer := self._known(args[0])):
            buffer.writes += 1
        return func(*args, **kwargs)

    def announce_node(self) -> None:
        """Autograd attaches a node only after the mode has returned, so look one op later."""
        if self._last_result is not None:
            result, self._last_result = self._last_result(), None
            if result is not None and _torch.base_of(result) is None and result.grad_fn:
                self.listener.node_made(result.grad_fn)

    def inspect(self, tensor: Tensor, storage: UntypedStorage) -> Buffer:
        """A tensor's buffer, pinned first if it shows signs of writes that the tape missed."""
        buffer = self.tape.buffer_of(storage)
        # NumPy marks a storage as not resizable when it takes a pointer to it.
        if buffer.value.op is not None and (
            _torch.version_of(tensor) > buffer.writes or not storage.resizable()
        ):
            self._pin(buffer, storage, UNSEEN)
        return buffer

    def _record(
        self,
        func: Any,
        effects: Effects,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        pin: str | None,
    ) -> Any:
        arguments: list[Argument] = []
        if effects.name == "lift_fresh":  # `torch.tensor` shows its finished result
            ordinary = _torch.is_ordinary(args[0])
        else:
            arguments, ordinary = self._arguments(effects, args, kwargs)
        grad_enabled = torch.is_grad_enabled()
        inputs = tuple([(a.value.index, a.layout, a.tensor.requires_grad) for a in arguments])
        op = Op(func, (func, grad_enabled, inputs), grad_enabled=grad_enabled)
        self.listener.op_starts(op)
        written = {a.buffer: a for a in arguments if a.role in _WRITES}
        for buffer, argument in written.items():
            buffer.value.superseded = len(self.tape.ops)
            self.listener.value_ends(buffer, argument.storage, intact=True)

        device = kwargs.get("device") or (arguments[0].layout.device if arguments else _CPU)
        rerunnable = effects.can_rerun and ordinary
        generator = None
        if rerunnable and randomness.draws(effects, args, kwargs):
            generator = effects.argument("generator", args, kwargs)
            generator = generator or randomness.default_generator(device)
            rerunnable = generator is not None
        if generator is None:
            result = func(*args, **kwargs)
        else:
            result, op.generator = randomness.run_recorded(func, effects, args, kwargs, generator)

        tensors = returned_tensors(result)
        if not (ordinary and all(map(_torch.is_ordinary, tensors))):
            rerunnable = False
            for argument in arguments:
                self._pin(
                    argument.buffer, argument.storage, "a special kind of tensor may share it"
                )
        if not rerunnable or not effects.repeats_on(device):
            pin = pin or f"{effects.name} is not known to repeat"
        refs = self._note_results(op, effects, arguments, written, tensors, pin)
        if rerunnable:
            remaining = iter(refs)
            op.args = tuple([_with_refs(arg, remaining) for arg in args])
            op.kwargs = {name: _with_refs(arg, remaining) for name, arg in kwargs.items()}
            op.settings = settings.current(effects.has_backends)
        if tensors and grad_enabled:
            self._last_result = weakref.ref(tensors[0])
        self.listener.op_ends(op)
        self.tape.append(op)
        return result

    def _arguments(
        self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Argument], bool]:
        """The ordinary tensors among the arguments, and whether those are all the tensors."""
        roles = effects.roles_for(args, kwargs)
        arguments, ordinary = [], True
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, arg in places:
            for tensor in arg if isinstance(arg, list | tuple) else (arg,):
                if not isinstance(tensor, Tensor):
                    continue
                if not _torch.is_ordinary(tensor):
                    ordinary = False
                    continue
                role, storage = roles.get(place, Role.READ), tensor.untyped_storage()
                buffer = self.inspect(tensor, storage)
                if buffer.value.is_blank and role not in (Role.FILL, Role.SHAPE):
                    self._pin(buffer, storage, UNSEEN)
                buffer.last_read = len(self.tape.ops)
                layout = Layout.of(tensor)
                arguments.append(Argument(tensor, storage, buffer, buffer.value, layout, role))
        return arguments, ordinary

    def _note_results(
        self,
        op: Op,
        effects: Effects,
        arguments: list[Argument],
        written: dict[Buffer, Argument],
        tensors: list[Tensor],
        pin: str | None,
    ) -> list[Ref]:
        """Give the op's results their values. Returns a reference for each argument."""
        tape, index = self.tape, len(self.tape.ops)
        fresh = []
        for position, tensor in enumerate(tensors):
            if _torch.is_ordinary(tensor) and not tape.find(storage := tensor.untyped_storage()):
                buffer = tape.add_buffer(storage, born=index)
                buffer.writes = _torch.version_of(tensor)
                fresh.append((position, buffer, storage))
        # Only what an op seen in full has made can be told from the op alone.
        origin = None if pin else index
        for buffer, argument in written.items():
            buffer.writes += 1
            if buffer.nbytes != argument.storage.nbytes():
                buffer.nbytes, origin = argument.storage.nbytes(), None
                pin = pin or f"{effects.name} resizes it"
            elif argument.value.pin and argument.role is not Role.TRACK:
                pin = pin or argument.value.pin
        pin = pin or (None if self.recompute else "recompute is off")

        result_bytes = sum(b.nbytes for _, b, _ in fresh) + sum(b.nbytes for b in written)
        refs = []
        for argument in arguments:
            value = argument.value.index
            if argument.role is Role.SHAPE or argument.role is Role.TRACK:
                value = SHAPE_ONLY if argument.role is Role.SHAPE else SCRATCH
            elif argument.value.pin and not pin and (fresh or written):
                secured = self.listener.secure(argument, result_bytes)
                pin = None if secured else "it is made from a pinned tensor that is not kept"
                value = secured.index if secured else value
            refs.append(_shared_ref(value, argument.layout, int(argument.tensor.storage_offset())))

        for position, buffer, storage in fresh:
            tape.set_value(buffer, origin, pin).is_blank = effects.is_blank
            op.created += ((position, buffer.value.index),)
            self.listener.value_made(buffer, storage)
        for buffer, argument in written.items():
            if argument.role is Role.TRACK:
                tape.set_value(buffer, None, "it is a running statistic")
            else:
                tape.set_value(buffer, origin if buffer.born is not None else None, pin)
                op.written += ((argument.value.index, buffer.value.index),)
            self.listener.value_made(buffer, argument.storage)
        op.inputs = tuple({ref.value: None for ref in refs if ref.value >= 0})
        op.replayable = not pin and bool(fresh or written)
        op.layouts = tuple([Layout.of(tensors[position]) for position, _, _ in fresh])
        return refs

    def _known(self, tensor: Tensor) -> Buffer | None:
        return self.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None

    def _pin_tensor(self, tensor: Tensor, reason: str) -> None:
        if buffer := self._known(tensor):
            self._pin(buffer, tensor.untyped_storage(), reason)

    def _pin(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        old = buffer.value
        if old.pin:
            old.op, old.is_blank = None, False
            return
        old.keepable, old.superseded = False, len(self.tape.ops)
        self.listener.value_ends(buffer, storage, intact=False)
        self.tape.set_value(buffer, None, reason)
        self.listener.value_made(buffer, storage)


def _tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return returned_tensors((args, tuple(kwargs.values())))


def _with_refs(arg: Any, refs: Iterator[Ref]) -> Any:
    if isinstance(arg, Tensor):
        return next(refs)
    return [_with_refs(item, refs) for item in arg] if isinstance(arg, list | tuple) else arg
