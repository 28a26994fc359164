"""The time and the memory of one kernel, run alone.

Kernels run on a thread of their own. It has none of the caller's modes, hooks or autocast state,
and its profiler does not disturb one that the caller has running.
"""

from __future__ import annotations

import statistics
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch

from memfit import _torch
from memfit.measure.peak import seconds

Result = TypeVar("Result")
CACHE_SIZE = 20_000
LONG_SECONDS = 0.004
"""A kernel is timed again until its runs add up to this, five times at most."""

_cache: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


class Cost(NamedTuple):
    seconds: float
    workspace: int
    """The most bytes that it held beyond those that it returned."""


class Bench:
    """Runs each measurement once, and remembers it for all later calls and models."""

    def __init__(self, quick: bool = False) -> None:
        """`quick` runs each kernel once only."""
        self._quick = quick

    def __enter__(self) -> Self:
        threads = torch.get_num_threads()
        self._context = threads, torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
        # A thread takes up torch's thread count, on which workspaces depend, when it first asks.
        self._worker = ThreadPoolExecutor(1, "memfit-bench", initializer=torch.get_num_threads)
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()

    def once(self, key: Hashable, measure: Callable[[], Result]) -> Result:
        key = self._context, key
        with _lock:
            if key not in _cache:
                _cache[key] = self._worker.submit(measure).result()
                if len(_cache) > CACHE_SIZE:
                    _cache.popitem(last=False)
            _cache.move_to_end(key)
            return cast(Result, _cache[key])

    def cost(
        self,
        run: Callable[[], Result],
        device: torch.device,
        examine: Callable[[Result], object] = lambda _: None,
    ) -> Cost:
        """Call this from within `once`. `examine` is shown the result of one run."""
        times, results = [], []

        def timed() -> None:
            times.append(seconds(lambda: results.append(run()), device))

        workspace = _cpu_workspace(timed) if device.type == "cpu" else _bound(timed, device)
        examine(results.pop())
        while not self._quick and (
            len(times) < 2 or (sum(times) < LONG_SECONDS and len(times) < 6)
        ):
            times.append(seconds(run, device))
        # The first run may have set the kernel up.
        return Cost(statistics.median(times[1:] or times), workspace)


def _cpu_workspace(run: Callable[[], None]) -> int:
    with _torch.cpu_allocations() as sizes:
        run()
    return max(accumulate(sizes, initial=0)) - sum(sizes)


def _bound(run: Callable[[], None], device: torch.device) -> int:
    """All that was freed on the way. To get the true peak would mean resetting the user's."""

    def freed() -> int:
        return int(torch.accelerator.memory_stats(device).get("allocated_bytes.all.freed", 0))

    before = freed()
    run()
    return freed() - before
