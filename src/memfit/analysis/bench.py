"""The time and the memory of one kernel, run alone.

On the host, one run under a profiler gives both. So that this takes no longer than a plain step, a
kernel runs again only if that is quick, the step repeats it, or it has had to grow the heap.

If the caller has a profiler running, memory is measured on a thread of its own, which leaves that
trace whole. Time is then taken on the caller's thread where there is room: the C allocator gives
other threads fresh pages for large blocks, which can triple a kernel's time.

On an accelerator all runs on the caller's thread, since cuDNN and cuBLAS set themselves up anew for
each. A kernel's first run there does not count, as it may try out algorithms in a large workspace.
The host launches one kernel while the last still runs, so each costs the longer of the two:

    host      launch  launch  launch  wait. . . . . .
    device            kernel....kernel....kernel....
"""

from __future__ import annotations

import statistics
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch

from memfit import _torch
from memfit._torch import profiler_events
from memfit._torch.dispatcher import without_modes
from memfit.device import HOST, backend_of, host_memory
from memfit.device.backends import is_out_of_memory
from memfit.device.gauge import Gauge, PeakWindow
from memfit.device.peak import busy_seconds
from memfit.device.threads import Worker
from memfit.ops import settings

Result = TypeVar("Result")
CACHE_SIZE = 20_000
LONG_SECONDS = 0.002
"""A kernel is timed again until its runs add up to this, five times at most."""
FAULTS_PER_SECOND = 20_000
"""So many page faults take about a twentieth of a run's time. One with more is timed again."""
FEWEST_QUEUED, MOST_QUEUED = 2, 6
"""The runs before one wait, on an accelerator."""
VIEWS_PER_LAUNCH = 2.2
"""About so many views take as long as launching a copy does."""

_cache: OrderedDict[Hashable, _Measured] = OrderedDict()
_view_samples = defaultdict[str, deque[float]](lambda: deque(maxlen=256))
"""By the type of device."""
_lock = threading.Lock()


class Kernel(NamedTuple):
    run: Callable[[], Any]
    scratch_bytes: int
    """Of the inputs that were made for it."""
    describe: Callable[[Any], Any] = lambda result: None


class Cost(NamedTuple):
    seconds: float
    workspace: int
    """The most bytes that it held beyond those that it returned."""
    footprint: int = 0
    """The most bytes that it held, inputs included."""
    description: Any = None
    slack: float = 0.0
    """The part of `seconds` in which the host is free: how much a kernel outlasts its launch."""

    def added_by(self, host_seconds: float) -> float:
        """What so much more work on the host adds to `seconds`."""
        return max(host_seconds - self.slack, 0.0)


class _Measured(NamedTuple):
    cost: Cost
    timing: Literal["poor", "fair", "final"]


