"""`max_batch_size`.

Running out of memory may kill the process, so the search comes from below. Each size is first
analysed, and its step is run only if it is predicted to fit. What is then measured corrects the
next prediction. The next size is extrapolated from the last two, and grows at most fourfold:

    n          1     4     16    ...   98    99
    load       0.02  0.05  0.17  ...   0.99  predicted above 1, so not run; the answer is 98
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memfit.budgets import AUTO_SHARE, parse_budget
from memfit.device import available_bytes
from memfit.device.peak import peak_bytes
from memfit.errors import BudgetError, MemfitError
from memfit.inference.examples import accepting_a_dict
from memfit.inference.lean import LeanModule
from memfit.optimizers import discovery
from memfit.optimizers.api import check_optimizer, innermost
from memfit.optimizers.partial_step import parameters_of
from memfit.profiling.predicted import predicted_timeline
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step import Arguments, Loss, ProfiledStep
from memfit.profiling.step_analysis import DEFAULTS, StepAnalysis
from memfit.profiling.timeline import peak_of
from memfit.runner.census import Census
from memfit.runner.runner import Runner
from memfit.runner.whole_step import with_slack
from memfit.utils.units import format_bytes

GROWTH = 4
"""The most that one size exceeds the last."""
PRECISION = 0.005
FLAT = 256
"""A step that takes no more at so many times the size does not depend on it."""


def max_batch_size(
    target: Callable[..., Any],
    make_args: Callable[[int], Any],
    budget: int | str,
    *,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
) -> int:
    """The largest `n` for which a step on `make_args(n)` allocates at most `budget`.

    Args:
        target: A module or a function. An optimized one is taken with its settings.
        make_args: Gives a tensor, a tuple of arguments, or a dict, which is read as in `profile`.
        budget: Bytes, a size such as "6GiB", or "auto". As for `optimize`, parameters, inputs and
            the optimizer's state are outside it. The loss is inside.
        loss: As for `profile`.
        optimizer: With one, `budget` is for all of the step, as `memory` is for `optimize`.
    """
    limit = parse_budget(budget)
    if limit == "min" or isinstance(limit, float):
        raise ValueError(
            f'budget={budget!r} depends on the batch size. Give a size such as "6GiB", or "auto".'
        )
    if not callable(make_args):
        raise TypeError(
            "make_args must be a function of the batch size, such as "
            f"lambda n: torch.randn(n, 3, 224, 224), not {make_args!r:.60}."
        )
    if optimizer is not None:
        check_optimizer(optimizer)
        discovery.note_use(optimizer := innermost(optimizer))
    size = None if limit == "auto" else limit
    return largest_batch(target, make_args, size, loss, optimizer=optimizer)


def largest_batch(
    target: Callable[..., Any],
    make_args: Callable[[int], Any],
    limit: int | None,
    loss: Loss | None,
    most: int = sys.maxsize,
    optimizer: Optimizer | None = None,
) -> int:
    """Without a `limit`, in what is free."""
    own = ProfiledStep("max_batch_size", target, (), None, loss).runner
    prober = _Prober(target, make_args, loss, limit, optimizer)
    try:
        first = prober.probe(1)
    except ValueError:  # batch norm may need two samples
        first = prober.probe(2)
    best = _search(prober.probe, first, most) if first.fits else first
    if not best.fits or best.refused:
        needed = best.needed + best.outside
        advice = f'optimize the model {"" if own is None else "anew "}with budget="min"'
        if best.outside > best.needed:
            advice = "call memfit.optimize_step(optimizer, in_backward=True, offload=...)"
        raise BudgetError(
            f"No batch fits a budget of {format_bytes(best.limit + best.outside)}: one of {best.n} "
            f"needs {format_bytes(needed)}. Raise the budget, or {advice}.",
            needed,
        )
    if own and best.runner:
        own.adopt_plans(best.runner)  # another search might end on a slightly larger plan
    return best.n


@dataclass
class _Probe:
    n: int
    limit: int
    needed: int = 0
    outside: int = 0
    """With an optimizer, the bytes beside the call. `limit` and `needed` leave them out."""
    fits: bool = False
    load: float = 0.0
    """Grows with `n`, and is about 1 at the largest that fits."""
    can_predict: bool = False
    """Whether a larger size can be tried without running it."""
    refused: bool = False
    """Whether the model's own budget is out of reach. A share may be in reach at a larger size."""
    runner: Runner | None = None


