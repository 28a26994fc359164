"""The recorder's part for kernels from outside ATen: custom ops, and `Function`s as one step.

An ATen op's schema says what it writes. Here that may show only once the kernel has run, and the
step is then recorded as if it had said so. A plan's step has the writes from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import Tensor

from memfit.ops import WRITES, OpInfo, Role, trust
from memfit.ops.scratch import is_floating
from memfit.tape import marks
from memfit.tape.foreign import ForeignRun, Operand, call_foreign_op, generators_in
from memfit.tape.functions import Forward, results_of
from memfit.tape.inside import Inside
from memfit.tape.invocation import Invocation
from memfit.tape.listener import TensorArgument
from memfit.tape.records import OpRecord
from memfit.tape.replay import returned_tensors, unheard
from memfit.tape.rerun import Rerun
from memfit.tape.writes import is_parameter_or_view

if TYPE_CHECKING:
    from memfit.tape.recorder import Recorder

STATISTIC_BYTES = 2**12
EXAMPLE_BYTES = 2**18


class ForeignSteps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._tape, self._listener = recorder, recorder.tape, recorder.listener
        self._with_examples: set[Hashable] = set()
        self.inside: Inside | None = None
        """Set while a `Function` runs that is one step. Its own ops stay off the tape."""

    def record_op(self, invocation: Invocation, must_save: str | None) -> Any:
        run = self._start(invocation, None)
        info, args, kwargs = invocation.info, invocation.args, invocation.kwargs
        run.note_generators(args, kwargs)
        operands, inside = [argument.tensor for argument in invocation.arguments], None
        if run.is_on_trial and operands:
            inside = Inside(self._tape, operands, [], generators_in(args, kwargs))
        result = self._recorder.attempt(invocation, call_foreign_op, info, args, kwargs, inside)
        if inside and (problem := inside.problem()):
            trust.distrust(info.func, problem)
            run.rerun = None
        self._finish(invocation, run, returned_tensors(result), (), must_save)
        return result

    def record_function(
        self, forward: Forward, operands: list[Tensor], ctx: Any, work: Callable[[], Any]
    ) -> Any:
        """All of a `Function`'s `forward`. It is called outside any handler."""
        invocation, inside, run = unheard(self._start_function, forward, operands)
        try:
            self.inside = inside
            output = self._recorder.attempt(invocation, work)
        finally:
            self.inside = None
        if problem := unheard(inside.problem):
            trust.distrust(forward.function, problem)
            run.rerun = None
        results, returned = results_of(output, ctx), returned_tensors(output)
        unheard(self._finish, invocation, run, results, returned, None)
        return output

    def run_inside(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of that `forward`'s own ops."""
        assert self.inside
        if info.is_aten:
            result = info.kernel(*args, **kwargs)
        else:
            result = call_foreign_op(info, args, kwargs)
        self.inside.note(info, args, kwargs, result)
        return result

    def record_finished(
        self,
        call: tuple[OpInfo, tuple[Any, ...], dict[str, Any]],
        results: list[Tensor],
        run: ForeignRun,
        unannounced: list[int],
    ) -> None:
        """For a kernel that the follower has run, and that has not done as the trace has it."""
        invocation = self._recorder.invocation(*call, checks_marks=False)
        invocation.set_roles(run.roles)
        written = [position for position, role in enumerate(run.roles) if role in WRITES]
        self._end(invocation, results, [*written, *unannounced], run.rerun, None)

    def _start_function(
        self, forward: Forward, operands: list[Tensor]
    ) -> tuple[Invocation, Inside, ForeignRun]:
        self._recorder.announce_node()
        self._listener.before_op(forward.info.func)
        args = operands, forward.constants
        invocation = self._recorder.invocation(forward.info, args, {}, checks_marks=True)
        hidden = [] if self._planned(invocation) else forward.hidden_tensors()
        inside = Inside(self._tape, operands, hidden, generators_in(forward.others, {}))
        return invocation, inside, self._start(invocation, forward)

    def _planned(self, invocation: Invocation) -> OpRecord | None:
        """The plan's step, if that is this kernel on the same values."""
        planned = self._listener.planned_step()
        if planned is None or planned.func is not invocation.info.func:
            return None
        values = [argument.value.index for argument in invocation.arguments]
        return planned if values == [value for value, _, _ in planned.call[2]] else None

    def _start(self, invocation: Invocation, forward: Forward | None) -> ForeignRun:
        info, arguments, planned = invocation.info, invocation.arguments, self._planned(invocation)
        if planned and len(planned.roles) == len(arguments):  # one that failed has none
            invocation.set_roles(planned.roles)
        elif forward:
            invocation.set_roles([*map(_first_role, arguments)])
        self._recorder.start(invocation)

        kernel = forward.function if forward else info.func
        can_rerun = info.can_rerun and invocation.are_ordinary and not trust.is_distrusted(kernel)
        if can_rerun and not planned:
            self._note_examples(invocation)
        operands = [Operand(a.tensor, a.role, a.value.op is not None) for a in arguments]
        run = ForeignRun(info, operands, forward, can_rerun, is_known=bool(planned))
        if not self._recorder.must_save:
            run.prepare_trial()
        return run

    def _note_examples(self, invocation: Invocation) -> None:
        """For the first of the steps that are alike, which is the one to be measured."""
        kind = invocation.info.name, *(argument.layout for argument in invocation.arguments)
        if kind in self._with_examples:
            return
        self._with_examples.add(kind)
        for each in invocation.arguments:
            is_small = not each.value.is_source and each.buffer.nbytes <= EXAMPLE_BYTES
            if is_small and not is_floating(each.layout):
                self._tape.examples[each.value.index] = marks.copy_of_storage(each.tensor)

    def _finish(
        self,
        invocation: Invocation,
        run: ForeignRun,
        results: list[Tensor],
        returned: Sequence[Tensor],
        must_save: str | None,
    ) -> None:
        unannounced = run.finish(results, returned)
        run.try_again(invocation.args, invocation.kwargs)
        self._end(invocation, results, unannounced, run.rerun, must_save)

    def _end(
        self,
        invocation: Invocation,
        results: list[Tensor],
        unannounced: list[int],
        rerun: Rerun | None,
        must_save: str | None,
    ) -> None:
        roles = invocation.roles
        for position in unannounced:
            argument, roles[position] = invocation.arguments[position], Role.UPDATE
            argument.value.overwritten_at = len(self._tape.ops)
            # If replays can't do without what it held, they have to find its guard broken.
            is_irreplaceable = bool(argument.value.must_save)
            self._listener.before_write(argument.buffer, argument.storage, is_irreplaceable)
        invocation.set_roles(roles)
        if not invocation.are_ordinary:
            self._recorder.require_saving_all(invocation.arguments)
        if rerun:
            self._tape.reruns.append(rerun)
            invocation.op.rerun = ref(rerun)
        must_save = must_save or invocation.why_not_replayed()
        self._recorder.end(invocation, results, must_save, can_rerun=rerun is not None)


def _first_role(argument: TensorArgument) -> Role:
    """A tiny tensor from outside may be a statistic that a `Function` updates.

    So its replays read a copy from the `Rerun`, and to the tape it is a mere shape.
    """
    is_tiny = bool(argument.value.must_save) and argument.buffer.nbytes <= STATISTIC_BYTES
    is_trained = argument.tensor.requires_grad or is_parameter_or_view(argument.tensor)
    return Role.SHAPE if is_tiny and not is_trained else argument.role
