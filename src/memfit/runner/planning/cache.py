"""The plans of one optimized model or function: finding them again, and making new ones.

There are two keys, because a call's kind is certain only once it has run:

    before a call    its `Inputs`    a guess at the entry whose plan it should follow
    after it         its tape        the entry that it really belongs to, analyzed if it is new

An entry also serves the calls that differ from its own in sizes alone, within a factor of `REACH`.
"""

from __future__ import annotations

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeVar

from torch import Tensor

from memfit.analysis.analysis import Analysis
from memfit.analysis.ledger import Sizes
from memfit.analysis.occupancy import Findings
from memfit.budgets import AUTO_SHARE, LEAST_BYTES
from memfit.device import backend_of
from memfit.plan import Plan
from memfit.runner.checking.checker import Measurements
from memfit.runner.following import TraceChoice
from memfit.runner.planning import tilings
from memfit.runner.planning.forecast import Bounds, Forecast
from memfit.runner.planning.inputs import Inputs
from memfit.runner.planning.planner import Decision, Planner
from memfit.runner.planning.resizing import Resizer
from memfit.runner.settings import Settings
from memfit.tiling.tiler import Tiling
from memfit.utils.collector import without_collecting
from memfit.utils.log import logger
from memfit.utils.units import format_bytes

Key = TypeVar("Key")
Item = TypeVar("Item")
REMEMBERED = 48
"""How many kinds of call keep their plans."""
SPARE_BLOCKS = 40
"""Two of a caching allocator's segments, in unsplit blocks. They may be all but empty."""
REACH = 4
"""By what factor inputs may be larger or smaller than those of the entry that serves them."""
NEAR = 1.25
"""The same where a size matters in ways that can't be estimated."""
TRIED = 3
"""How many of the nearest entries are tried, before a call is measured."""
SETTLED = 32
"""After so many calls in a row at one size, a plan that is made for it is worth its price."""
MOST_GROWTH = 20
"""A value that has grown by more, from nothing perhaps, says little about its kernels."""
LOWERING = 0.93
"""The share of a plan's peak that is tried next, after memory has run out under it."""
SHORTER = 0.9
"""Of another path's plain peak."""
NEGLIGIBLE = 0.002
"""Dropped outputs that are less than this share of the plain peak are taken to be held."""


