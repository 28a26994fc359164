"""The recorder for a call that is expected to run the ops of an earlier one.

An op that matches its precedent goes on the tape as the very record that the earlier call made.
Any other op is recorded in full, so the tape is as true as ever.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit.tape.effects import Effects
from memfit.tape.frames import hides_its_work
from memfit.tape.listener import Argument
from memfit.tape.precedent import Precedent, Read, Signature
from memfit.tape.record import WRITES, Recorder
from memfit.tape.replay import returned_tensors
from memfit.tape.values import Op


class Repeater(Recorder):
    _announcer: Precedent | None = None
    """A new precedent, until it is known whether its node is of any use."""

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._last_result is not None:
            is_of_use = self.announce_node()
            if self._announcer:
                self._announcer.announces, self._announcer = is_of_use, None
        precedents = self.listener.precedents
        precedent = precedents.get(len(self.tape.ops)) if precedents else None
        if precedent and precedent.op.func is func and not hides_its_work():
            arguments = self._recognized(precedent, args, kwargs)
            if arguments is not None:
                return self._repeat(precedent, arguments, args, kwargs)
        return self._dispatch(func, args, kwargs)

    def _recognized(
        self, precedent: Precedent, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Argument] | None:
        tensors = precedent.tensors_of(args, kwargs)
        if tensors is None:
            return None
        arguments, now = [], len(self.tape.ops)
        for tensor, (index, pin, layout, role) in zip(tensors, precedent.reads):  # noqa: B905
            storage = tensor.untyped_storage()
            buffer = self.inspect(tensor, storage)
            value = buffer.value
            if value.index != index or value.pin != pin:
                return None
            buffer.last_read = now
            arguments.append(Argument(tensor, storage, buffer, value, layout, role))
        return arguments

    def _repeat(
        self,
        precedent: Precedent,
        arguments: list[Argument],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        op, effects = precedent.op, precedent.effects
        written = [arguments[place] for place in precedent.writes] if precedent.writes else []
        self._start(op, written)
        result = self._run(op, effects, args, kwargs, arguments)
        tensors = [result] if type(result) is Tensor else returned_tensors(result)
        if not self._ends_alike(precedent, arguments, written, tensors):
            op = Op(op.func, op.call, grad_enabled=op.grad_enabled)
            self._end(op, effects, args, kwargs, arguments, tensors, None, rerunnable=True)
            return result
        fresh = [tensors[position] for position, _ in op.created]
        self._enter(fresh, written, len(self.tape.ops), precedent.pin)
        if precedent.announces:
            self._last_result = weakref.ref(tensors[0])
        self.tape.append(op)
        return result

    def _ends_alike(
        self,
        precedent: Precedent,
        arguments: list[Argument],
        written: list[Argument],
        tensors: list[Tensor],
    ) -> bool:
        """Whether the results are as they were, and the same arguments could be secured."""
        if _torch.facts_of(tensors) != precedent.results:
            return False
        op, tape, listener = precedent.op, self.tape, self.listener
        for position, nbytes in precedent.made:
            storage = tensors[position].untyped_storage()
            if storage.nbytes() != nbytes or tape.find(storage):
                return False
        for argument in written:
            if argument.storage.nbytes() != argument.buffer.nbytes:
                return False
        for place, index in precedent.secured:
            value = listener.secure(arguments[place], precedent.result_bytes)
            if value is None or value.index != index:
                return False
        if len(tape.values) != precedent.first_value:
            return False
        if op.shortcut and op.shortcut.note_of:
            listener.hold_note(op.shortcut.note_of(tensors).untyped_storage())
        return True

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
        precedents, values = self.listener.precedents, self.tape.values
        # A random op has its own generator state, and whether an op races depends on settings.
        if precedents is None or effects.may_race or op.generator or not (tensors and op.outputs):
            return
        places = {a.buffer: place for place, a in enumerate(arguments) if a.role in WRITES}
        made = tuple((position, values[value].nbytes) for position, value in op.created)
        secured = [
            (place, ref.value)
            for place, (argument, ref) in enumerate(zip(arguments, op.refs, strict=False))
            if argument.value.pin and ref.value >= 0 and not pin
        ]
        precedents[len(self.tape.ops) - 1] = precedent = Precedent(
            op,
            effects,
            Signature(args, kwargs),
            reads=tuple(Read(a.value.index, a.value.pin, a.layout, a.role) for a in arguments),
            writes=tuple(places.values()),
            secured=tuple(secured),
            results=_torch.facts_of(tensors),
            made=made,
            result_bytes=sum(size for _, size in made) + sum(buffer.nbytes for buffer in places),
            first_value=len(values) - len(made) - len(places) - bool(op.note),
            pin=pin,
            announces=op.grad_enabled,
        )
        self._announcer = precedent if op.grad_enabled else None
