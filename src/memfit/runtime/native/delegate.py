"""Running the one step that the follower hands to Python.

C++ has confirmed the step's operands, and goes on with the next step. Here only the kernel runs, in
the way that the recorder would run it:

    a random op              its generator's state is noted first
    a custom op or Function  what its replay will need is noted: see `tape/foreign.py`
    an op at other sizes     it may not be fit for its shortcut, or could not be run again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Generator, Tensor

from memfit import _torch
from memfit._torch import dispatcher
from memfit.ops import WRITES, OpInfo, op_info, trust
from memfit.ops.shortcuts import shortcut_for
from memfit.runtime.native.follower import Follower
from memfit.tape import randomness
from memfit.tape.foreign import ForeignRun, Operand, call_foreign_op
from memfit.tape.functions import Forward, results_of
from memfit.tape.recorder import Recorder
from memfit.tape.records import OpRecord
from memfit.tape.replay import returned_tensors, unheard


class Delegate(_torch.DispatchMode):
    def __init__(self, follower: Follower, listener: Any, recorder: Recorder) -> None:
        """`listener` is the native one."""
        super().__init__()
        self._follower, self._listener, self._recorder = follower, listener, recorder

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        follower, info, kwargs = self._follower, op_info(func), kwargs or {}
        index = follower.native.steps_done
        step = follower.trace.steps[index]
        if step.replayable and not _has_same_shortcut(step, args):
            follower.deoptimize("an op's shortcut does not suit its sizes")
            return self._recorder.__torch_dispatch__(func, types, args, kwargs)
        if step.rerun and trust.is_distrusted(func):
            follower.deoptimize("a custom op has lost its trust")
            return self._recorder.__torch_dispatch__(func, types, args, kwargs)
        if not info.is_aten:
            return self._run_custom_op(info, args, kwargs)
        try:
            result, generator = _run(step, info, args, kwargs)
        except Exception:
            follower.deoptimize("an op has failed")
            if any(role in WRITES for role in step.roles):
                raise
            # The recorder may find room for it.
            return self._recorder.__torch_dispatch__(func, types, args, kwargs)
        if generator is not None:
            follower.generators[index] = generator
        if surprise := self._listener.finish_step(returned_tensors(result)):
            follower.deoptimize(surprise)
            self._recorder.record_finished(info, args, kwargs, result, generator)
        return result

    def _run_custom_op(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._start(info, returned_tensors([*args, *kwargs.values()]), None)
        run.note_generators(args, kwargs)
        result = self._attempt(call_foreign_op, info, args, kwargs)
        self._finish(info, args, kwargs, run, returned_tensors(result), ())
        return result

    def follow_function(
        self, forward: Forward, operands: list[Tensor], ctx: Any, work: Callable[[], Any]
    ) -> list[Any]:
        """Its output in a list. That is empty if the step is not the trace's, and has not run."""
        outputs = []

        def confirmed() -> None:
            run = unheard(self._start, forward.info, operands, forward)
            with dispatcher.without_listening():
                outputs.append(output := self._attempt(work))
            results, args = results_of(output, ctx), (operands, forward.constants)
            unheard(self._finish, forward.info, args, {}, run, results, returned_tensors(output))

        if surprise := self._listener.follow_function(operands, forward.switches, confirmed):
            self._follower.deoptimize(surprise)
        return outputs

    def _start(self, info: OpInfo, tensors: list[Tensor], forward: Forward | None) -> ForeignRun:
        trace = self._follower.trace
        step = trace.steps[self._follower.native.steps_done]
        reads = zip(filter(_torch.is_ordinary, tensors), step.roles, step.call[2], strict=True)
        operands = [
            Operand(t, role, trace.values[v].op is not None) for t, role, (v, _, _) in reads
        ]
        return ForeignRun(info, operands, forward, step.args is not None, is_known=True)

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:
            self._follower.deoptimize("an op has failed")
            raise

    def _finish(
        self,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: ForeignRun,
        results: list[Tensor],
        returned: Sequence[Tensor],
    ) -> None:
        follower, index = self._follower, self._follower.native.steps_done
        unannounced = run.finish(results, returned)
        if unannounced or not follower.native.is_active:
            surprise = "a kernel has written to another operand"
        else:
            surprise = self._listener.finish_step(results)
        if surprise:
            follower.deoptimize(surprise)
            follower.state.abandon_plan()  # what it has kept may be overwritten by now
            self._recorder.foreign.record_finished((info, args, kwargs), results, run, unannounced)
        elif run.rerun:
            follower.reruns[index] = run.rerun
            follower.state.tape.reruns.append(run.rerun)


def _run(
    step: OpRecord, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Generator | None]:
    if step.generator is None:
        return info.kernel(*args, **kwargs), None
    generator = randomness.generator_for(info, args, kwargs, step.generator.device)
    assert generator is not None
    return randomness.run_recorded(info, args, kwargs, generator)


def _has_same_shortcut(step: OpRecord, args: tuple[Any, ...]) -> bool:
    # Batch norm's note has one number for each channel.
    has_same_note = not step.note or args[0].size(1) == step.note.layout.size[1]
    return has_same_note and shortcut_for(step.func, args) is step.shortcut
