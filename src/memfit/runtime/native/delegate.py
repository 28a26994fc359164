"""Running the one step that the follower hands to Python.

C++ has confirmed the step's operands, and goes on with the next step. Here only the kernel runs, in
the way that the recorder would run it:

    a random op              its generator's state is noted first
    an op outside ATen       its inputs are compared, for writes that it does not declare
    an op at other sizes     it may not be fit for its shortcut, or could not be run again
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Generator

from memfit import _torch
from memfit.ops import WRITES, OpInfo, op_info
from memfit.ops.shortcuts import shortcut_for
from memfit.runtime.native.follower import Follower
from memfit.tape import randomness
from memfit.tape.foreign import run_foreign
from memfit.tape.recorder import Recorder
from memfit.tape.records import OpRecord
from memfit.tape.replay import returned_tensors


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
        try:
            result, generator = self._run(step, info, args, kwargs)
        except Exception:
            follower.deoptimize("an op has failed")
            if not info.is_aten or any(role in WRITES for role in step.roles):
                raise
            # The recorder may find room for it.
            return self._recorder.__torch_dispatch__(func, types, args, kwargs)
        if generator is not None:
            follower.generators[index] = generator
        if surprise := self._listener.finish_step(returned_tensors(result)):
            follower.deoptimize(surprise)
            self._recorder.record_finished(info, args, kwargs, result, generator)
        return result

    def _run(
        self, step: OpRecord, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Generator | None]:
        if step.generator is not None:
            generator = randomness.generator_for(info, args, kwargs, step.generator.device)
            assert generator is not None
            return randomness.run_recorded(info, args, kwargs, generator)
        run = functools.partial(info.kernel, *args, **kwargs)
        if info.is_aten:
            return run(), None
        tensors = filter(_torch.is_ordinary, returned_tensors([*args, *kwargs.values()]))
        values = (self._follower.trace.values[value] for value, _, _ in step.call[2])
        inputs = [(t, value.op is not None) for t, value in zip(tensors, values, strict=True)]
        return run_foreign(info.name, run, inputs, has_plan=True), None


def _has_same_shortcut(step: OpRecord, args: tuple[Any, ...]) -> bool:
    # Batch norm's note has one number for each channel.
    has_same_note = not step.note or args[0].size(1) == step.note.layout.size[1]
    return has_same_note and shortcut_for(step.func, args) is step.shortcut
