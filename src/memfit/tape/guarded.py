"""The recorder for a call that is expected to run the ops of an earlier one.

Recording an op in full is slow, and a training loop runs the same ops each step. So the second call
leaves an `OpGuard` for each op. From then on, an op that passes its guard goes on the tape as the
very record that the earlier call made, in about half the time:

    step 1    mm is recorded in full, and there is no plan yet
    step 2    mm is recorded in full, and leaves a guard
    step 3    mm passes the guard; with other strides or settings it would be recorded in full
"""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit.ops import WRITES
from memfit.ops.replayable import may_race
from memfit.tape.call_stack import hides_its_work
from memfit.tape.listener import TensorArgument
from memfit.tape.op_guard import OpGuard, Signature
from memfit.tape.recorder import Invocation, Recorder
from memfit.tape.records import OpRecord
from memfit.tape.replay import returned_tensors


class GuardedRecorder(Recorder):
    _newest: OpGuard | None = None
    """Until it is known whether the listener has any use for its op's node."""

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if get_ident() != self._thread:
            self._note_thread()
        if self._last_result is not None:
            is_of_use = self.announce_node()
            if self._newest:
                self._newest.announces, self._newest = is_of_use, None
        guards = self.listener.op_guards()
        guard = guards.get(len(self.tape.ops)) if guards else None
        is_expected = guard and guard.op.func is func and not hides_its_work()
        if guard and is_expected and (invocation := self._check(guard, args, kwargs)):
            return self._repeat(guard, invocation)
        return self._dispatch(func, args, kwargs)

    def _check(self, guard: OpGuard, args: tuple[Any, ...], kwargs: Any) -> Invocation | None:
        tensors, arguments = guard.tensors_of(args, kwargs), []
        if tensors is None:
            return None
        for tensor, (index, must_save, layout, role) in zip(tensors, guard.reads):  # noqa: B905
            storage = tensor.untyped_storage()
            buffer = self._buffer_of(tensor, storage)
            value = buffer.value
            if value.index != index or value.must_save != must_save:
                return None
            arguments.append(TensorArgument(tensor, storage, buffer, value, layout, role))
        written = [arguments[place] for place in guard.writes] if guard.writes else []
        return Invocation(guard.op, guard.info, args, kwargs, arguments, written)

    def _repeat(self, guard: OpGuard, invocation: Invocation) -> Any:
        op = guard.op
        self._start(invocation)
        result = self._run(invocation)
        results = [result] if type(result) is Tensor else returned_tensors(result)
        if not self._ends_alike(guard, invocation, results):
            invocation.op = OpRecord(op.func, op.call, grad_enabled=op.grad_enabled)
            self._end(invocation, results, None, can_rerun=True)
            return result
        fresh = [results[position] for position, _ in op.created]
        self._add_values(fresh, invocation.written, len(self.tape.ops), guard.must_save)
        if guard.announces:
            self._last_result = weakref.ref(results[0])
        self.tape.append(op)
        return result

    def _ends_alike(self, guard: OpGuard, invocation: Invocation, results: list[Tensor]) -> bool:
        """Whether the results are as they were, and the same arguments could be held."""
        if _torch.facts_of(results) != guard.results:
            return False
        op, tape, listener = guard.op, self.tape, self.listener
        for position, nbytes in guard.made:
            storage = results[position].untyped_storage()
            if storage.nbytes() != nbytes or tape.find(storage):
                return False
        for argument in invocation.written:
            if argument.storage.nbytes() != argument.buffer.nbytes:
                return False
        for place, index in guard.held:
            value = listener.hold_for_replay(invocation.arguments[place], guard.result_bytes)
            if value is None or value.index != index:
                return False
        if len(tape.values) != guard.first_value:
            return False
        if op.shortcut and op.shortcut.note_of:
            listener.hold_copy(op.shortcut.note_of(results).untyped_storage())
        return True

    def _on_recorded(
        self, invocation: Invocation, results: list[Tensor], must_save: str | None
    ) -> None:
        op, info, arguments = invocation.op, invocation.info, invocation.arguments
        guards, values = self.listener.op_guards(), self.tape.values
        # A random op has its own generator state, and whether an op races depends on settings.
        if guards is None or op.generator or not (results and op.outputs):
            return
        if may_race(info, invocation.args, invocation.kwargs, results[0].device):
            return
        places = {a.buffer: place for place, a in enumerate(arguments) if a.role in WRITES}
        made = tuple((position, values[value].nbytes) for position, value in op.created)
        held = [
            (place, ref.value)
            for place, (argument, ref) in enumerate(zip(arguments, op.refs, strict=False))
            if argument.value.must_save and ref.value >= 0 and not must_save
        ]
        guards[len(self.tape.ops) - 1] = guard = OpGuard(
            op,
            info,
            Signature(invocation.args, invocation.kwargs),
            reads=tuple((a.value.index, a.value.must_save, a.layout, a.role) for a in arguments),
            writes=tuple(places.values()),
            held=tuple(held),
            results=_torch.facts_of(results),
            made=made,
            result_bytes=sum(size for _, size in made) + sum(buffer.nbytes for buffer in places),
            first_value=len(values) - len(made) - len(places) - bool(op.note),
            must_save=must_save,
            announces=op.grad_enabled,
        )
        self._newest = guard if op.grad_enabled else None
