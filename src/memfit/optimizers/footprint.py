"""The bytes that an optimizer will take, before it has taken a step.

Its state appears only in the first `step()`, and its temporaries show only there. Both are measured
on a miniature, for each sort of parameter, and scaled up:

    on [256, 64]                      so on [4096, 1024]
    state [256, 64] twice             [4096, 1024] twice
    state [256, 1] and [1, 64]        [4096, 1] and [1, 1024]
    temporaries of twice its bytes    twice its bytes
"""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from memfit import _torch
from memfit._torch import profiler_events
from memfit.device import HOST
from memfit.device.backends import backend_of, lasting_bytes
from memfit.device.counter import StorageCounter
from memfit.device.gauge import Gauge
from memfit.device.threads import on_a_fresh_thread
from memfit.layout import Layout
from memfit.ops.settings import Undo, with_undo
from memfit.optimizers.miniature import (
    MOST_OBLONG,
    Miniature,
    Shape,
    TrialError,
    local,
    on_miniatures,
    stand_in_shape,
    stored_in,
)
from memfit.optimizers.partial_step import is_torchs_own, settings_of
from memfit.utils.nested import tensors_in

Group = dict[str, Any]
CHUNKS = 32
"""A chunk has at most a part in so many of the parameters' bytes, or as many as the largest has."""
TRIAL_STEPS = 7
"""The first makes the state. Some optimizers, such as RAdam and Lookahead, change at the sixth."""
MOST_WORKSPACE = 8
"""In bytes an element. More is a kernel's scratch space, which does not grow with a tensor."""
_of_torchs_own: dict[object, _Rates] = {}
"""They depend on nothing but their settings, and some loops have one for each parameter."""


@dataclass
class _Rates:
    """Temporaries are in multiples of a parameter's bytes."""

    shape: Shape
    state: Sequence[Layout]
    alone: float
    """While it updates one parameter."""
    left_over: float
    """What of that is still there while it updates the next."""
    is_all_at_once: bool
    failure: str | None = None
    """Why no miniature could take a step, if these are Adam's figures for that reason."""
    _state_bytes: dict[Shape, int] = field(default_factory=dict)

    def state_bytes(self, shape: Shape) -> int:
        if shape not in self._state_bytes:
            sizes = (lasting_bytes(self.scaled(each, shape), each.device) for each in self.state)
            self._state_bytes[shape] = sum(sizes)
        return self._state_bytes[shape]

    def scaled(self, layout: Layout, shape: Shape) -> int:
        lengths = {1: 1} | dict(zip(self.shape, shape, strict=True))
        if all(length in lengths for length in layout.size):
            count = math.prod(lengths[length] for length in layout.size)
            return min(count, MOST_OBLONG * max(math.prod(shape), 1)) * layout.dtype.itemsize
        return layout.nbytes * math.prod(shape) // math.prod(self.shape)


class Footprint:
    """Of one optimizer, on the device of its parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._rates = _of_torchs_own if is_torchs_own(optimizer) else {}
        self._sorts: dict[int, tuple[int, _Rates, Hashable]] = {}
        """By id, each parameter's group, its rates and its form. No tensor is held."""

    def state_bytes(self, parameter: Tensor) -> int:
        return self._rates_for(parameter).state_bytes(tuple(local(parameter).shape))

    def failure(self, parameters: Iterable[Tensor]) -> str | None:
        return next(filter(None, (self._rates_for(each).failure for each in parameters)), None)

    def state_sizes(self, parameter: Tensor) -> list[int]:
        """The bytes of each tensor, other than counts."""
        rates, shape = self._rates_for(parameter), tuple(local(parameter).shape)
        return [rates.scaled(layout, shape) for layout in rates.state if math.prod(layout.size) > 1]

    def step_bytes(self, parameters: Iterable[Tensor]) -> int:
        """The temporaries of updating these in one call. Groups come one after another."""
        most = held = 0.0
        last_group = None
        for parameter in parameters:
            rates, nbytes = self._rates_for(parameter), local(parameter).nbytes
            nbytes, group = lasting_bytes(nbytes, parameter.device), self._sorts[id(parameter)][0]
            if group != last_group:
                held, last_group = 0.0, group
            most = max(most, held + rates.alone * nbytes)
            held = held + rates.alone * nbytes if rates.is_all_at_once else rates.left_over * nbytes
        return math.ceil(most)

    def chunked_step_bytes(self, parameters: Sequence[Tensor], offloads: bool) -> int:
        """The same under `optimize_step`."""
        needs = (
            self.chunk_bytes(chunk, offloads) + self.ahead_bytes(following, offloads)
            for chunk, following in chunks_of(parameters)
        )
        return max(needs, default=0)

    def chunk_bytes(self, chunk: Sequence[Tensor], offloads: bool) -> int:
        return self.step_bytes(chunk) + (sum(map(self.state_bytes, chunk)) if offloads else 0)

    def ahead_bytes(self, chunk: Sequence[Tensor], offloads: bool) -> int:
        """Of its state, while that waits on an accelerator for its turn."""
        waiting = [p for p in chunk if offloads and not backend_of(p.device).is_host]
        return sum(map(self.state_bytes, waiting))

    def _rates_for(self, parameter: Tensor) -> _Rates:
        if (known := self._sorts.get(id(parameter))) is None or known[2] != _form_of(parameter):
            self._sort_all()
        return self._sorts[id(parameter)][1]

    def _sort_all(self) -> None:
        optimizer = self._optimizer()
        assert optimizer
        self._sorts = {}
        for number, group in enumerate(optimizer.param_groups):
            settings = type(optimizer), tuple(map(_switch, settings_of(group).items()))
            for p in group["params"]:
                sort = stand_in_shape(optimizer, p), p.dtype, p.device
                if (settings, sort) not in self._rates:
                    self._rates[settings, sort] = _measured(optimizer, group, p)
                self._sorts[id(p)] = number, self._rates[settings, sort], _form_of(p)


