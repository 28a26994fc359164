"""Deciding which steps to measure, and learning from those that took more than their plan.

    a node was other than guessed     its memory is noted, and the next call is analyzed anew
    the loss took more than guessed   later plans leave it that room, under `memory`
    the step took more anyway         all later plans leave room for the difference
    a budget was tried in hope        from now on it has to fit the estimates at their most

If nothing fits then, the next call is refused like any other. A step that has gone over says so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from memfit.analysis.observed import note_rise
from memfit.analysis.occupancy import Findings, Occupancy
from memfit.device import HOST, backend_of
from memfit.device.gauge import Stats
from memfit.device.threads import wait_for_autograd
from memfit.runner.checking.meter import meter_for
from memfit.runner.checking.step import StepCheck
from memfit.runner.notices import Notices
from memfit.runner.settings import Settings
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

CLOSE_CHECKS = 2
"""For each plan. Its first step starts with nothing kept, and its second is like all later ones."""
MOST_TRIES = 8
NEARLY = 0.97
"""Of the room. The next analysis may find a slightly larger minimum, which has to fit too."""
TOLERANCE, TOLERATED_BYTES = 0.01, 2**15
"""For a loss's scalars, a copy of the random state and the like."""
_has_company = ContextVar("has_company", default=False)


@contextmanager
def outside_budgets() -> Iterator[None]:
    """For work in a backward pass that has a budget of its own, which no check could tell apart."""
    token = _has_company.set(True)
    try:
        yield
    finally:
        _has_company.reset(token)


@dataclass
class Measurements:
    """The close checks under one plan."""

    count: int = 0
    size: int = 0
    """The most elements that the inputs have had."""
    nbytes: int | None = None
    """The last peak at that size."""
    calls: int = 0
    """How many have started. Some never come to a backward pass that could be read."""
    largest_tried: int = 0

    def start(self, size: int) -> bool:
        """Returns whether a call whose inputs have so many elements is to be checked closely."""
        is_larger, self.largest_tried = size > self.largest_tried, max(size, self.largest_tried)
        self.calls += 1
        return is_larger or (self.count < CLOSE_CHECKS and self.calls <= MOST_TRIES)

    def at(self, size: int) -> int | None:
        return self.nbytes if size == self.size else None

    def add(self, size: int, nbytes: int | None) -> None:
        self.count += 1
        if size >= self.size:
            self.size, self.nbytes = size, nbytes


class Expectation(NamedTuple):
    """What a step was to take."""

    measurements: Measurements
    size: int
    planned_bytes: int
    room: int | None
    """The most that its limit allows the call. None also if the step says nothing about that."""
    occupancy: Occupancy
    staying_bytes: int = 0
    """Of its gradients and outputs, when it is over."""
    loss_bytes: int = 0
    """The room that it has for a loss."""
    find_minimum: Callable[[], int] | None = None
    is_in_doubt: bool = False
    teaches: bool = True
    """Whether later steps will be like it."""


