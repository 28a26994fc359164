"""Finding the optimizers of some parameters, which a framework may have made out of sight.

A parameter does not know its optimizer. But the cycle collector knows every object, and torch calls
a global hook before each step:

    an optimizer that exists at the first call     is found by one pass over all objects
    one that is made later                         is heard of at its first step
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Collection
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from memfit import _torch
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.partial_step import IS_COPY

Thing = TypeVar("Thing")
_clock = itertools.count()
_known: dict[int, Sighting] = {}
_listeners: list[weakref.ref[Listener]] = []
_hooks: list[RemovableHandle] = []


class Listener(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...


class Sighting:
    def __init__(self, optimizer: Optimizer, time: int) -> None:
        self.optimizer, self.footprint = weakref.ref(optimizer), Footprint(optimizer)
        self.time = time
        """When it was found, or last took a step."""


def instances_of(kind: type[Thing]) -> list[Thing]:
    # Unlike `isinstance`, this runs no code of the objects themselves.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def search() -> None:
    """It takes about a tenth of a second."""
    time = next(_clock)
    for optimizer in instances_of(Optimizer):
        sighting_of(optimizer, time)


def sighting_of(optimizer: Optimizer, time: int | None = None) -> Sighting | None:
    """None for a wrapper, such as Accelerate's, and for memfit's own copies."""
    attributes = vars(optimizer)
    is_wrapper = any(isinstance(value, Optimizer) for value in attributes.values())
    if is_wrapper or IS_COPY in attributes or not {"state", "param_groups"} <= attributes.keys():
        return None
    known = _known.get(id(optimizer))
    if known is None or known.optimizer() is not optimizer:
        known = _known[id(optimizer)] = Sighting(optimizer, next(_clock) if time is None else time)
    return known


def note_use(optimizer: Optimizer) -> None:
    if sighting := sighting_of(optimizer):
        sighting.time = next(_clock)


def stepping(parameters: Collection[int]) -> list[tuple[Optimizer, Sighting]]:
    """The known optimizers that have one of the parameters with these ids."""
    found = []
    for key, sighting in list(_known.items()):
        if (optimizer := sighting.optimizer()) is None:
            _known.pop(key, None)
        elif any(id(p) in parameters for group in optimizer.param_groups for p in group["params"]):
            found.append((optimizer, sighting))
    return found


def listen(client: Listener) -> None:
    """The hook stays until each client has been released, or has died."""
    _listeners[:] = [*_others(client), weakref.ref(client)]
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before_step))


def release(client: object) -> None:
    _listeners[:] = _others(client)
    if _hooks and not _listeners:
        _hooks.pop().remove()


def _others(client: object) -> list[weakref.ref[Listener]]:
    return [other for other in _listeners if other() not in (None, client)]


@_torch.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        note_use(optimizer)
        for reference in _listeners:
            if listener := reference():
                listener.before_step(optimizer)