class CacheEntry:
    """All calls with one tape, and those at other sizes that it serves.

    Whether the caller holds on to outputs such as logits or a key-value cache shows only when
    backward starts. So that is when a plan is made, and each call expects what the last one did.
    """

    def __init__(
        self, analysis: Analysis, settings: Settings, inputs: Inputs, forecast: Forecast
    ) -> None:
        """Entries whose calls differ in sizes alone share one `forecast`."""
        self.analysis, self.settings = analysis, settings
        self.inputs, self.forecast = inputs, forecast
        self.optional = frozenset(analysis.survivors.keys() - analysis.roots)
        """What a budget may count on the caller to drop: all but what the loss is taken of."""
        limit = settings.limit
        self.observed = self.optional if limit.seeks_least else frozenset(analysis.survivors)
        """The outputs of which it matters whether the caller still holds them."""
        self._start_over(None)
        if limit.step_bytes and self.holding_all.fills_the_device:
            # A limit that is the device's own size leaves no room for fragmentation.
            # The outputs are part of the call, so what they hold now is free for its plan.
            free = (self.holding_all.situation.free_bytes() or 0) + self.holding_all.held_bytes
            spare = SPARE_BLOCKS * backend_of(analysis.device).unsplit_bytes
            free = max(min(int(AUTO_SHARE * free), free - spare), LEAST_BYTES)
            if free < (self.holding_all.budget_bytes or 0):
                self._start_over(free)
        self.traces = TraceChoice(analysis.trace)
        self.proposals: list[Tiling] | None = None
        """The other tilings that are still to be tried."""
        self.calls_since_seen = 0
        self.predecessor: CacheEntry | None = None
        """The entry that has discovered what to tile, if this one is what it proposed."""
        self.is_on_trial = self.is_superseded = False

    def _start_over(self, room: int | None) -> None:
        self._room = room
        self.holding_all = Planner(self.analysis, self.settings, frozenset(), room)
        self._planners = {frozenset[int](): self.holding_all}
        self.decisions: dict[Planner, Decision] = {}
        self.resizers: dict[Planner, Resizer] = {}
        self.expected: Decision | None = None
        self._measurements: dict[int, Measurements] = {}

    def measurements_of(self, decision: Decision) -> Measurements:
        return self._measurements.setdefault(id(decision.plan), Measurements())

    def distance_to(self, inputs: Inputs) -> float:
        """The factor between these inputs and its own. It is infinite if it can't serve them."""
        expected, settings = self.expected, self.settings
        if not (expected and expected.fits) or settings.planner:
            return math.inf
        least, most = inputs.factors_over(self.inputs)
        shrinking = growth = float(REACH)
        if expected.is_idle:  # a larger call may have time to spare for recomputing
            shrinking = sys.maxsize
            growth = sys.maxsize if settings.limit.is_given else NEAR
        elif self.analysis.convolves and not settings.plans_suit_any_size:  # noqa: SIM102
            # Other libraries pick among algorithms whose workspaces have nothing in common.
            if not backend_of(self.analysis.device).convolves_with_onednn:
                shrinking, growth = NEAR, 1
        is_within = least * shrinking >= 1 and most <= growth
        return max(most, 1 / least) if is_within else math.inf

    def lower(self, failed: Decision) -> None:
        """Memory has run out under this plan, so the next must take less, if any can."""
        room = int(LOWERING * failed.peaks.first)
        logger.info("Memory ran out, so the next plan aims for %s.", format_bytes(room))
        lowered = Planner(self.analysis, self.settings, failed.planner.dropped, room)
        self._start_over(room if lowered.surely_fits else max(room, lowered.minimum_bytes))

    def planner_for(self, dropped: frozenset[int]) -> Planner:
        sizes = self.analysis.survivors
        if sum(sizes[value] for value in dropped) < NEGLIGIBLE * self.holding_all.plain_bytes:
            return self.holding_all
        if dropped not in self._planners:
            self._planners[dropped] = Planner(self.analysis, self.settings, dropped, self._room)
        return self._planners[dropped]

    def planner_for_a_caller_like(self, other: Decision) -> Planner:
        """`other` is for another tape, whose values have other indices."""
        holds_them = other.planner.dropped <= other.analysis.roots
        return self.planner_for(frozenset() if holds_them else self.optional)

    def minimum_bytes(self, decision: Decision) -> int:
        """The least budget that works for a caller who drops what this one did."""
        dropped = decision.planner.dropped
        if self.predecessor:
            return self.predecessor.planner_for_a_caller_like(decision).minimum_bytes
        least = self.planner_for(dropped & self.optional).minimum_bytes
        if dropped - self.optional:
            return least
        return min(least, max(decision.peaks.first, LEAST_BYTES))


class Resized(NamedTuple):
    """A call that an entry of other sizes serves."""

    inputs: Inputs
    sizes: Sizes
    fit: Decision | None
    """None where any size takes the entry's own plan."""


class Prediction(NamedTuple):
    """What a call is expected to be."""

    entry: CacheEntry | None = None
    plan: Decision | None = None
    resized: Resized | None = None
    """The last call with such inputs, if that was not the entry's own."""
    may_bypass: bool = False
    tiling: Tiling | None = None
    on_trial_for: CacheEntry | None = None
    """The entry that has proposed that tiling."""