def chunks_of(parameters: Sequence[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Each with the one that follows it."""
    sizes = [local(parameter).nbytes for parameter in parameters]
    limit, filled = max([sum(sizes) // CHUNKS, *sizes]), 0
    chunks: list[list[Tensor]] = []
    for parameter, nbytes in zip(parameters, sizes, strict=True):
        if not chunks or filled + nbytes > limit:
            chunks.append([])
            filled = 0
        chunks[-1].append(parameter)
        filled += nbytes
    return list(pairwise([*chunks, []]))


def _form_of(parameter: Tensor) -> Hashable:
    return local(parameter).shape, parameter.dtype, parameter.device


def _switch(setting: tuple[str, Any]) -> tuple[str, object]:
    """A momentum of 0 has no buffer. Beyond that, a number makes no difference to memory."""
    name, value = setting
    if isinstance(value, numbers.Number):
        return name, name == "lr" or bool(value)
    return name, value if isinstance(value, str) else type(value)


def _measured(optimizer: Optimizer, group: Group, parameter: Tensor) -> _Rates:
    """An optimizer that can't be tried is taken to be like Adam."""
    shape = stand_in_shape(optimizer, parameter)
    layout = Layout.contiguous(shape, parameter.dtype, parameter.device)
    like_adam = _Rates(shape, [layout] * 2, 2.0, 1.0, False)
    # The step of another library's optimizer may talk to other ranks.
    has_ranks = dist.is_available() and dist.is_initialized()
    if not layout.nbytes or (has_ranks and not is_torchs_own(optimizer)):
        return like_adam

    def trial(make: Callable[[], Miniature]) -> tuple[float, list[Layout]]:
        miniature = make()
        miniature.give_gradients()
        miniature.step()
        peak = max(_counted(miniature.step, parameter.device) for _ in range(TRIAL_STEPS - 1))
        state = tensors_in(miniature.optimizer.state.get(miniature.parameters[0], {}))
        layouts = [Layout.of(t) for s in state for t in stored_in(s) if t.layout is torch.strided]
        del miniature, state
        # The host's kernels convert half precision in copies. An accelerator's do not.
        if backend_of(parameter.device).is_host:
            peak = max(peak, min(_allocated(make), peak + MOST_WORKSPACE * math.prod(shape)))
        return peak / layout.nbytes, [x for x in layouts if x.device == parameter.device]

    try:
        alone, state = on_miniatures(optimizer, [(group, [parameter])], trial)
        among_three, _ = on_miniatures(optimizer, [(group, [parameter] * 3)], trial)
    except TrialError as error:
        return replace(like_adam, failure=str(error))
    if among_three > 2.5 * alone:
        return _Rates(shape, state, max(alone, among_three / 3), 0.0, True)
    return _Rates(shape, state, alone, max(among_three - alone, 0.0), False)


def _allocated(make: Callable[[], Miniature]) -> int:
    """The most that a step takes from the host's allocator."""
    measure = partial(with_undo, partial(_gauged, make))
    # A thread has one profiler at a time.
    return on_a_fresh_thread(measure) if profiler_events.profiler_is_running() else measure()


def _gauged(make: Callable[[], Miniature], undo: Undo) -> int:
    undo.append(profiler_events.stop_allocations)
    # torch warns if it frees a tensor that is older than the profiler.
    with Gauge(HOST) as gauge:
        miniature = make()
        miniature.give_gradients()
        for _ in range(2):
            miniature.step()
            gauge.mark()
        del miniature
    (_, before), (peak, _) = gauge.readings
    return peak - before


def _counted(step: Callable[[], object], device: torch.device) -> int:
    with _TensorCounter([device]) as counter:
        step()
    return counter.peak


class _TensorCounter(StorageCounter):
    """Leaves out scalars, which do not grow with a parameter."""

    def counts(self, tensor: Any) -> bool:
        return super().counts(tensor) and _torch.is_ordinary(tensor) and tensor.numel() > 1
