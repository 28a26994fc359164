"""One run of a kernel from outside ATen: a custom op, or a `Function` that goes as one step.

Such a kernel usually takes a writable pointer to all that it is given, so a lost mark proves
nothing. And it may write without saying so, as Liger's RoPE does. An operand counts as written if

    the op's schema says so, or the trace does,
    a `Function` returns it, or
    its bytes have changed.

The others get their marks back. On an accelerator comparing bytes makes the host wait, so calls
with a plan go by what the first has found.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import kernels
from memfit.device import HOST, backend_of
from memfit.layout import Layout
from memfit.ops import WRITES, OpInfo, Role, settings, trust
from memfit.ops.context_snapshot import ContextSnapshot
from memfit.ops.random_state import RandomState
from memfit.tape import marks
from memfit.tape.functions import Forward
from memfit.tape.inside import Inside
from memfit.tape.replay import replaying, returned_tensors
from memfit.tape.rerun import OTHER_BITS, Rerun
from memfit.tape.writes import WriteGuard, is_parameter_or_view

_tried = weakref.WeakKeyDictionary[Any, set[int]]()
"""For each kernel, the orders of size at which it has repeated itself."""


class Operand(NamedTuple):
    tensor: Tensor
    role: Role
    """`SHAPE` for one of which the `Rerun` is to keep a copy."""
    is_vouched_for: bool
    """Whether the tape knows what it holds."""


class ForeignRun:
    """Make it just before the kernel runs, and call `finish` just after."""

    def __init__(
        self,
        info: OpInfo,
        operands: Sequence[Operand],
        forward: Forward | None,
        can_rerun: bool,
        is_known: bool,
    ) -> None:
        """`is_known` says that the roles are a trace's, and so include the undeclared writes."""
        self._info, self._operands = info, operands
        self.roles = [operand.role for operand in operands]
        self._trial: list[Tensor] | None = None
        self._is_known = is_known
        self._collectives = 0 if is_known else kernels.collectives_so_far()
        self.rerun = self._new_rerun(forward) if can_rerun else None
        self._guards: dict[int, WriteGuard] = {}
        self._marked: list[Tensor] = []
        for position, (tensor, role, is_vouched_for) in enumerate(operands):
            if role is Role.SHAPE and self.rerun:
                self.rerun.copies[position] = tensor.detach().clone()
            if role in WRITES or role is Role.SHAPE:
                continue
            is_queued = backend_of(tensor.device).is_asynchronous
            if is_known:
                is_compared = is_vouched_for and not (is_queued or info.is_listed)
            else:
                is_compared = is_vouched_for or can_rerun
            was_marked = marks.is_marked(tensor)
            if is_compared:
                self._guards[position] = WriteGuard(tensor, trusts_mark=False)
            if was_marked and (is_compared or is_queued or info.is_listed):
                self._marked.append(tensor)
        # A marked storage can't be written first in a parallel loop.
        for tensor, _, _ in operands:
            tensor.untyped_storage().data_ptr()

    def _new_rerun(self, forward: Forward | None) -> Rerun:
        tensors = [operand.tensor for operand in self._operands]
        random = RandomState({t.device for t in tensors}, in_python=not self._info.is_listed)
        if forward:
            return Rerun(forward.function, random, forward.context, forward)
        if not (kinds := _autocast_types(self._info, tensors)):
            return Rerun(self._info.func, random, None, None)
        with kernels.at_entry_to_the_dispatcher():
            rerun = Rerun(self._info.func, random, ContextSnapshot(tensors), None)
        rerun.autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        return rerun

    def note_generators(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a custom op."""
        if self.rerun:
            self.rerun.generators = [each.clone_state() for each in generators_in(args, kwargs)]

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def prepare_trial(self) -> None:
        """A kernel is run twice at first, if its word does not promise the same bits.

        One that adds atomically does no harm under `checkpoint`, and a custom op need not say that
        it does. Their results are then kept, where a replay in backward could only raise.
        """
        rerun = self.rerun
        if not rerun or self._is_known or self._info.is_listed:
            return
        if rerun.forward and trust.is_vouched_for(rerun.kernel):
            return
        if self._order_of_size() not in _tried.get(rerun.kernel, ()):
            copy = _copy_unless_weight if rerun.forward else _torch.detached
            self._trial = [copy(operand.tensor) for operand in self._operands]

    def _order_of_size(self) -> int:
        return sum(operand.tensor.numel() for operand in self._operands).bit_length() // 2

    def try_again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """After `finish`, if a trial has been prepared."""
        rerun, operands, self._trial = self.rerun, self._trial, None
        if rerun is None or operands is None:
            return

        def repeats() -> bool:
            marked = [(each.tensor, marks.is_marked(each.tensor)) for each in self._operands]
            _torch.set_grad_enabled(is_grad_enabled)
            results = rerun.run([operands], {}) if rerun.forward else rerun.run(args, kwargs)
            marks.restore_marks(marked)
            return rerun.repeats(results, may_wait=True)

        is_grad_enabled = torch.is_grad_enabled()
        # A second run would write once more to what is not a copy.
        is_safe = all(
            operands[at].untyped_storage() is not self._storage(at) for at in rerun.written
        )
        if is_safe and replaying(repeats):
            _tried.setdefault(rerun.kernel, set()).add(self._order_of_size())
        else:
            trust.distrust(rerun.kernel, OTHER_BITS if is_safe else "it writes to its input")
            self.rerun = None

    def _storage(self, position: int) -> Any:
        return self._operands[position].tensor.untyped_storage()

    def finish(self, results: list[Tensor], returned: Sequence[Tensor] = ()) -> list[int]:
        """The positions of the operands that it has written to unannounced.

        `returned` are the outputs of a `Function`.
        """
        operands = self._operands
        storages = [operand.tensor.untyped_storage() for operand in operands]
        outputs = {each.untyped_storage() for each in returned if _torch.is_ordinary(each)}
        changed = {storages[at] for at, guard in self._guards.items() if guard.is_broken()}
        # Its first data may have hidden a write, as zeros do a rotation.
        changed |= outputs & {e.tensor.untyped_storage() for e in operands if e.is_vouched_for}
        announced = {e.tensor.untyped_storage() for e in operands if e.role in WRITES}
        written = changed | announced
        for storage in written:
            marks.unmark(storage)
        for tensor in self._marked:
            if tensor.untyped_storage() not in written:
                marks.restore_mark(tensor)

        if self.rerun and not self._is_known and self._collectives != kernels.collectives_so_far():
            trust.distrust(self.rerun.kernel, "it runs a collective")
            self.rerun = None
        if self.rerun:
            self.rerun.random.after_call()
            copies = () if self._is_known else self.rerun.copies.items()
            is_same = all(torch.equal(copy, operands[at].tensor) for at, copy in copies)
            self.rerun.updates_a_statistic = not is_same
            self.rerun.written = [at for at, storage in enumerate(storages) if storage in written]
            self._note_results(self.rerun, results, set(storages) - written)
        return [at for at, storage in enumerate(storages) if storage in changed - announced]

    def _note_results(self, rerun: Rerun, results: list[Tensor], read: Collection[Any]) -> None:
        is_queued = any(backend_of(tensor.device).is_asynchronous for tensor in results)
        # A failed assertion on the device ends the process. That is too much for an op that has
        # torch's word, and that adds atomically only now and then.
        is_exempt = is_queued and not rerun.forward and self._is_known
        if self._info.is_listed or is_exempt or not all(map(_torch.is_ordinary, results)):
            return
        results = [*results, *(self._operands[position].tensor for position in rerun.written)]
        made = [at for at, tensor in enumerate(results) if tensor.untyped_storage() not in read]
        rerun.note_results(results, made)


def _copy_unless_weight(tensor: Tensor) -> Tensor:
    if is_parameter_or_view(tensor):
        return tensor
    return Layout.of(tensor).view(marks.copy_of_storage(tensor), int(tensor.storage_offset()))


def generators_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Generator]:
    return [arg for arg in (*args, *kwargs.values()) if type(arg) is torch.Generator]


def call_foreign_op(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], inside: Inside | None = None
) -> Any:
    """From a mode's handler, where autocast is off. The ops inside the kernel must still get it."""
    tensors = returned_tensors([*args, *kwargs.values()])
    device_types = _autocast_types(info, tensors) if tensors else []

    def run(undo: settings.Undo) -> Any:
        for device_type in device_types:
            undo.append(functools.partial(torch.set_autocast_enabled, device_type, False))
            torch.set_autocast_enabled(device_type, True)
        if inside is None:
            return info.kernel(*args, **kwargs)
        undo.append(inside.__exit__)
        inside.__enter__()
        return kernels.call_below_modes(info.func, tensors, args, kwargs)

    return settings.with_undo(run) if device_types or inside else info.kernel(*args, **kwargs)


def _autocast_types(info: OpInfo, tensors: Sequence[Tensor]) -> list[str]:
    """The kinds of device for which a custom op's kernel would run under autocast."""
    if _torch.schema_of(info.func) is None:  # an op such as `cond` is dispatched in Python
        return []
    with kernels.at_entry_to_the_dispatcher():
        if not _torch.autocast_is_enabled():
            return []
        kinds = filter(
            torch.amp.is_autocast_available, {HOST.type, *(t.device.type for t in tensors)}
        )
        enabled = [kind for kind in kinds if torch.is_autocast_enabled(kind)]
    return [kind for kind in enabled if not kernels.has_autocast_rule(info.func, kind)]