class _Prober:
    def __init__(
        self,
        target: Any,
        make_args: Callable[[int], Any],
        loss: Loss | None,
        limit: int | None,
        optimizer: Optimizer | None,
    ) -> None:
        self._target, self._make_args, self._loss, self._limit = target, make_args, loss, limit
        self._optimizer, self._correction = optimizer, 1.0
        """The last measured peak over its prediction."""

    def probe(self, n: int) -> _Probe:
        # This sandbox runs no step. It puts back the random numbers that `make_args` draws.
        with Sandbox(ProfiledStep("max_batch_size", self._target, (), None, None)):
            made = self._make_args(n)
        return accepting_a_dict(functools.partial(self._probe, n))(self._target, made, None)

    def _probe(self, n: int, target: Any, args: Any, kwargs: Any) -> _Probe:
        with Sandbox(ProfiledStep("max_batch_size", target, args, kwargs, self._loss)) as sandbox:
            probe = _Probe(n, self._limit or int(AUTO_SHARE * available_bytes(sandbox.device)))
            try:
                if sandbox.step.lean:
                    _fill_in_lean(probe, sandbox.step.lean, sandbox.step.arguments())
                else:
                    self._fill_in(probe, sandbox)
            except torch.OutOfMemoryError:
                probe.fits, probe.needed = False, max(probe.needed, probe.limit + 1)
        return probe

    def _fill_in(self, probe: _Probe, sandbox: Sandbox) -> None:
        step, own = sandbox.step, sandbox.step.runner
        analysis = StepAnalysis(sandbox, own.settings if own else DEFAULTS)
        planner, predicted, least_load = analysis.planner, 0, None
        stepping = self._leave_room(probe, sandbox, analysis) if self._optimizer else 0
        if stepping > probe.limit or probe.limit <= 0:
            probe.needed = max(stepping, analysis.least_budget if planner else 1)
            return
        if planner:  # without a backward pass there is no prediction, and the step is just run
            decision = analysis.call.runner.last_decision() if own else None
            probe.can_predict, probe.runner = True, analysis.call.runner if own else None
            predicted = peak_of(predicted_timeline(analysis, decision)).bytes
            predicted = max(predicted, decision.peaks.first if decision else 0)
            probe.needed = math.ceil(predicted * self._correction)
            if own and decision and decision.planner.budget_bytes is not None:
                is_share, inner = bool(own.settings.limit.share), planner.budget_bytes or 0
                is_sure = decision.planner.admits(decision.peaks.first)
                probe.refused = own.settings.strict and not is_sure
                if not is_share and inner <= probe.limit:  # plans fill it, whatever the size
                    ceiling = inner if own.settings.strict else probe.limit
                    least_load = analysis.least_budget / ceiling
                if probe.refused and not is_share:
                    probe.needed = analysis.least_budget
                    return
            if probe.needed > probe.limit:
                return
        sandbox.reset()
        arguments = step.arguments()
        run = sandbox.tracker.tracking()(lambda: step.run(arguments, probe.runner))
        probe.needed = peak_bytes(run, sandbox.device)
        self._correction = probe.needed / predicted if predicted else 1.0
        probe.fits, probe.load = (
            probe.needed <= probe.limit,
            least_load or probe.needed / probe.limit,
        )

    def _leave_room(self, probe: _Probe, sandbox: Sandbox, analysis: StepAnalysis) -> int:
        """Take the rest of the step off the limit. Returns what the optimizer's step takes."""
        assert self._optimizer
        inputs, modules = sandbox.step.inputs, sandbox.tracker.names.modules.values()
        leaves = [leaf for leaf in sandbox.leaves.values() if not any(leaf is x for x in inputs)]
        if set(map(id, leaves)).isdisjoint(map(id, parameters_of(self._optimizer))):
            raise MemfitError(
                "The optimizer has none of the parameters that this step trains. Pass the one that "
                "was made from this model's parameters."
            )
        census = Census(sandbox.device, leaves, nn.ModuleList(modules), inputs)
        if self._limit is None:
            probe.outside = census.coming()  # the rest is there already
        elif analysis.planner and analysis.planner.settings.limit.step_bytes:
            probe.outside = analysis.planner.analysis.occupancy.outside
        else:
            probe.outside = with_slack(census.outside())
        probe.limit -= probe.outside
        return sum(census.stepping().values())


def _fill_in_lean(probe: _Probe, lean: LeanModule, arguments: Arguments) -> None:
    """For optimized inference, whose schedule comes with a measured peak."""
    case, _ = lean.prepare(*arguments)
    is_share = isinstance(lean.options.budget, float)
    probe.needed, probe.can_predict, probe.refused = case.schedule.peak, True, not case.fits
    probe.fits = probe.needed <= probe.limit and (case.fits or is_share)
    probe.load = probe.needed / probe.limit
    if case.limit and case.limit <= probe.limit and not is_share:
        probe.load = case.minimum_bytes / case.limit


def _search(probe: Callable[[int], _Probe], first: _Probe, most: int) -> _Probe:
    fitting, too_large, expected = [first], math.inf, 0.0
    while too_large > (1 + PRECISION) * fitting[-1].n + 1 and fitting[-1].n < most:
        last = fitting[-1]
        for small in fitting:
            if last.n >= FLAT * small.n and last.load <= small.load:
                raise ValueError(
                    f"A step on make_args({last.n}) takes no more memory than one on "
                    f"make_args({small.n}). make_args must make a batch of the size it is given."
                )
        aim = _extrapolate(fitting[-2:])
        if aim < last.n + 1 and not last.can_predict:
            break
        # Memory may grow faster than it has so far, so go half the way until a guess has held.
        is_trusted = abs(expected - last.load) <= 0.01 * last.load
        n = int(min(aim if is_trusted else (last.n + aim) / 2, GROWTH * last.n))
        n = min(max(n, last.n + 1, int((1 + PRECISION) * last.n)), most)
        n = n if n < too_large else int(last.n + too_large) // 2
        expected = last.load + (1 - last.load) * (n - last.n) / max(aim - last.n, 1e-9)
        if (result := probe(n)).fits:
            fitting.append(result)
        else:
            too_large = n
    return fitting[-1]


def _extrapolate(probes: list[_Probe]) -> float:
    """The size at which the load reaches 1: on a line, or on a power where that comes sooner."""
    before, last = probes[0], probes[-1]
    if before is last:
        return last.n / max(last.load, 1 / GROWTH)
    if last.load <= before.load:
        return 2.0 * GROWTH * last.n
    line = last.n + (1 - last.load) * (last.n - before.n) / (last.load - before.load)
    power = math.log(last.load / max(before.load, 1e-12)) / math.log(last.n / before.n)
    return float(last.n * last.load ** (-1 / power)) if power > 1 else line
