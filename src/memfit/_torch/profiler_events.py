"""Allocator events from torch's two profilers. `_torch` checks that these private names exist."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def profiler_is_running() -> bool:
    return bool(_C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


class Event(NamedTuple):
    """An op or another range in the profiler's trace, or else one allocation or release."""

    time: int
    name: str = ""
    sequence: int = -1
    """For an op in grad mode, the number of the node that it may make; for a node, its own."""
    children: Sequence[Event] = ()
    address: int = 0
    nbytes: int = 0
    """Negative for a release."""


NODE_EVENT = "autograd::engine::evaluate_function: "
"""How the name of a backward node's range begins."""


def traced(run: Callable[[], object], device: torch.device) -> list[Event]:
    """What `run` does, with the allocations on devices of this type. No profiler may be running."""
    kinds = _C._profiler._EventType

    def convert(events: Iterable[Any]) -> Iterator[Event]:
        for event in sorted(events, key=lambda event: event.start_time_ns):
            time, fields = event.start_time_ns, event.extra_fields
            if event.tag == kinds.TorchOp:
                yield Event(time, event.name, fields.sequence_number, [*convert(event.children)])
            elif event.tag == kinds.Allocation and fields.device.type == device.type:
                yield Event(time, address=fields.ptr, nbytes=fields.alloc_size)

    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        run()
    return list(convert(profiler.kineto_results.experimental_event_tree()))


ALLOCATION_MARK = "memfit mark"


@contextmanager
def allocations(on_cuda: bool = False) -> Iterator[list[int]]:
    """The signed sizes of this thread's allocator events, in a list that is filled on exit.

    It has a 0 for each range that is named `ALLOCATION_MARK`.

    This is the legacy profiler: unlike the current one, it leaves a trace that is being taken on
    another thread whole.
    """
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    sizes: list[int] = []
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    # The collector could free someone else's tensors on this thread, and they would count.
    collecting = gc.isenabled()
    _C._autograd._enable_profiler_legacy(config)
    try:
        gc.disable()
        yield sizes
    finally:
        if collecting:
            gc.enable()
        threads = _C._autograd._disable_profiler_legacy()
    for event in sorted(itertools.chain(*threads), key=lambda event: event.start_us()):
        nbytes = event.cuda_memory_usage() if on_cuda else event.cpu_memory_usage()
        if nbytes or event.name() == ALLOCATION_MARK:
            sizes.append(nbytes)


def stop_allocations() -> None:
    """If an interrupt has left `allocations` running. No other profiler may be."""
    if _C._autograd._profiler_enabled():
        _C._autograd._disable_profiler_legacy()
