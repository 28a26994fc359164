"""`profile`.

The target is measured as it is, and its other variant is predicted from the tape: the optimized
step for a plain model, and the plain step for an optimized one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from memfit._torch import profiler_events
from memfit.budgets import AUTO_SHARE
from memfit.device import available_bytes
from memfit.errors import MemfitError
from memfit.inference.examples import accepting_a_dict
from memfit.optimizers.api import check_optimizer, innermost
from memfit.profiling.curve import points_of
from memfit.profiling.measured import measured_timeline
from memfit.profiling.optimizers import OptimizerMemory, optimizer_memory, with_optimizer
from memfit.profiling.predicted import predicted_timeline
from memfit.profiling.result import Profile, Variant
from memfit.profiling.rows import module_rows, tensor_bytes
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step import Loss, ProfiledStep
from memfit.profiling.step_analysis import DEFAULTS, StepAnalysis
from memfit.profiling.timeline import STEP_KINDS, TimelineEntry, peak_of
from memfit.runner.planning.planner import Decision
from memfit.runner.report import host_bytes_of
from memfit.runner.settings import Settings
from memfit.utils.units import format_bytes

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
    step = ProfiledStep("profile", target, args, kwargs, loss)
    if optimizer is not None:
        check_optimizer(optimizer)
        optimizer = innermost(optimizer)
    with Sandbox(step) as sandbox:
        # What `memory` leaves for the call is found out as the step is analyzed.
        settings = (
            step.runner.settings
            if step.runner and step.runner.settings.limit.step_bytes
            else DEFAULTS
        )
        settings = replace(settings, exact=not step.runner or step.runner.settings.exact)
        analysis = whole = StepAnalysis(sandbox, settings, tiles=False)
        if whole.may_differ_when_optimized(settings.exact):
            analysis = StepAnalysis(sandbox, settings)
        notes: list[str] = []
        plain, optimized, decision, advised = _variants(sandbox, whole, analysis, notes)
        case = step.lean and step.lean.last_case
        sparse = [key for key, leaf in sandbox.leaves.items() if _has_sparse_gradient(leaf)]
        memory = optimizer_memory(optimizer, sparse) if optimizer else None

    plain = replace(plain, timeline=with_optimizer(plain.timeline, memory))
    if optimized:
        timeline = with_optimizer(optimized.timeline, memory)
        on_host = host_bytes_of(decision) if decision else 0
        optimized = replace(optimized, timeline=timeline, host_bytes=on_host)
        if on_host:
            notes.append(f"Beside that, {format_bytes(on_host)} wait in the host's memory.")
    is_optimized = bool(optimized and (analysis.runners or case))
    own = optimized if is_optimized and optimized else plain
    notes += _advice(own.timeline, memory) if analysis.planner else []

    modules, planner = sandbox.tracker.names.modules, analysis.planner
    parameters = [p for module in modules.values() for p in module.parameters(recurse=False)]
    buffers = [buffer for module in modules.values() for buffer in module.buffers(recurse=False)]
    return Profile(
        title=step.name,
        device=str(sandbox.device),
        is_optimized=is_optimized,
        plain=plain,
        optimized=optimized,
        advised=advised,
        minimum_bytes=analysis.least_budget if planner else case.minimum_bytes if case else None,
        resident={"parameters": tensor_bytes(parameters), "buffers": tensor_bytes(buffers)},
        input_bytes=sum(t.numel() * t.element_size() for t in dict.fromkeys(step.inputs)),
        modules=module_rows(step.name, modules, whole, decision, own.timeline),
        optimizer=memory,
        notes=notes,
        _find_frontier=lambda: points_of(planner) if planner else [],
    )


def _variants(
    sandbox: Sandbox, whole: StepAnalysis, analysis: StepAnalysis, notes: list[str]
) -> tuple[Variant, Variant | None, Decision | None, str]:
    """The plain step and the optimized one, with its plan and the call that asks for that.

    `whole` is the analysis without tiles.
    """
    if analysis.planner is None:
        return *_forward_only(sandbox, analysis), None, ""
    own, room = sandbox.step.runner, _room(sandbox.device)
    plain = Variant(predicted_timeline(whole), predicted=True)
    fits = plain.peak_bytes <= room
    if not fits:
        notes.append(
            f"A plain step does not fit in the {format_bytes(int(room / AUTO_SHARE))} that are "
            "free, so its figures are predicted."
        )
    if own:
        decision, advised = None if fits else analysis.decide(own.settings), ""
    else:
        decision, advised = _advised(analysis, fits)
    can_run = fits or (analysis.runners and decision and decision.peaks.first <= room)
    measured = _measure(sandbox, analysis, notes) if can_run else None
    if own:
        ran = own.last_decision() if measured is not None else None
        decision = ran or decision or analysis.decide(own.settings)
    assert decision
    if measured is not None and analysis.runners:
        # With only parts optimized, there is no one plan to describe.
        decision = decision if own else None
        return plain, Variant(measured, False, decision.slowdown if decision else 1.0), decision, ""
    optimized = Variant(predicted_timeline(analysis, decision), True, decision.slowdown)
    return plain if measured is None else Variant(measured, False), optimized, decision, advised


def _forward_only(sandbox: Sandbox, analysis: StepAnalysis) -> tuple[Variant, Variant | None]:
    measured = Variant(_measure(sandbox, analysis, []) or [], predicted=False)
    case = sandbox.step.lean and sandbox.step.lean.last_case
    if not case:
        return measured, None
    plain = [
        TimelineEntry(
            "forward", "", op, dict(zip(STEP_KINDS, (0, activations, 0, workspace), strict=True))
        )
        for op, activations, workspace in case.plain
    ]
    return Variant(plain, predicted=True), replace(measured, slowdown=case.schedule.slowdown)


def _advised(analysis: StepAnalysis, fits: bool) -> tuple[Decision, str]:
    """The default if it saves much, and otherwise a budget that does."""
    if fits:
        decision = analysis.decide(DEFAULTS)
        plain = decision.planner.plain_bytes
        if decision.peaks.steady <= MUCH * plain or analysis.least_budget > MUCH * plain:
            return decision, "memfit.optimize(model)"
    budget = "auto" if not fits else "50%" if analysis.least_budget <= plain / 2 else "min"
    settings = Settings.checked(budget, None, True, False, None)
    return analysis.decide(settings), f'memfit.optimize(model, budget="{budget}")'


def _room(device: torch.device) -> float:
    try:
        return AUTO_SHARE * available_bytes(device)
    except MemfitError:
        return math.inf


def _measure(
    sandbox: Sandbox, analysis: StepAnalysis, notes: list[str]
) -> list[TimelineEntry] | None:
    """None if it has to be predicted after all."""
    if profiler_events.profiler_is_running():
        if analysis.planner is None:
            raise MemfitError(
                "memfit.profile can't measure inside torch.profiler. Call it outside."
            )
        notes.append("Measuring would wipe the running profiler's trace, so all is predicted.")
        return None
    try:
        return measured_timeline(sandbox, analysis.runners)
    except torch.OutOfMemoryError:
        if analysis.planner is None:
            raise
        notes.append("The step ran out of memory, so its figures are predicted.")
        return None


def _has_sparse_gradient(leaf: torch.Tensor) -> bool:
    return leaf.grad is not None and leaf.grad.is_sparse


def _advice(timeline: list[TimelineEntry], memory: OptimizerMemory | None) -> list[str]:
    """A note, if it is not the activations that take most of the memory."""
    activations = max((entry.breakdown["activations"] for entry in timeline), default=0)
    peak, against = peak_of(timeline), f"the activations ({format_bytes(activations)})"
    if memory and memory.state_bytes + memory.temporary_bytes > activations:
        return [
            f"The optimizer's state ({format_bytes(memory.state_bytes)}) and temporaries "
            f"({format_bytes(memory.temporary_bytes)}) take more than {against}, and "
            "memfit.optimize does not shrink them. memfit.optimize_step spares most temporaries, "
            "and with offload= the state. An 8-bit, factored or sharded optimizer, or fewer "
            "trainable weights, also shrinks it."
        ]
    if peak.breakdown["gradients"] > activations:
        return [
            f"The gradients ({format_bytes(peak.breakdown['gradients'])}) take more than "
            f"{against}, and memfit.optimize does not shrink them. memfit.optimize_step with "
            "in_backward=True does, as do fewer trainable weights, lower precision and sharding."
        ]
    return []
