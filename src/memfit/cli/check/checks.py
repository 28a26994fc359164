"""The checks of numbers and memory. Each also makes sure that memfit had something to do.

Each check but `time` takes four steps, plainly and optimized, with new weights and a new batch in
each. Some tensors must have been replayed, encoded, tiled or offloaded, and the measured peak must
be below the plain one. `time` doubles its batch until a step takes 50 ms, within 4 GiB and a
quarter of the free memory.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import memfit
from memfit.budgets import LEAST_BYTES
from memfit.cli.check import networks, timing
from memfit.cli.check.reference import Reference
from memfit.cli.check.results import FailedError, Figures, Finding, SkippedError
from memfit.cli.check.steps import ANY_SLOWDOWN, require_memory_stats
from memfit.device import backend_of
from memfit.device.link import has_link
from memfit.reports import Row
from memfit.utils.units import format_bytes

_DONE = {"recomputed": "replayed", "code": "encoded", "tiled": "tiled", "offloaded": "offloaded"}


class _Run(NamedTuple):
    """Optimized steps that have agreed with the plain ones."""

    agreement: str
    rows: tuple[Row, ...]
    peaks: list[int]
    plain_bytes: int | None


class Checks:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, backend_of(device)
        self._references: dict[tuple[str, torch.dtype | None], Reference] = {}

    def by_name(self) -> dict[str, Callable[[], Finding]]:
        timed = partial(timing.against_checkpoint, self._device)
        return {
            "conv net: replay": partial(self._replay, "conv net"),
            "conv net: least budget": partial(self._least_budget, "conv net"),
            "conv net: autocast": partial(self._autocast, "conv net"),
            # Kernels are measured once in a process. Coming first, this does so within a budget.
            "transformer: budget": partial(self._half_budget, "transformer"),
            "transformer: replay": partial(self._replay, "transformer"),
            "transformer: autocast": partial(self._autocast, "transformer"),
            "recurrent: replay": partial(self._replay, "recurrent"),
            "recurrent: least budget": partial(self._least_budget, "recurrent"),
            "dropout: replay": self._dropout_replay,
            "codec: dropout masks": partial(self._codec, "dropout", rule="dropout"),
            "codec: ReLU masks": partial(self._codec, "ReLU", rule="relu"),
            "codec: max-pool indices": partial(self._codec, "max pool", rule="max_pool"),
            "tiles: cross-entropy": self._tiles,
            "offload: activations": self._offloaded_activations,
            "offload: weights": self._offloaded_weights,
            "time: conv net": partial(timed, "conv net"),
            "time: transformer": partial(timed, "transformer"),
        }

    def _replay(self, model: str, autocast: torch.dtype | None = None) -> Finding:
        run = self._run(model, autocast, budget="min", max_slowdown=ANY_SLOWDOWN)
        return _saving(run, "recomputed")

    def _dropout_replay(self) -> Finding:
        # With the rule for masks, they would be encoded and not drawn again.
        run = self._run("dropout", budget="min", max_slowdown=ANY_SLOWDOWN, rules=())
        if self._backend.default_generator(self._device) is None:
            raise SkippedError(
                f"{self._device.type} has no generator object, so masks are saved; {run.agreement}"
            )
        # Without a fused kernel, dropout multiplies by its mask.
        masks = tuple(row for row in run.rows if "dropout" in row.op or row.op == "mul")
        return _saving(run._replace(rows=masks), "recomputed")

    def _autocast(self, model: str) -> Finding:
        dtype = next(filter(self._autocasts_to, (torch.bfloat16, torch.float16)), None)
        if dtype is None:
            raise SkippedError(f"{self._device.type} has no autocast to bfloat16 or float16")
        detail, figures = self._replay(model, dtype)
        return Finding(f"{str(dtype).removeprefix('torch.')}: {detail}", figures)

    def _autocasts_to(self, dtype: torch.dtype) -> bool:
        # Where a dtype is missing, some devices raise, and others warn and don't cast.
        ones = torch.ones(8, 8, 1, 1, device=self._device)
        try:
            with warnings.catch_warnings(action="ignore"), torch.autocast(self._device.type, dtype):
                return F.conv2d(ones, ones).dtype == dtype
        except (RuntimeError, AssertionError):
            return False

    def _half_budget(self, model: str) -> Finding:
        require_memory_stats(self._device)
        return self._within(model, (self._reference(model).plain_bytes or 0) // 2)

    def _least_budget(self, model: str) -> Finding:
        require_memory_stats(self._device)
        reference = self._reference(model)
        training = reference.new_training()
        memfit.optimize(training.model, budget=LEAST_BYTES, max_slowdown=ANY_SLOWDOWN)
        try:
            reference.deterministically(training.step)
        except memfit.BudgetError as error:
            least = error.minimum_bytes
        else:
            raise FailedError(f"a budget of {LEAST_BYTES} bytes was not refused")
        return self._within(model, least)

    def _within(self, model: str, budget: int) -> Finding:
        # A step that goes over is to be named here, and not refused at the next.
        run = self._run(model, budget=budget, max_slowdown=ANY_SLOWDOWN, strict=False)
        for step, peak in enumerate(run.peaks, 1):
            if peak > budget:
                raise FailedError(f"step {step} took {peak:,} bytes of a budget of {budget:,}")
        return _saving(run, "recomputed", budget)

    def _codec(self, model: str, rule: str) -> Finding:
        return _saving(self._run(model, recompute=False, rules=[rule]), "code")

    def _tiles(self) -> Finding:
        return _saving(self._run("loss", budget="min", max_slowdown=ANY_SLOWDOWN), "tiled")

    def _offloaded_activations(self) -> Finding:
        self._require_a_link()
        # With nothing to replay, the host is the only way to save, however slow the link is.
        options: dict[str, Any] = {"recompute": False, "rules": (), "max_slowdown": ANY_SLOWDOWN}
        return _saving(self._run("transformer", budget="min", offload=True, **options), "offloaded")

    def _offloaded_weights(self) -> Finding:
        """The weights are no part of a step's rise, so this compares what stays between steps."""
        self._require_a_link()
        require_memory_stats(self._device)
        reference = self._reference("frozen")
        training = reference.new_training()
        before = torch.accelerator.memory_allocated(self._device)
        memfit.offload_weights(training.model, self._device)
        if (freed := before - torch.accelerator.memory_allocated(self._device)) <= 0:
            raise FailedError("no weight has left the device")
        budget = (reference.plain_bytes or 0) + freed // 2
        memfit.optimize(training.model, budget=budget, max_slowdown=ANY_SLOWDOWN)
        agreement = reference.agreement(reference.deterministically(training.trace))
        detail = f"{agreement}; {format_bytes(freed)} of weights on the host"
        return Finding(detail, {"host_bytes": freed})

    def _require_a_link(self) -> None:
        if not has_link(self._device):
            raise SkippedError(f"{self._device.type} has no memory apart from the host's")

    def _reference(self, model: str, autocast: torch.dtype | None = None) -> Reference:
        if (key := (model, autocast)) not in self._references:
            self._references[key] = Reference(networks.NETWORKS[model], self._device, autocast)
        return self._references[key]

    def _run(self, model: str, autocast: torch.dtype | None = None, **options: Any) -> _Run:
        reference = self._reference(model, autocast)
        training = reference.new_training()
        memfit.optimize(training.model, **options)
        trace = reference.deterministically(training.trace)
        rows = memfit.report(training.model).rows
        return _Run(reference.agreement(trace), rows, trace.peaks, reference.plain_bytes)


def _saving(run: _Run, form: str, budget: int | None = None) -> Finding:
    """The report must have tensors in this form, and the allocator must bear it out."""
    count, done = sum(row.form == form for row in run.rows), _DONE[form]
    if not count:
        reason = next((f": {row.reason}" for row in run.rows if row.reason), "")
        raise FailedError(f"nothing was {done}{reason}")
    detail = f"{run.agreement}; {count} tensors {done}"
    figures: Figures = {done: count}
    if run.plain_bytes is None:
        return Finding(f"{detail}; memory not measured", figures)
    # Only a budget in bytes promises anything of the first step, in which kernels are measured.
    peak = max(run.peaks if budget else run.peaks[1:])
    memory = f"{format_bytes(peak)}, plain {format_bytes(run.plain_bytes)}"
    if peak >= run.plain_bytes:
        raise FailedError(f"{count} tensors were to be {done}, but no memory was saved: {memory}")
    figures |= {"optimized_bytes": peak, "plain_bytes": run.plain_bytes}
    if budget:
        memory, figures["budget_bytes"] = f"{memory}, budget {format_bytes(budget)}", budget
    return Finding(f"{detail}; {memory}", figures)