class PlanCache:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.made = 0
        self._by_tape: OrderedDict[Hashable, CacheEntry] = OrderedDict()
        self._by_inputs: OrderedDict[Inputs, tuple[CacheEntry, Resized | None]] = OrderedDict()
        self._latest: CacheEntry | None = None
        self._last_resized: Resized | None = None
        self._repeats = 0
        """How often in a row that has come again."""

    def predict(self, inputs: Inputs, parameters: Iterable[Tensor]) -> Prediction:
        """Before a call. Without a plan it keeps nothing, and gets one when it has its sizes."""
        prediction = self._predict(inputs)
        if (entry := prediction.entry) is None:
            return prediction._replace(tiling=tilings.discovery(self.settings, parameters))
        tiling, is_larger = entry.analysis.tiling, inputs.factors_over(entry.inputs)[1] > 1
        is_fitted = prediction.plan is not None and prediction.plan.bounds is not None
        if is_larger and not (self.settings.plans_suit_any_size or is_fitted):
            # What was left whole may no longer fit.
            anew = tilings.discovery(self.settings, parameters)
            if entry.predecessor or anew is None:
                return prediction if anew is None else Prediction(tiling=anew)
            tiling = replace(anew, scales=tiling.scales) if tiling else anew
        elif tiling and entry.expected and not is_larger:
            if entry.proposals is None and not entry.predecessor:
                entry.proposals = without_collecting(tilings.proposals, entry.expected)
            if entry.proposals:
                return Prediction(tiling=entry.proposals.pop(0), on_trial_for=entry)
        return prediction._replace(tiling=tiling)

    def judge(self, trial: CacheEntry, decision: Decision) -> None:
        """Later calls take either the proposed tiling, or that of the entry which proposed it."""
        before, trial.is_on_trial = trial.predecessor, False
        assert before
        is_better = decision.fits
        if self.settings.limit.seeks_least:  # the estimate may have got its memory wrong
            least = before.planner_for_a_caller_like(decision).minimum_bytes
            is_better = decision.peaks.first <= (1 + 2 * tilings.WORTH) * least
            if before.expected and tilings.is_too_slow(before.expected):
                is_better |= decision.slowdown < before.expected.slowdown
        loser, winner = (before, trial) if is_better else (trial, before)
        winner.proposals = before.proposals
        loser.is_superseded = True
        for inputs in [key for key, (entry, _) in self._by_inputs.items() if entry is loser]:
            del self._by_inputs[inputs]
        self._by_inputs[winner.inputs], self._latest = (winner, None), winner

    def _predict(self, inputs: Inputs) -> Prediction:
        entry, resized = self._by_inputs.get(inputs, (None, None))
        takes_any = self.settings.plans_suit_any_size
        if self._has_settled(inputs):
            return Prediction()
        if entry and (takes_any or not (resized or entry.forecast.depends_on_data)):
            is_idle = bool(entry.expected and entry.expected.is_idle)
            return Prediction(entry, entry.expected, resized, is_idle)
        for near in self._nearest(inputs, entry or self._latest):
            assert near.expected
            if takes_any or not (bounds := near.forecast.bounds(inputs.dims)):
                # Limits keep a budget in bytes. A share may have shrunk by any amount.
                is_safe = takes_any or self.settings.limit.share is None
                return Prediction(near, near.expected if is_safe else None)
            resizer = self.resizer(near, near.expected.planner)
            if (fit := resizer.fit(bounds, inputs.shapes, refills=False)).fits:
                return Prediction(near, fit)
        return Prediction(entry, entry.expected) if entry and not resized else Prediction()

    def go_on(
        self, entry: CacheEntry, plan: Decision, inputs: Inputs, sizes: Sizes
    ) -> Resized | None:
        """After a call that has followed a plan at other sizes, if it can stay with that plan."""
        if self.settings.plans_suit_any_size:
            return Resized(inputs, sizes, None)
        if not (bounds := self._note(entry, inputs, sizes)):
            return None
        if not (plan.bounds and plan.bounds.contain(bounds.upper)):
            plan = self.resizer(entry, plan.planner).check(plan.plan, bounds, inputs.shapes)
        return Resized(inputs, sizes, plan) if plan.fits else None

    def take_over(
        self, inputs: Inputs, sizes: Sizes, is_like: Callable[[Analysis], bool]
    ) -> tuple[CacheEntry, Resized] | None:
        """After a call that has kept nothing: an entry that serves it, so that none is measured."""
        if self._has_settled(inputs):
            return None
        for entry in self._nearest(inputs, None, is_like):
            assert entry.expected
            if self.settings.plans_suit_any_size:
                return entry, Resized(inputs, sizes, None)
            if bounds := self._note(entry, inputs, sizes):
                resizer = self.resizer(entry, entry.expected.planner)
                fit = resizer.fit(bounds, inputs.shapes, refills=True)
                if fit.fits and not fit.is_outdated:
                    return entry, Resized(inputs, sizes, fit)
        return None

    def refit(self, entry: CacheEntry, planner: Planner, call: Resized) -> Resized:
        """When backward starts, for a caller who holds other outputs than was expected."""
        if call.fit is None or call.fit.planner is planner:
            return call
        raw = entry.analysis.own_bytes(call.sizes.values)
        resizer, bounds = self.resizer(entry, planner), Bounds(raw, raw)
        fit = resizer.fit(bounds, call.inputs.shapes, refills=True, insist=True)
        return call._replace(fit=fit)

    def beside_gradients(
        self, entry: CacheEntry, planner: Planner, call: Resized | None
    ) -> Decision:
        """For a call whose backward pass comes after another's, where its plan foresaw none."""
        room = max((planner.budget_bytes or 0) - entry.analysis.gradient_bytes, LEAST_BYTES)
        lowered = Planner(entry.analysis, self.settings, planner.dropped, room)
        decision = without_collecting(lowered.decide, self._hints(lowered, self._relatives(entry)))
        decision.log("more calls share the memory than before")
        if call is None:
            return decision
        raw = entry.analysis.own_bytes(call.sizes.values)
        resizer = Resizer(decision, [])
        return resizer.fit(Bounds(raw, raw), call.inputs.shapes, refills=True, insist=True)

    def resizer(self, entry: CacheEntry, planner: Planner) -> Resizer:
        if planner not in entry.resizers:
            hints = self._hints(planner, self._relatives(entry))
            entry.resizers[planner] = Resizer(self.decide(entry, planner), hints)
        return entry.resizers[planner]

    def expect(self, inputs: Inputs, entry: CacheEntry, resized: Resized | None) -> None:
        """The next call with these inputs is likely to be like this one."""
        last = self._last_resized
        self._repeats = self._repeats + 1 if resized and last and resized[:2] == last[:2] else 0
        self._latest, self._last_resized = entry, resized
        if not self._must_expect_less(inputs, entry):
            _remember(self._by_inputs, inputs, (entry, resized and resized._replace(fit=None)))

    def _must_expect_less(self, inputs: Inputs, entry: CacheEntry) -> bool:
        """Under a share, a short path would exceed its budget by following a long one's plan.

        So where the same inputs take either, calls start as the short one, while that still comes.
        """
        other = self._by_inputs.get(inputs, (None,))[0]
        entry.calls_since_seen = 0
        if other is None or other is entry or self.settings.limit.share is None:
            return False
        other.calls_since_seen += 1
        is_shorter = other.holding_all.plain_bytes < SHORTER * entry.holding_all.plain_bytes
        is_other_path = other.analysis.tiling == entry.analysis.tiling and (
            other.analysis.outline != entry.analysis.outline
        )
        return is_shorter and is_other_path and other.calls_since_seen < SETTLED

    def is_known(self, tape: Hashable) -> bool:
        return tape in self._by_tape

    def entry_for(
        self, tape: Hashable, inputs: Inputs, analyze: Callable[[], Analysis]
    ) -> CacheEntry:
        entry = self._by_tape.get(tape)
        if entry is None or (entry.expected and entry.expected.is_outdated):
            self._by_tape.pop(tape, None)
            analysis = analyze()
            entry = CacheEntry(analysis, self.settings, inputs, self._forecast(analysis, inputs))
            entry.forecast.add(inputs.dims, analysis.own_bytes(analysis.value_bytes))
        _remember(self._by_tape, tape, entry)
        return entry

    def _has_settled(self, inputs: Inputs) -> bool:
        last = self._last_resized
        return self._repeats >= SETTLED and last is not None and last.inputs == inputs

    def _forecast(self, analysis: Analysis, inputs: Inputs) -> Forecast:
        for other in self._by_tape.values():
            if other.inputs.rest == inputs.rest and other.analysis.outline == analysis.outline:
                return other.forecast
        return Forecast()

    def _nearest(
        self,
        inputs: Inputs,
        like: CacheEntry | None,
        is_like: Callable[[Analysis], bool] = lambda _: True,
    ) -> Iterator[CacheEntry]:
        """Those that may serve these inputs. Any that ran the same ops as `like` come first."""
        distances = {entry: entry.distance_to(inputs) for entry in self._by_tape.values()}
        near = [entry for entry, distance in distances.items() if distance < math.inf]
        near.sort(key=lambda e: (bool(like and e.forecast is not like.forecast), distances[e]))
        near.sort(key=lambda entry: entry.is_superseded)
        return islice((entry for entry in near if is_like(entry.analysis)), TRIED)

    def _note(self, entry: CacheEntry, inputs: Inputs, sizes: Sizes) -> Bounds | None:
        """A call's true sizes, if an estimate for them can be trusted."""
        if entry.distance_to(inputs) == math.inf or not entry.analysis.has_order_of(sizes.saves):
            return None
        raw = entry.analysis.own_bytes(sizes.values)
        entry.forecast.add(inputs.dims, raw)
        return Bounds(raw, raw) if entry.analysis.ledger.growth(raw).max() <= MOST_GROWTH else None

    def adopt(self, other: PlanCache) -> None:
        for tape, entry in other._by_tape.items():
            _remember(self._by_tape, tape, entry)

    def has_seen(self, outline: Hashable) -> bool:
        return any(entry.analysis.outline == outline for entry in self._by_tape.values())

    def decide(self, entry: CacheEntry, planner: Planner) -> Decision:
        if planner not in entry.decisions:
            relatives = self._relatives(entry)
            # A search that only showed that the call can fit is a poor guide to the best plan.
            is_first = entry.expected is None and len(relatives) == len(entry.decisions)
            hints = self._hints(planner, relatives)
            # Other tiles call for another plan, and so does a node that is not as it was guessed.
            seen = {each.analysis.occupancy.findings.observations for each in relatives}
            is_corrected = entry.analysis.occupancy.findings.observations not in seen
            may_adjust = not (is_first or entry.predecessor or is_corrected)
            decision = without_collecting(planner.decide, hints, may_adjust)
            entry.decisions[planner] = decision
            is_new = decision.searched and not (decision.keeps_all or is_first)
            self.made += not relatives or is_new
            decision.log(_reason_for(entry))
        return entry.decisions[planner]

    def _relatives(self, entry: CacheEntry) -> list[Decision]:
        return [
            decision
            for other in self._by_tape.values()
            if other.analysis.outline == entry.analysis.outline
            for decision in other.decisions.values()
        ]

    def _hints(self, planner: Planner, relatives: list[Decision]) -> list[Plan]:
        def distance(other: Decision) -> float:
            return abs(math.log((other.planner.plain_bytes + 1) / (planner.plain_bytes + 1)))

        # A plan that keeps everything says nothing about what is best dropped.
        useful = sorted((other for other in relatives if not other.keeps_all), key=distance)
        return [d.plan for d in useful[:3] + [other for other in useful[3:] if other.searched]]

    def can_fit(self, entry: CacheEntry) -> bool:
        """Whether a plan fits for some caller. This searches only if it has to."""
        if entry.expected and entry.expected.fits:
            return True
        planners = dict.fromkeys([entry.planner_for(entry.optional), entry.holding_all])
        if any(planner.surely_fits for planner in planners):
            return True
        return any(self.decide(entry, planner).fits for planner in planners)


def _reason_for(entry: CacheEntry) -> str:
    if entry.holding_all.is_lowered:
        return "the device has less room than the limit"
    if entry.predecessor:
        return "other tiles are tried"
    if entry.analysis.occupancy.findings != Findings() and len(entry.decisions) == 1:
        return "it is corrected by what the device has shown"
    if len(entry.decisions) > 1:
        return "the caller holds other outputs"
    return f"a new kind of call, with inputs {[tuple(shape) for shape in entry.inputs.shapes]}"


def _remember(cache: OrderedDict[Key, Item], key: Key, item: Item) -> None:
    cache[key] = item
    cache.move_to_end(key)
    if len(cache) > REMEMBERED:
        cache.popitem(last=False)
