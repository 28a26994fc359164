"""The settings of torch that an op's bits depend on. A replay runs under the recorded ones."""

from __future__ import annotations

import functools
import operator
import re
import traceback
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from memfit._torch import backend_flags as switches
from memfit.ops import kinds

Result = TypeVar("Result")
Undo = list[Callable[[], object]]
"""What takes some changes back, if it is called from last to first. Each item may run twice."""


class Group:
    """The switches that some ops read. All of them would take too long to read for every op."""

    def __init__(self, *members: switches.Switch) -> None:
        self.members, self.getters = members, [switch.get for switch in members]

    @functools.cached_property
    def on_host(self) -> Group:
        return Group(*(switch for switch in self.members if switch.on_host))


Snapshot = tuple[Any, ...]
"""A group, and a tuple of its values."""

SIMPLE = Group(*switches.FOR_EVERY_OP)
PRODUCTS = Group(*SIMPLE.members, *switches.FOR_PRODUCTS)
CONVOLUTIONS = Group(*PRODUCTS.members, *switches.FOR_CONVOLUTIONS)
ANY_OP = Group(*CONVOLUTIONS.members, *switches.FOR_OTHER_OPS)

_SIMPLE_TAGS = torch.Tag.pointwise, torch.Tag.reduction
_SIMPLE_NAMES = re.compile(
    r"cat|stack|clone|(to_)?copy|(masked_)?fill|(new_)?(zeros?|ones|full|empty)(_like)?|arange|"
    r"(log_|safe_)?softmax|native_(batch|layer|group)_norm|native_dropout|bernoulli|embedding|"
    r"gather|index(_select)?|tri[lu]|repeat|roll|flip|constant_pad_nd|\w+_pool[123]d\w*|"
    r"gelu|glu|hardswish|leaky_relu|scalar_tensor|\w+_loss(_forward)?|local_scalar_dense"
)


def group_of(name: str, tags: Collection[torch.Tag] = ()) -> Group:
    """For an ATen op. One that is not known to read few switches is taken to read them all."""
    name = name.strip("_")
    if name in kinds.PRODUCTS or name == "addbmm":
        return PRODUCTS
    if name == "convolution":
        return CONVOLUTIONS
    is_simple = any(tag in tags for tag in _SIMPLE_TAGS) or _SIMPLE_NAMES.fullmatch(name)
    return SIMPLE if is_simple else ANY_OP


@functools.cache
def group_for_modules(device_types: frozenset[str]) -> Group:
    """For Python code that runs again, and so goes through autocast and torch's own Python."""
    casts = filter(torch.amp.is_autocast_available, sorted(device_types))
    # The older precision switches come first: they can be read only until the newer ones change.
    return Group(
        *switches.FOR_PYTHON_CODE,
        *ANY_OP.members,
        *(switch for kind in casts for switch in switches.for_autocast(kind)),
    )


def current(group: Group) -> Snapshot:
    return snapshot_of(group, tuple(map(operator.call, group.getters)))


def still_hold(settings: Snapshot) -> bool:
    group, values = settings
    return tuple(map(operator.call, group.getters)) == values  # type: ignore[no-any-return]


@functools.cache
def snapshot_of(*settings: Any) -> Snapshot:
    return settings


def apply(settings: Snapshot, undo: Undo) -> None:
    if still_hold(settings):
        return
    group, values = settings
    for switch, value in zip(group.members, values, strict=True):
        # Read only now, since it may have inherited its value from one that was just set.
        now = switch.get()
        if now != value and None not in (now, value):
            undo.append(functools.partial(switch.put, switch.get_own() if switch.get_own else now))
            switch.put(value)


def unwind(undo: Undo) -> None:
    """If this is interrupted, another call finishes the work."""
    while undo:
        undo[-1]()
        undo.pop()


def with_undo(work: Callable[[Undo], Result]) -> Result:
    """Unlike a context manager, this takes the changes back wherever a Ctrl-C strikes."""
    undo: Undo = []
    try:
        try:
            return work(undo)
        except KeyboardInterrupt as interrupt:
            # A context manager that it has cut in half would end later, and restore a stale value.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        finally:
            unwind(undo)
    finally:
        unwind(undo)