class Bench:
    """Measures each kernel once, and remembers it for all later calls and models."""

    def __init__(self, quick: bool = False, burden: int = 0, device: torch.device = HOST) -> None:
        """`quick` runs each kernel once only. `burden` is held now, but perhaps not in backward."""
        self._quick, self._burden, self._device = quick, burden, device
        self._largest = 0
        self._asked: set[Hashable] = set()
        self._refused: set[Hashable] = set()

    def __enter__(self) -> Self:
        self._context = torch.get_num_threads(), settings.current(settings.ANY_OP)
        self._is_watched = profiler_events.profiler_is_running()
        self._worker, self._peak = Worker(), PeakWindow(self._device).__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.__exit__()
        self._peak.__exit__()

    def cost(
        self, key: Hashable, prepare: Callable[[], Kernel], device: torch.device
    ) -> Cost | None:
        """None if the kernel turns its inputs down, as a Cholesky factorization does scratch.

        Asking a second time says that the step repeats the kernel, and may give better seconds.
        """
        key = self._context, key
        with _lock:
            if key in self._refused:
                return None
            try:
                measured = self._measure(_cache.get(key), key in self._asked, prepare, device)
            except Exception as error:  # a kernel in Python may raise anything
                if is_out_of_memory(error):
                    raise
                self._refused.add(key)  # the cause may pass, so a later bench tries again
                return None
            _cache[key] = measured
            _cache.move_to_end(key)
            if len(_cache) > CACHE_SIZE:
                _cache.popitem(last=False)
        self._asked.add(key)
        self._largest = max(self._largest, measured.cost.footprint)
        return measured.cost

    def once(self, run: Callable[[], Any], device: torch.device) -> Cost:
        """For work on tensor subclasses, which can't be repeated. Its result is the description."""

        def measure() -> Cost:
            with without_modes(), _torch.without_autocast(), torch.no_grad():
                return _timed(Kernel(run, 0, lambda result: result), device).cost

        with _lock:
            return self._unwatched(measure) if backend_of(device).is_host else measure()

    def view_seconds(self) -> float:
        """How long Python takes to make a view, which is the unit of `overheads.py`.

        A shared machine changes its pace by the second, so this is sampled beside each kernel.
        """
        with _lock:
            if not _view_samples[self._device.type]:
                self._sample_view()
            samples = sorted(_view_samples[self._device.type])
        return statistics.fmean(samples[: len(samples) - len(samples) // 8])

    def _sample_view(self) -> None:
        seconds = self._unwatched(_view_seconds)
        if backend_of(self._device).is_asynchronous:
            # A loop of views stays in the host's caches, and a step's Python does not. Launches
            # show better how slow a server's processor is at that.
            seconds = max(seconds, _launch_seconds(self._device) / VIEWS_PER_LAUNCH)
        _view_samples[self._device.type].append(seconds)

    def _unwatched(self, work: Callable[[], Result]) -> Result:
        return self._worker.run(work) if self._is_watched else _leaving_no_profiler(work)

    def _measure(
        self,
        known: _Measured | None,
        is_repeated: bool,
        prepare: Callable[[], Kernel],
        device: torch.device,
    ) -> _Measured:
        if not backend_of(device).is_host:
            if known is None:
                self._sample_view()
            return known or _Measured(_on_accelerator(prepare, device), "final")
        prepare = prepare if self._is_watched else cache(prepare)
        if known is None:
            known = self._unwatched(partial(_first_run, prepare, device))
            known = known._replace(timing="poor") if self._is_watched else known
        cost, timing = known
        if self._quick or timing == "final" or (timing == "fair" and not is_repeated):
            return known
        self._sample_view()
        # Every plan has room for the largest kernel.
        if cost.footprint + self._burden <= 1.005 * max(self._largest, cost.footprint):
            timed = _later_runs(prepare, device)
        else:
            timed = self._unwatched(partial(_later_runs, prepare, device))
        return _Measured(cost._replace(seconds=min(timed, cost.seconds)), "final")


def _leaving_no_profiler(work: Callable[[], Result]) -> Result:
    """Even if an interrupt strikes just as `work` starts or stops one."""

    def run(undo: settings.Undo) -> Result:
        undo.append(profiler_events.stop_allocations)
        return work()

    return settings.with_undo(run)


@contextmanager
def _bare() -> Iterator[None]:
    with (
        _torch.without_dispatch_modes(),
        _torch.without_torch_function(),
        _torch.without_autocast(),
        torch.no_grad(),
    ):
        yield


@_bare()
def _first_run(prepare: Callable[[], Kernel], device: torch.device) -> _Measured:
    return _timed(prepare(), device)


def _timed(kernel: Kernel, device: torch.device) -> _Measured:
    results = []
    faults = host_memory.page_faults()
    with Gauge(device) as gauge:
        elapsed = busy_seconds(lambda: results.append(kernel.run()), device)
        gauge.mark()
    ((peak, left),) = gauge.readings
    faults = host_memory.page_faults() - faults
    cost = Cost(elapsed, peak - left, peak + kernel.scratch_bytes, kernel.describe(results[0]))
    is_poor = elapsed < LONG_SECONDS / 2 or faults > FAULTS_PER_SECOND * elapsed
    return _Measured(cost, "poor" if is_poor else "fair")


@_bare()
def _later_runs(prepare: Callable[[], Kernel], device: torch.device) -> float:
    run = prepare().run
    times = [busy_seconds(run, device)]
    while sum(times) < LONG_SECONDS and len(times) < 5:
        times.append(busy_seconds(run, device))
    return statistics.median_low(times)


@_bare()
def _on_accelerator(prepare: Callable[[], Kernel], device: torch.device) -> Cost:
    kernel = prepare()
    busy_seconds(kernel.run, device)
    launches = []

    def run() -> Any:
        start = time.perf_counter()
        result = kernel.run()
        launches.append(time.perf_counter() - start)
        return result

    cost = _timed(kernel._replace(run=run), device).cost
    launch, running = launches[0], cost.seconds
    # A short kernel would be lost in the time that a wait takes, so several share one wait.
    if running < LONG_SECONDS:
        count = min(max(int(LONG_SECONDS / max(running, 1e-9)), FEWEST_QUEUED), MOST_QUEUED)
        launch, running = _queued_runs(kernel.run, count, device)
    return cost._replace(seconds=max(launch, running), slack=max(running - launch, 0.0))


def _queued_runs(run: Callable[[], Any], count: int, device: torch.device) -> tuple[float, float]:
    """The seconds of one launch, and of one kernel if that is longer. The device must be idle."""
    launched = [time.perf_counter()]
    for _ in range(count):
        run()
        launched.append(time.perf_counter())
    backend_of(device).synchronize(device)
    ended = time.perf_counter()
    backend_of(device).synchronize(device)
    latency = time.perf_counter() - ended
    launch = statistics.median_low(end - start for start, end in pairwise(launched))
    return launch, (ended - latency - launched[1]) / count


@_bare()
def _launch_seconds(device: torch.device) -> float:
    return _queued_runs(torch.zeros(1, device=device).clone, MOST_QUEUED, device)[0]


@_bare()
def _view_seconds() -> float:
    storage, count = torch.UntypedStorage(0), 16

    def run() -> None:
        for _ in range(count):
            torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage, 0, (0,), (1,))

    return min(busy_seconds(run, HOST) for _ in range(3)) / count
