"""`profile`. The target is measured as it is, and its other self is predicted from the tape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from memfit import _torch_events
from memfit.budgets import AUTO_SHARE
from memfit.device import available_bytes
from memfit.errors import MemfitError
from memfit.inference.examples import accepting_a_dict
from memfit.profiling.curve import points_of
from memfit.profiling.measured import measured_timeline
from memfit.profiling.moments import STEP_KINDS, Moment, peak_of
from memfit.profiling.optimizers import OptimizerMemory, optimizer_memory, with_optimizer
from memfit.profiling.predicted import predicted_timeline
from memfit.profiling.result import Profile, Variant
from memfit.profiling.rows import module_rows, tensor_bytes
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step import Loss, Step
from memfit.profiling.study import DEFAULTS, Study
from memfit.training.planning.planner import Decision
from memfit.training.settings import Settings
from memfit.units import format_bytes

MUCH = 0.75
"""A plan saves much if it gets below this share of the plain peak."""


@accepting_a_dict
def profile(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
) -> Profile:
    """Show where the memory of one step goes, and what `optimize` would save.

    Gradients, buffers, weights and random state are left as they were. A step that would not fit
    is not run, and its figures are predicted.

    Args:
        target: A module or a function, optimized or not. Under `no_grad` it runs forward alone.
        args: A tensor, a tuple, or a dict: of keyword arguments, or else the one argument.
        kwargs: Its keyword arguments.
        loss: Turns the output into a scalar. By default the output's `.loss`, or else the sum of
            its floating-point tensors.
        optimizer: Adds its state and the temporaries of its step.
    """
    step = Step("profile", target, args, kwargs, loss)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an instance such as torch.optim.AdamW(model.parameters()), not "
            f"{optimizer!r:.60}."
        )
    with Sandbox(step) as box:
        study, notes = Study(box), list[str]()
        plain, optimized, decision, advised = _variants(box, study, notes)
        case = step.lean and step.lean.last_case
        sparse = [key for key, leaf in box.leaves.items() if _has_sparse_gradient(leaf)]
        memory = optimizer_memory(optimizer, sparse) if optimizer else None

    plain = replace(plain, timeline=with_optimizer(plain.timeline, memory))
    if optimized:
        optimized = replace(optimized, timeline=with_optimizer(optimized.timeline, memory))
    is_optimized = bool(optimized and (study.runners or case))
    own = optimized if is_optimized and optimized else plain
    notes += _advice(own.timeline, memory) if study.planner else []

    modules, planner = box.watch.locator.modules, study.planner
    parameters = [p for module in modules.values() for p in module.parameters(recurse=False)]
    buffers = [buffer for module in modules.values() for buffer in module.buffers(recurse=False)]
    return Profile(
        title=step.name,
        device=str(box.device),
        is_optimized=is_optimized,
        plain=plain,
        optimized=optimized,
        advised=advised,
        minimum_bytes=study.least_budget if planner else case.minimum_bytes if case else None,
        resident={"parameters": tensor_bytes(parameters), "buffers": tensor_bytes(buffers)},
        input_bytes=sum(t.numel() * t.element_size() for t in dict.fromkeys(step.inputs)),
        modules=module_rows(step.name, modules, study, decision, own.timeline),
        optimizer=memory,
        notes=notes,
        _find_frontier=lambda: points_of(planner) if planner else [],
    )


def _variants(
    box: Sandbox, study: Study, notes: list[str]
) -> tuple[Variant, Variant | None, Decision | None, str]:
    """The plain step and the optimized one, with its plan and the call that asks for that."""
    if study.planner is None:
        return *_forward_alone(box, study), None, ""
    own, room = box.step.runner, _room(box.device)
    plain = Variant(predicted_timeline(study), predicted=True)
    fits = plain.peak_bytes <= room
    if not fits:
        notes.append(
            f"A plain step does not fit in the {format_bytes(int(room / AUTO_SHARE))} that are "
            "free, so its figures are predicted."
        )
    if own:
        decision, advised = None if fits else study.decide(own.settings), ""
    else:
        decision, advised = _advised(study, fits)
    can_run = fits or (study.runners and decision and decision.peaks.first <= room)
    measured = _measure(box, study, notes) if can_run else None
    if own:
        ran = own.last_decision() if measured is not None else None
        decision = ran or decision or study.decide(own.settings)
    assert decision
    if measured is not None and study.runners:
        # With only parts optimized, there is no one plan to describe.
        decision = decision if own else None
        return plain, Variant(measured, False, decision.slowdown if decision else 1.0), decision, ""
    optimized = Variant(predicted_timeline(study, decision), True, decision.slowdown)
    return plain if measured is None else Variant(measured, False), optimized, decision, advised


def _forward_alone(box: Sandbox, study: Study) -> tuple[Variant, Variant | None]:
    measured = Variant(_measure(box, study, []) or [], predicted=False)
    case = box.step.lean and box.step.lean.last_case
    if not case:
        return measured, None
    plain = [
        Moment(
            "forward", "", op, dict(zip(STEP_KINDS, (0, activations, 0, workspace), strict=True))
        )
        for op, activations, workspace in case.plain
    ]
    return Variant(plain, predicted=True), replace(measured, slowdown=case.schedule.slowdown)


def _advised(study: Study, fits: bool) -> tuple[Decision, str]:
    """The default if it saves much, and otherwise a budget that does."""
    if fits:
        decision = study.decide(DEFAULTS)
        plain = decision.planner.plain_bytes
        if decision.peaks.steady <= MUCH * plain or study.least_budget > MUCH * plain:
            return decision, "memfit.optimize(model)"
    budget = "auto" if not fits else "50%" if study.least_budget <= plain / 2 else "min"
    settings = Settings.checked(budget, None, True, False, None)
    return study.decide(settings), f'memfit.optimize(model, budget="{budget}")'


def _room(device: torch.device) -> float:
    try:
        return AUTO_SHARE * available_bytes(device)
    except MemfitError:
        return math.inf


def _measure(box: Sandbox, study: Study, notes: list[str]) -> list[Moment] | None:
    """None if it has to be predicted after all."""
    if _torch_events.profiler_is_running():
        if study.planner is None:
            raise MemfitError(
                "memfit.profile can't measure inside torch.profiler. Call it outside."
            )
        notes.append("Measuring would wipe the running profiler's trace, so all is predicted.")
        return None
    try:
        return measured_timeline(box, study.runners)
    except torch.OutOfMemoryError:
        if study.planner is None:
            raise
        notes.append("The step ran out of memory, so its figures are predicted.")
        return None


def _has_sparse_gradient(leaf: torch.Tensor) -> bool:
    return leaf.grad is not None and leaf.grad.is_sparse


def _advice(timeline: list[Moment], memory: OptimizerMemory | None) -> list[str]:
    """Say so when recomputing activations is not the cure."""
    activations = max((moment.breakdown["activations"] for moment in timeline), default=0)
    peak, against = peak_of(timeline), f"the activations ({format_bytes(activations)})"
    if memory and memory.state_bytes + memory.temporary_bytes > activations:
        return [
            f"The optimizer's state ({format_bytes(memory.state_bytes)}) and temporaries "
            f"({format_bytes(memory.temporary_bytes)}) take more than {against}, and "
            "memfit.optimize does not shrink them. fused=True spares the temporaries. An 8-bit, "
            "factored or sharded optimizer, or fewer trainable weights, shrinks the state."
        ]
    if peak.breakdown["gradients"] > activations:
        return [
            f"The gradients ({format_bytes(peak.breakdown['gradients'])}) take more than "
            f"{against}, and memfit.optimize does not shrink them. Fewer trainable weights, lower "
            "precision or sharding does."
        ]
    return []