class Checker:
    def __init__(self, settings: Settings, notices: Notices) -> None:
        self._limit, self._is_strict, self._notices = settings.limit, settings.strict, notices
        self.findings = Findings()
        self.device: torch.device | None = None
        """Where the last call's activations were."""
        self._once = 0
        """The part of what is unforeseen that only a process's first step takes."""
        self._has_judged = False
        self.is_suspicious = False
        """Whether a glance has seen too much. The next call is recorded, to measure its nodes."""
        self._is_alone = False
        """Whether the last close check has found no other nodes' memory in the backward pass."""
        self._looked_into = 0
        """The highest rise that a glance has seen."""
        self._peak_seen: int | None = None

    def adopt(self, other: Checker) -> None:
        self.findings = other.findings._replace(unforeseen=other.findings.unforeseen - other._once)

    def prepare(self, tensors: Iterable[Tensor]) -> None:
        """Before the first call. `tensors` are some of its inputs and weights."""
        self.device = device = likely_device(tensors)
        if self._limit.has_figure and not backend_of(device).is_host:
            before = Stats(device).current
            backend_of(device).take_lasting_workspaces(device)
            wait_for_autograd(device)  # or the tensors of that pass would count as workspaces
            taken = max(Stats(device).current - before, 0)
            # They are part of this step's rise. The other limits go by what is held or free.
            if not (self._limit.adapts_to_the_device or self._limit.share):
                self.findings = self.findings._replace(unforeseen=self.findings.unforeseen + taken)
                self._once = taken

    def start(self, known: Measurements | None, size: int) -> StepCheck | None:
        """Before a call whose inputs have so many elements. `known` is of its plan, if any."""
        assert self.device
        is_close = known is None or known.start(size) or self.is_suspicious
        if _has_company.get() and not self._limit.step_bytes:
            return None
        if not is_close and (backend_of(self.device).is_host or not self._limit.has_figure):
            return None
        if (meter := meter_for(self.device)) is None:
            return None
        check = StepCheck(meter, self.device, is_close, self._limit.step_bytes is not None)
        self._look_between_steps(check)
        return check

    def _look_between_steps(self, check: StepCheck) -> None:
        memory, seen, self._peak_seen = self._limit.step_bytes, self._peak_seen, None
        if (
            memory
            and seen is not None
            and (check.peak_before or 0) > max(seen, _with_slack(memory))
        ):
            self._notices.warn(
                "between",
                f"torch has held {format_bytes(check.peak_before or 0)} between two steps, where "
                f"memory is {format_bytes(memory)}. No plan covers what runs there, such as "
                "evaluation or generation. Give that a smaller batch.",
            )

    def judge(self, check: StepCheck, expected: Expectation) -> None:
        """As a backward pass ends."""
        occupancy, taken, calls = expected.occupancy, check.rise, expected.occupancy.calls
        if self._limit.step_bytes and not backend_of(check.device).is_host:
            taken += check.start - occupancy.outside
            self._peak_seen = Stats(check.device).peak
        else:
            taken -= self._outside_the_call(check.left - expected.staying_bytes, occupancy)
        self._has_judged = True
        if check.is_close:
            expected.measurements.add(expected.size, check.rise if check.is_whole else None)
            self.is_suspicious = False
            self._is_alone = check.rise_of_the_pass <= _with_slack(check.rise)
        if expected.room is None and self._limit.has_figure:
            return
        has_learnt = self._note_nodes(check, expected)
        if expected.room is None or not self._limit.has_figure:
            return
        room, planned = calls * expected.room, calls * expected.planned_bytes
        is_over = taken > _with_slack(room)
        if not check.is_own:
            self._suspect(taken, is_over)
        elif expected.teaches:
            has_learnt |= self._note_loss(check, expected)
            if not has_learnt and (is_over or taken > _with_slack(planned)):
                self._learn(expected, taken // calls, is_over)
        if is_over and (check.is_own or self._is_alone):
            self._say_so(taken, room, occupancy)
        elif (measuring := self._measuring_over(check, expected)) is not None:
            self._notices.warn(
                "measuring",
                f"measuring a new call's kernels took {format_bytes(measuring)} more than the "
                "limit for a moment, beside tensors that could not be freed. Later steps do not.",
            )
        elif check.is_close and not check.is_whole and expected.is_in_doubt:
            self._notices.warn(
                "hidden",
                "this plan rests on guesses, and an earlier peak hides what the step really takes. "
                "Call torch.accelerator.reset_peak_memory_stats() before the first step.",
            )

    def _outside_the_call(self, lasting: int, occupancy: Occupancy) -> int:
        """How many of the bytes that a step has left behind are not the call's.

        An optimizer may make its state in backward, and the loop may clear gradients after the
        forward pass, to have them made anew. `memory` has counted both beside the call.
        """
        if self._limit.step_bytes:
            parts = occupancy.outside_parts
            most = parts.get("gradients", 0) + parts.get("optimizer_state", 0)
        else:
            most = 0 if self._has_judged else lasting
        return max(min(lasting, most), 0)

    def _note_nodes(self, check: StepCheck, expected: Expectation) -> bool:
        """Whether that calls for a new plan."""
        matters, has_learnt = _with_slack(expected.planned_bytes) - expected.planned_bytes, False
        for guess, rise in check.observed:
            is_first = note_rise(guess, rise)
            has_learnt |= rise > guess.rise + matters or (is_first and rise < guess.rise - matters)
        if has_learnt and (self._limit.has_figure or self._limit.seeks_least):
            logger.info(
                "A backward pass has shown what its kernels take, so the plan is corrected."
            )
            self.findings = self.findings._replace(observations=self.findings.observations + 1)
        return has_learnt

    def _suspect(self, taken: int, is_over: bool) -> None:
        """A glance can't tell whose memory it sees, so it only asks for a close check."""
        if is_over and taken > _with_slack(self._looked_into):
            self.is_suspicious, self._looked_into = True, taken

    def _note_loss(self, check: StepCheck, expected: Expectation) -> bool:
        """A first step keeps nothing, so it shows a dear loss before that can do harm."""
        loss = check.loss or 0
        matters = _with_slack(expected.planned_bytes) - expected.planned_bytes
        if expected.occupancy.calls > 1 or loss <= expected.loss_bytes + matters:
            return False
        logger.info("The loss has taken %s, so the plan is corrected.", format_bytes(loss))
        self.findings = self.findings._replace(loss=max(self.findings.loss, loss))
        return True

    def _learn(self, expected: Expectation, taken: int, is_over: bool) -> None:
        """Where in the step the difference lies is not known."""
        before, room = expected.occupancy.findings, expected.room or 0
        unforeseen = before.unforeseen + taken - expected.planned_bytes
        # Plain PyTorch takes the difference too, so the room of a share is about to grow.
        if is_over and expected.find_minimum and self._limit.share is None:
            own = expected.find_minimum() - before.unforeseen
            if own + unforeseen > room:
                # The next call is refused. The size that it names has to hold under any plan.
                unforeseen = taken
            elif not before.is_hopeful:  # correcting it once has not helped
                unforeseen = max(unforeseen, int(NEARLY * room) - own)
        now = self.findings
        self.findings = now._replace(
            unforeseen=max(now.unforeseen, unforeseen),
            is_hopeful=now.is_hopeful and not is_over,
        )
        if self.findings != now:
            logger.info("A step has taken %s, so the plan is corrected.", format_bytes(taken))

    def _measuring_over(self, check: StepCheck, expected: Expectation) -> int | None:
        taken, occupancy, limit = check.measuring, expected.occupancy, expected.room or 0
        if memory := self._limit.step_bytes:
            # The optimizer's state need not be there yet.
            there = occupancy.outside - occupancy.outside_parts.get("optimizer_state", 0)
            taken += there if backend_of(check.device).is_host else check.start
            limit = memory
        return taken - limit if taken > _with_slack(limit) else None

    def _say_so(self, taken: int, room: int, occupancy: Occupancy) -> None:
        name, limit = "budget", room
        if memory := self._limit.step_bytes:
            name, limit, taken = "memory", memory, taken + occupancy.outside
            if taken <= _with_slack(memory):  # the room was only lowered for fragmentation
                return
        otherwise = "raises BudgetError" if self._is_strict else "takes the smallest plan"
        self._notices.warn(
            f"overshoot {occupancy.findings}",
            f"a step took {format_bytes(taken)}, over its {name} of {format_bytes(limit)}. Only "
            f"running it could show that. The next step plans for it, or {otherwise}.",
        )


def _with_slack(nbytes: int) -> int:
    return nbytes + max(int(TOLERANCE * nbytes), TOLERATED_BYTES)


def likely_device(tensors: Iterable[Tensor]) -> torch.device:
    devices = [tensor.device for tensor in tensors]
    accelerator = None if devices else torch.accelerator.current_accelerator()
    if accelerator and Stats(accelerator).current:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return next((device for device in devices if device != HOST), HOST)
