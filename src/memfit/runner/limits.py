"""What a plan has to keep to. Each form of `budget=` and `memory=` is one kind of `Limit`.

    the user writes      the limit      the plan is
    nothing              Slowdown       the smallest within `max_slowdown`
    budget="min"         Least          the same, with more time allowed
    budget="6GiB"        Bytes          the fastest that fits, as for all below
    budget=0.5           Share
    budget=1.0           PlainPeak
    budget="auto"        FreeMemory
    memory="24GiB"       StepMemory

The rest of memfit asks a limit how much room a call has, and never which kind it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from memfit.analysis.occupancy import Occupancy
from memfit.budgets import AUTO_SHARE, LEAST_BYTES, Budget
from memfit.device import HOST, available_bytes, backend_of
from memfit.optimizers.miniature import stored_bytes

COPIES_OF_A_WEIGHT = 3
"""Beside a trained weight, before any is measured: its gradient, and an optimizer's two moments."""


class Situation(NamedTuple):
    """What the room for one measured call can depend on."""

    device: torch.device
    plain_bytes: int
    """The call's peak in plain PyTorch."""
    occupancy: Occupancy
    lowered_to: int | None = None
    """What is tried now, after memory has run out under a plan that should have fitted."""

    def free_bytes(self) -> int | None:
        """On the device, once the optimizer has its state. None if the device does not tell."""
        free = backend_of(self.device).available_bytes(self.device)
        return None if free is None else max(free - self.occupancy.coming(), LEAST_BYTES)


@dataclass(frozen=True)
class Limit:
    is_given: ClassVar[bool] = True
    """Whether the user has asked for a bound on memory."""
    has_figure: ClassVar[bool] = True
    """Whether a plan must stay below some number of bytes, which other sizes could upset."""
    seeks_least: ClassVar[bool] = False
    """Whether memory counts for more than time does."""
    adapts_to_the_device: ClassVar[bool] = False
    """Whether the loop's other tensors are counted, and running out leads to a lower plan."""

    @property
    def share(self) -> float | None:
        """Of the plain peak, if the room shrinks and grows with the call."""
        return None

    @property
    def step_bytes(self) -> int | None:
        """The bound on all of the step, with the weights and the optimizer, if there is one."""
        return None

    def room(self, situation: Situation) -> int | None:
        """The most that the call and its backward pass may allocate. None asks for the least."""
        return None

    def room_before_measuring(self, weights: Callable[[], list[Tensor]]) -> int | None:
        """A guess at the room for activations. None if only a measured call can tell."""
        return None

    def is_short(self, situation: Situation, room: int | None) -> bool:
        """Whether the device is so full that fragmentation matters."""
        return False

    def is_met_by_plain(self, saves_little: bool) -> bool:
        """Whether a call whose plan keeps everything may run without memfit."""
        return False

    def is_outdated(self, situation: Situation, peak: int, fits: bool) -> bool:
        """Whether the room has changed so much that a plan with this peak has to be made again."""
        return False


@dataclass(frozen=True)
class Slowdown(Limit):
    is_given = has_figure = False

    def is_met_by_plain(self, saves_little: bool) -> bool:
        return saves_little


@dataclass(frozen=True)
class Least(Limit):
    has_figure = False
    seeks_least = True


@dataclass(frozen=True)
class Bytes(Limit):
    nbytes: int

    def room(self, situation: Situation) -> int:
        return self.nbytes

    def room_before_measuring(self, weights: Callable[[], list[Tensor]]) -> int:
        return self.nbytes - _trained_bytes(weights())


@dataclass(frozen=True)
class Share(Limit):
    fraction: float

    @property
    def share(self) -> float:
        return self.fraction

    def room(self, situation: Situation) -> int:
        return int(self.fraction * situation.plain_bytes)


@dataclass(frozen=True)
class PlainPeak(Share):
    """Plain PyTorch meets it at any size."""

    fraction: float = 1.0
    has_figure = False

    def room(self, situation: Situation) -> int:
        # A caching allocator's blocks are counted at their worst for a plan, and plain's are not.
        return situation.plain_bytes * (2 if backend_of(situation.device).unsplit_bytes else 1)

    def is_met_by_plain(self, saves_little: bool) -> bool:
        return True


@dataclass(frozen=True)
class FreeMemory(Limit):
    adapts_to_the_device = True

    def room(self, situation: Situation) -> int:
        return situation.lowered_to or int(AUTO_SHARE * self._free_bytes(situation))

    def room_before_measuring(self, weights: Callable[[], list[Tensor]]) -> int:
        found = weights()
        free = available_bytes(found[0].device if found else HOST)
        return free - COPIES_OF_A_WEIGHT * _trained_bytes(found)

    def is_short(self, situation: Situation, room: int | None) -> bool:
        return situation.plain_bytes > (room or 0) / 2

    def is_outdated(self, situation: Situation, peak: int, fits: bool) -> bool:
        free = self._free_bytes(situation)
        return peak > free if fits else peak <= AUTO_SHARE * free

    @staticmethod
    def _free_bytes(situation: Situation) -> int:
        """Raises if the device does not tell."""
        return max(available_bytes(situation.device) - situation.occupancy.coming(), LEAST_BYTES)


@dataclass(frozen=True)
class StepMemory(Limit):
    nbytes: int
    adapts_to_the_device = True

    @property
    def step_bytes(self) -> int:
        return self.nbytes

    def room(self, situation: Situation) -> int:
        return min(situation.occupancy.room(self.nbytes), situation.lowered_to or self.nbytes)

    def room_before_measuring(self, weights: Callable[[], list[Tensor]]) -> int:
        found = weights()
        held = sum(map(stored_bytes, found))
        return self.nbytes - held - COPIES_OF_A_WEIGHT * _trained_bytes(found)

    def is_short(self, situation: Situation, room: int | None) -> bool:
        return situation.plain_bytes > (situation.free_bytes() or math.inf) / 2


@functools.lru_cache(maxsize=256, typed=True)
def limit_for(budget: Budget | None, memory: int | None) -> Limit:
    if memory is not None:
        return StepMemory(memory)
    if budget is None:
        return Slowdown()
    if isinstance(budget, str):
        return Least() if budget == "min" else FreeMemory()
    if isinstance(budget, int):
        return Bytes(budget)
    return PlainPeak() if budget == 1 else Share(budget)


def _trained_bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights if weight.requires_grad)
