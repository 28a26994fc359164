"""Noting which Python functions run while a model is traced."""

from __future__ import annotations

import contextlib
import io
import logging
import queue
import socket
import sys
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from memfit import _torch
from memfit.python_state.origins import Origin, origin_of_file
from memfit.python_state.snapshot import Snapshot, tensors_in

Code = dict[CodeType, dict[str, Any]]
"""Each with the globals that it ran in."""
_IMPORTING = vars(sys.modules["importlib._bootstrap"])
_CHANNELS = io.IOBase, queue.SimpleQueue, socket.socket


class ReachesOut(BaseException):
    """Stops code that is about to do what can't be undone. No `except Exception` may catch it."""


class CodeWatcher:
    """Tells a snapshot of each function before it first runs on this thread."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._met: set[int] = set()
        self._kept: list[CodeType] = []
        """So that no other code gets an address in `_met`."""
        self._is_sealed = False
        self._aside: FrameType | None = None
        """A running import or call of a logger. What that runs is no part of the forward pass."""
        self._spoiled_caches: set[Any] = set()
        self.code: Code = {}

    @contextlib.contextmanager
    def watching(self, sealed: bool = False) -> Iterator[None]:
        """While `sealed`, printing, logging, writing and reading the clock raise `ReachesOut`."""
        before = self._is_sealed
        self._is_sealed = sealed
        try:
            with _profiling(self._on_event):
                yield
        finally:
            self._is_sealed = before

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _profiling(None)

    def clear_spoiled_caches(self) -> None:
        """A `functools.lru_cache` would hand the trace's fake tensors to later callers."""
        for cached in self._spoiled_caches:
            cached.cache_clear()

    @_torch.never_compiled
    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._aside is not None:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif event == "call":
            if frame.f_globals is vars(logging) or frame.f_globals is _IMPORTING:
                if self._is_sealed and _is_logging(frame):
                    raise ReachesOut
                self._aside = frame
            elif id(frame.f_code) not in self._met:
                self._meet(frame)
        elif event == "return":
            caches = self._snapshot.caches
            if caches and (cached := caches.get(id(frame.f_code))) and tensors_in(arg):
                self._spoiled_caches.add(cached)
        elif self._is_sealed and event == "c_call" and _is_model_code(frame):
            owner = getattr(arg, "__self__", None)
            if arg in (print, open) or owner is time or isinstance(owner, _CHANNELS):
                raise ReachesOut

    def _meet(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        self._met.add(id(code))
        self._kept.append(code)
        # Code that belongs to no module, such as Dynamo's guards, is that of whoever has run it.
        while "__name__" not in frame.f_globals and frame.f_back:
            frame = frame.f_back
        if origin_of_file(frame.f_code.co_filename) is not Origin.TRACER:
            self.code[code] = namespace
            self._snapshot.enter(code, namespace)


@contextlib.contextmanager
def _profiling(function: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before)


def _is_model_code(frame: FrameType | None) -> bool:
    return frame is not None and origin_of_file(frame.f_code.co_filename).is_model_code


def _is_logging(frame: FrameType) -> bool:
    return frame.f_globals is vars(logging) and _is_model_code(frame.f_back)
