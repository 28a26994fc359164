"""What the rest of a training step means for one call. Calls that differ in it get other plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class GradientUse(NamedTuple):
    """What becomes of a parameter's gradient once it is complete."""

    is_freed: bool
    """It is used for an update at once, or added to one that is there already."""
    workspace: int
    """The temporaries of that update."""


class Findings(NamedTuple):
    """What checking steps against the device has shown. Each change calls for a new analysis."""

    unforeseen: int = 0
    """The bytes that a step has taken beyond its plan."""
    loss: int = 0
    """Under `memory`, the most that the loop has taken between a call and its backward pass."""
    is_hopeful: bool = True
    """Whether a budget is tried that fits only if the estimates come out at their least."""
    observations: int = 0
    """How often a node has turned out to be other than it was guessed."""


@dataclass(frozen=True)
class Occupancy:
    """All but `gradient_uses`, `coming` and `findings` is for `memory=`."""

    gradient_uses: tuple[tuple[int, GradientUse], ...] = ()
    """By the parameter's id. Any other gradient just stays in `.grad`."""
    outside: int = 0
    """The bytes beside the call, rounded up so that they stay the same from step to step."""
    stepping: int = 0
    """What the optimizer's step adds to those: new gradients and temporaries."""
    calls: int = 1
    """How many share the room, since they all run before a backward pass."""
    coming: Callable[[], int] = field(default=int, compare=False)
    """Gives the bytes of the optimizer's state that have yet to be allocated."""
    outside_parts: Mapping[str, int] = field(default_factory=dict, compare=False)
    stepping_parts: Mapping[str, int] = field(default_factory=dict, compare=False)
    old_outputs: int = field(default=0, compare=False)
    """The part of `outside` that is the last call's outputs. This call's will take their place."""
    findings: Findings = field(default_factory=Findings)

    def room(self, memory: int) -> int:
        return max((memory - self.outside) // self.calls, 1)

    def step_peak(self, outputs: int) -> int:
        return self.outside + self.stepping + max(outputs - self.old_outputs, 0)


ALONE = Occupancy()
