"""The memory of an optimizer's step, as a profile shows it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch.optim import Optimizer

from memfit.errors import MemfitError
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.in_backward import BackwardStepper
from memfit.optimizers.partial_step import parameters_of
from memfit.optimizers.stepper import stepper_of
from memfit.profiling.timeline import STEP_KINDS, TimelineEntry


@dataclass(frozen=True)
class OptimizerMemory:
    name: str
    state_bytes: int
    temporary_bytes: int


def optimizer_memory(optimizer: Optimizer, sparse: Collection[int] = ()) -> OptimizerMemory:
    """`sparse` has the ids of the parameters whose gradients are sparse."""
    footprint, name = Footprint(optimizer), type(optimizer).__name__
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    stepper = stepper_of(optimizer)
    if not stepper and (error := footprint.failure(trained)):
        raise MemfitError(
            f"A copy of the {name} optimizer could not take a step ({error}). "
            "Profile without optimizer=."
        )
    offloads = bool(stepper and any(stepper.offloads(each.device) for each in trained))
    state = 0 if offloads else sum(map(footprint.state_bytes, trained))
    # A sparse update touches a few rows, and one in backward is part of the step that is profiled.
    waiting = [each for each in trained if id(each) not in sparse]
    if isinstance(stepper, BackwardStepper):
        waiting = [each for each in waiting if not stepper.can_update(each)]
    if stepper:
        return OptimizerMemory(name, state, footprint.chunked_step_bytes(waiting, offloads))
    return OptimizerMemory(name, state, footprint.step_bytes(waiting))


def with_optimizer(
    timeline: list[TimelineEntry], memory: OptimizerMemory | None
) -> list[TimelineEntry]:
    if memory is None:
        return timeline
    held = {"optimizer_state": memory.state_bytes, "optimizer_temporaries": 0}
    gradients = max((entry.breakdown["gradients"] for entry in timeline), default=0)
    stepping = dict.fromkeys(STEP_KINDS, 0) | held
    stepping |= {"gradients": gradients, "optimizer_temporaries": memory.temporary_bytes}
    entries = [TimelineEntry(e.phase, e.module, e.op, e.breakdown | held) for e in timeline]
    return [*entries, TimelineEntry("optimizer", "", "step", stepping)]
