"""The dispatch mode of a call that starts on the fast path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memfit import _torch
from memfit.ops import kinds, op_info
from memfit.runtime.fast_path.guards import guards_for
from memfit.runtime.fast_path.restore import leave_fast_path
from memfit.runtime.frame import CallFrame
from memfit.tape.generated import MISS
from memfit.tape.listener import Listener
from memfit.tape.recorder import Recorder, run_view
from memfit.utils.collector import without_collecting

_NONE: Any = {}


class FastRecorder(Recorder):
    def __init__(self, frame: CallFrame, listener: Listener, recompute: bool) -> None:
        super().__init__(frame.tape, listener, recompute)
        self._frame, template = frame, frame.fast_call.template
        template.guards = template.guards or without_collecting(guards_for, template)
        self._funcs, self._guards = template.funcs, template.guards
        self._template = template
        self._views: dict[int, Callable[..., Any]] = template.views

    def _view_for(self, func: Any) -> Callable[..., Any] | None:
        info = op_info(func)
        if not info.is_view or info.name in kinds.LAZY_VIEWS:
            return None
        reinterprets = info.name in kinds.REINTERPRETING_VIEWS or func is torch.ops.aten.view.dtype
        if reinterprets and not self._template.reinterprets:  # so its guards don't look at dtypes
            return None
        careful = lambda *args, **kwargs: run_view(info, args, kwargs)  # noqa: E731
        return self._views.setdefault(
            id(func), careful if self._template.loses_marks else info.kernel
        )

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = _NONE
    ) -> Any:
        if (call := self._frame.fast_call) is None:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func is self._funcs[call.index] and not types:
            try:
                if (result := self._guards[call.index](call, args, kwargs)) is not MISS:
                    return result
            except Exception as error:
                leave_fast_path(self._frame)
                if not self.may_retry(error, op_info(func), args, kwargs, ()):
                    raise
        elif view := self._views.get(id(func)) or self._view_for(func):
            return view(*args, **kwargs)
        leave_fast_path(self._frame)
        if call.unfinished:
            result, generator = call.unfinished.pop(), call.generators.get(call.index)
            return self.end_in_full(op_info(func), args, kwargs, result, generator, False)
        return super().__torch_dispatch__(func, types, args, kwargs)
