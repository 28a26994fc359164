"""Other threads: one that has no profiler and no modes on, and the one that runs backward."""

from __future__ import annotations

import atexit
import functools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

import torch

from memfit import _torch
from memfit.device.backends import HOST, backend_of

Result = TypeVar("Result")
Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Worker:
    """One more thread. `ThreadPoolExecutor` refuses all work once the main thread has ended."""

    def __init__(self) -> None:
        self._jobs: Jobs = queue.SimpleQueue()
        self._thread = threading.Thread(None, _serve, "memfit", [self._jobs], daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def run(self, work: Callable[[], Result]) -> Result:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Result] = Future()
        self._jobs.put((future, work))
        try:
            return future.result()
        finally:
            del future  # an error's traceback would hold it, and it the error


def _serve(jobs: Jobs) -> None:
    """No method, since a thread that is never started would keep its worker in a cycle."""
    torch.get_num_threads()  # a thread takes up torch's thread count when it first asks
    while job := jobs.get():
        try:
            job[0].set_result(job[1]())
        except BaseException as error:
            job[0].set_exception(error)
        del job


def on_a_fresh_thread(work: Callable[[], Result], devices: Iterable[torch.device] = ()) -> Result:
    """With this thread's grad mode, and its autocast and streams for these devices."""
    accelerators = {device for device in devices if not backend_of(device).is_host}
    streams = [torch.accelerator.current_stream(device) for device in accelerators]
    kinds = {HOST.type, *(device.type for device in accelerators)}
    casts = {
        kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
    }
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_the_same_modes() -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for stream in streams:
                stack.enter_context(stream)
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return work()

    with Worker() as worker:
        return worker.run(in_the_same_modes)


def wait_for_autograd(device: torch.device) -> None:
    """An accelerator's backward thread lets go of a pass's tensors only after it has returned.

    It takes its tasks in order, so it is done with them once a later, empty pass is through.
    """
    if backend_of(device).is_host:
        return
    with _torch.without_dispatch_modes(), torch.inference_mode(False):
        _torch.run_empty_backward(device)


@functools.cache
def wait_for_autograd_at_exit(device: torch.device) -> None:
    """A thread that lets go of a Python object while the interpreter ends aborts the process."""

    def wait() -> None:
        with suppress(RuntimeError):  # the device is lost, or this is a forked child
            wait_for_autograd(device)

    atexit.register(wait)
