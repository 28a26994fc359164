"""How a call's ops reach the recorder, and its saved tensors the pack hook.

With the native follower, ops are heard on a dispatch key (`csrc/listener.h`), and only those
that need Python go there. Without it, the recorder is an ordinary dispatch mode. It also becomes
one when compiled code starts, since Dynamo knows how to step around a mode and guards on the keys.
`csrc/listener.h` has one more case, for torch 2.11.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit._torch import dispatcher, saved_hooks
from memfit.ops import op_info
from memfit.runtime import handles
from memfit.runtime.native.delegate import Delegate
from memfit.runtime.native.extension import extension
from memfit.runtime.native.follower import Follower
from memfit.tape.functions import Forward
from memfit.tape.recorder import Recorder


class Listening:
    """For one forward pass."""

    def __init__(
        self,
        recorder: Recorder,
        pack: Callable[[Tensor], Any],
        become_a_mode: Callable[[str], None],
    ) -> None:
        self._recorder = recorder
        self._mode: _torch.DispatchMode = recorder
        self._follower: Follower | None = None
        self._delegate: Delegate | None = None
        self._function_arguments: Any = None
        self.is_in_function = False
        """Whether a `Function` is running as one step."""
        module = extension()
        self._native = module and module.Listener(recorder, pack, become_a_mode)
        recorder.is_a_mode = not module
        self._pack = self._native.pack if module else pack
        self._unpack = module.unpack if module else handles.unpack

    @property
    def is_native(self) -> bool:
        return self._native is not None

    def follow(self, follower: Follower, server: handles.Server) -> None:
        self._follower = follower
        self._delegate = Delegate(follower, self._native, self._recorder)
        self._native.follow(follower.native, self._delegate, server)

    def put_in_front(self, mode: _torch.DispatchMode, first_step: int) -> None:
        """`mode` gets each op first. In a followed call it does so only from that step on."""
        self._mode = mode
        if self._native:
            self._native.put_in_front(mode, first_step)

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            return saved_hooks.call_with_hooks(
                self._pack, self._unpack, functools.partial(self._hear, function)
            )
        finally:
            self._end()  # again, since an interrupt may have struck in the first attempt

    def _hear(self, function: Callable[[], Any]) -> Any:
        try:
            if self._native:
                return self._native.run(function)
            self._mode.__enter__()
            return function()
        finally:
            self._end()

    def _end(self) -> None:
        if self._native:
            self._native.close()
        self._mode.__exit__()
        # The mode in front refers to this object.
        self._mode, self._follower, self._delegate = self._recorder, None, None

    def become_a_mode(self) -> None:
        if self._native:
            self._native.close()
            self._native, self._recorder.is_a_mode = None, True
            dispatcher.leave_listening_key()
            self._mode.enter_as_outermost()

    def announce_node(self) -> None:
        self._recorder.announce_node()

    def captured_arguments(self) -> Any:
        return self._native and (self._function_arguments or self._native.arguments)

    def run_function(
        self, forward: Forward, operands: list[Tensor], ctx: Any, work: Callable[[], Any]
    ) -> Any:
        """Have the follower or the recorder take a `Function`'s `forward` as one step."""
        # A graph that it builds for itself is none of the call's.
        work = functools.partial(saved_hooks.call_without_hooks, self._pack, work)
        try:
            self.is_in_function = True
            if self._native:
                self._function_arguments = self._native.capture_function(operands, forward.switches)
            delegate = (
                self._delegate if self._follower and self._follower.native.is_active else None
            )
            if delegate and (outputs := delegate.follow_function(forward, operands, ctx, work)):
                return outputs[0]
            return self._recorder.foreign.record_function(forward, operands, ctx, work)
        finally:
            self.is_in_function, self._function_arguments = False, None

    # For the mode in front

    def owns_hooks(self) -> bool:
        """Whether what autograd saves now comes to this call."""
        return saved_hooks.is_innermost(self._pack)

    def pass_on(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Have the recorder or the follower take an op.

        It goes by way of the listener, which captures its arguments for the follower. On torch 2.11
        the listener has not yet heard an op that the handler of a tensor subclass runs.
        """
        is_followed = self._follower and self._follower.native.is_active
        if is_followed or (self._native and not types and not op_info(func).is_view):
            return self._native.pass_on(functools.partial(func, *args, **kwargs))
        return self._recorder.__torch_dispatch__(func, types, args, kwargs)

    def hearing(self, function: Callable[[], Any]) -> Any:
        """Have the ops of a handler's own work recorded too."""
        if self._native:
            return self._native.hearing(function)
        with self._recorder:
            return function()

    def show_views(self) -> None:
        """From now on. Until then, native code runs them without asking."""
        if self._native:
            self._native.front_sees_views = True
