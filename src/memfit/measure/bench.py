"""The time and the memory of one kernel, run alone.

Kernels run on a thread of their own. It has none of the caller's modes, hooks or autocast state,
and its profiler does not disturb one that the caller has running.
"""

from __future__ import annotations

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


def cost_of(
    run: Callable[[], Result],
    device: torch.device,
    examine: Callable[[Result], object] = lambda _: None,
) -> Cost:
    """Call this from within `Bench.once`. `examine` is shown the result of one run."""
    result, workspace = _on_cpu(run) if device.type == "cpu" else _on_device(run, device)
    examine(result)
    del result
    times = [seconds(run, device)]
    while sum(times) < LONG_SECONDS and len(times) < 5:
        times.append(seconds(run, device))
    return Cost(min(times), workspace)


def _on_cpu(run: Callable[[], Result]) -> tuple[Result, int]:
    with _torch.cpu_allocations() as sizes:
        result = run()
    return result, max(accumulate(sizes, initial=0)) - sum(sizes)


def _on_device(run: Callable[[], Result], device: torch.device) -> tuple[Result, int]:
    """A bound: all that was freed on the way. The true peak would mean resetting the user's."""

    def freed() -> int:
        return int(torch.accelerator.memory_stats(device).get("allocated_bytes.all.freed", 0))

    before = freed()
    result = run()
    return result, freed() - before
