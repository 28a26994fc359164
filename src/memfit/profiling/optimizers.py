"""The memory of an optimizer's step, from a dry run of a copy that has tensors of its own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memfit import _torch
from memfit.device import META, allocated_bytes
from memfit.device.counter import StorageCounter
from memfit.errors import MemfitError
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.in_backward import BackwardStepper
from memfit.optimizers.partial_step import parameters_of
from memfit.optimizers.stepper import Stepper, stepper_of
from memfit.profiling.timeline import STEP_KINDS, TimelineEntry
from memfit.utils.nested import tensors_in


@dataclass(frozen=True)
class OptimizerMemory:
    name: str
    state_bytes: int
    temporary_bytes: int


def optimizer_memory(optimizer: Optimizer, sparse: Collection[int] = ()) -> OptimizerMemory:
    """`sparse` has the ids of the parameters whose gradients are sparse."""
    if stepper := stepper_of(optimizer):
        return _of_optimized(optimizer, stepper)
    # On the meta device this takes no memory, but only torch's own code is known to be safe there.
    if type(optimizer).__module__.startswith("torch.optim") and not sparse:
        with contextlib.suppress(Exception):
            return _dry_run(optimizer, META, sparse)
    try:
        return _dry_run(optimizer, None, sparse)
    except Exception as error:
        raise MemfitError(
            f"A copy of the {type(optimizer).__name__} optimizer could not take a step "
            f"({type(error).__name__}: {error}). Profile without optimizer=."
        ) from error


def _of_optimized(optimizer: Optimizer, stepper: Stepper) -> OptimizerMemory:
    """The temporaries of updates in backward are part of the step that is profiled."""
    footprint, trained = (
        Footprint(optimizer),
        [p for p in parameters_of(optimizer) if p.requires_grad],
    )
    offloads = any(stepper.offloads(parameter.device) for parameter in trained)
    state = 0 if offloads else sum(map(footprint.state_bytes, trained))
    if isinstance(stepper, BackwardStepper):
        trained = [parameter for parameter in trained if not stepper.can_update(parameter)]
    temporaries = footprint.chunked_step_bytes(trained, offloads)
    return OptimizerMemory(type(optimizer).__name__, state, temporaries)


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


def _dry_run(
    optimizer: Optimizer, device: torch.device | None, sparse: Collection[int]
) -> OptimizerMemory:
    clone = _clone(optimizer, device, sparse)
    devices = {p.device for group in clone.param_groups for p in group["params"]}
    with StorageCounter(devices):  # the first step makes the state, and the second is typical
        clone.step()
    with StorageCounter(devices) as counter:
        clone.step()
    state = {t.untyped_storage(): t.device for t in tensors_in(clone.state) if counter.counts(t)}
    state_bytes = sum(allocated_bytes(storage.nbytes(), where) for storage, where in state.items())
    return OptimizerMemory(type(optimizer).__name__, state_bytes, counter.peak)


def _clone(optimizer: Optimizer, device: torch.device | None, sparse: Collection[int]) -> Optimizer:
    others: dict[int, Any] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            other = nn.Parameter(torch.ones_like(parameter, device=device), parameter.requires_grad)
            if id(parameter) in sparse:
                other.grad = (
                    other.detach()[:1].to_sparse(1).sparse_resize_(other.shape, 1, other.dim() - 1)
                )
            elif parameter.requires_grad:
                other.grad = torch.ones_like(other)
            others[id(parameter)] = other
    for tensor in tensors_in(optimizer.state):
        if device and tensor.dim():
            others[id(tensor)] = torch.empty_like(tensor, device=device)
    clone = others[id(optimizer)] = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        # A scheduler leaves a `step` there that is tied to the original, as hooks may be.
        if name != "step":
            vars(clone)[name] = {} if name.endswith("_hooks") else copy.deepcopy(value, others)
    for group, own in zip(optimizer.param_groups, clone.param_groups, strict=True):
        if device and own.get("foreach", False) is None and not own.get("fused"):
            own["foreach"] = _torch.steps_all_at_once(group["params"])
    return clone
