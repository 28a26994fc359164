"""Choosing what to tile, and the size of the tiles.

    a new kind of call    defers all that is wide, in the smallest tiles, so that any budget holds
    the next one          tries what `proposals` expects to be faster: larger tiles, or none
    all later ones        follow the better of those two

Each choice changes the tape, so a proposal is only an estimate until a call has tried it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from memfit.analysis.analysis import Analysis
from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds, op_info
from memfit.ops.cuts import rule_for
from memfit.plan import Plan, Problem
from memfit.plan.search import estimate
from memfit.plan.simulator import Simulator
from memfit.runner.planning.planner import Decision, Planner
from memfit.runner.settings import Settings
from memfit.tiling.dispatch import WIDER
from memfit.tiling.steps import LOOKUPS
from memfit.tiling.sweep import tile_bytes
from memfit.tiling.tiler import LEAST_BYTES, Tiling, Widths, is_chain

WHOLE = 0
"""In place of a scale: no tiles."""
BETWEEN = 1.5
"""After the powers of two, the best is also tried so many times as large."""
MOST_ON_HOST, MOST_ON_ACCELERATOR = 8, 128
"""Larger tiles are no faster."""
WHOLE_COPIES = 3
"""Of its widest tensor, an op or a node without tiles is taken to hold at least so many."""
LEAST_COPIES = 2
"""And it can't hold fewer: the tensor, and its gradient."""
HARMLESS = 16
"""A product that fits so many times into a budget is left whole from the first call on."""
WORTH = 0.01
"""The share of time or memory that a change must be expected to save, and that "min" may lose."""


def discovery(settings: Settings, parameters: Iterable[Tensor]) -> Tiling | None:
    """For a call that has no plan."""
    limit = settings.limit
    if not settings.recompute or limit.is_met_by_plain(saves_little=False):
        return None
    if settings.exact:
        return None if settings.planner else Tiling(True, discovers_from=LEAST_BYTES)
    room = limit.room_before_measuring(lambda: list(parameters)) or 0
    return Tiling(False, discovers_from=max(LEAST_BYTES, room // HARMLESS))


def proposals(decision: Decision) -> list[Tiling]:
    """For the calls after one that has discovered, in the order in which to try them."""
    analysis, planner = decision.analysis, decision.planner
    if not (tiling := analysis.tiling) or planner.settings.planner or not decision.fits:
        return []
    own = {kind.region: scale for kind, scale in tiling.scales}
    best = _best_scales(decision, own)
    found = [best] if best != own else []
    # Estimates are wary of whole tensors. Where the peak has room for them, a call can tell.
    if planner.settings.limit.seeks_least:
        harmless = [r for r in own if LEAST_COPIES * _widest(analysis, r) <= decision.peaks.first]
        if any(best[region] != WHOLE for region in harmless):
            found.append(best | dict.fromkeys(harmless, WHOLE))
    kinds = [kind for kind, _ in tiling.scales]
    return [
        Tiling(tiling.exact, frozenset((k, each[k.region]) for k in kinds if each[k.region]))
        for each in found
    ]


def is_too_slow(decision: Decision) -> bool:
    """Whether the smallest tiles have taken it past `max_slowdown`, where memory is the aim."""
    settings, problem = decision.planner.settings, decision.simulator.problem
    return settings.limit.seeks_least and decision.slowdown > _true_limit(
        settings, decision, problem
    )


def _true_limit(settings: Settings, decision: Decision, problem: Problem) -> float:
    lost = decision.analysis.seconds_lost_to_smallest_tiles()
    return settings.slowdown_limit(
        replace(problem, overhead_seconds=problem.overhead_seconds - lost)
    )


def _best_scales(decision: Decision, own: dict[str, float]) -> dict[str, float]:
    analysis = decision.analysis
    most = MOST_ON_HOST if backend_of(analysis.device).is_host else MOST_ON_ACCELERATOR
    choices = [*(2**power for power in range(1, most.bit_length())), WHOLE]
    best = own
    least = first = decision.slowdown if is_too_slow(decision) else _badness(decision, own, own)
    for region in sorted(own, key=lambda region: (-_round_seconds(analysis, region), region)):
        for choice in (*choices, None):
            scale = BETWEEN * best[region] if choice is None else choice
            if scale > most or (choice is None and scale == WHOLE):
                continue
            if not _can_be_measured(decision, region, scale / own[region]):
                continue
            if (badness := _badness(decision, own, scales := best | {region: scale})) < least:
                best, least = scales, badness
    return best if least <= (1 - WORTH) * first else own


def _widest(analysis: Analysis, region: str) -> int:
    tiles = (tiled for place in analysis.tiled_places for tiled in place.tiled)
    return max((tiled.whole_bytes for tiled in tiles if tiled.region == region), default=0)


def wide_values(analysis: Analysis) -> dict[int, Layout]:
    """Of those that are whole on this tape, about the ones that `exact=False` could defer."""
    widths, wide = Widths(LEAST_BYTES), dict[int, Layout]()
    for index, op in enumerate(analysis.ops):
        if index in analysis.checkpointed:  # nothing is tiled there
            continue
        info, read = op_info(op.func), [ref.layout for ref in op.refs]
        widest = max((math.prod(wide[v].size) for v in op.inputs if v in wide), default=0)
        if info.name in kinds.MATRIX_PRODUCTS:
            is_wide = len(read) >= 2 and (not widest or is_chain(*read[-2:]))
            is_wide = is_wide and widths.is_wide(*read[-2:])
        elif info.name in LOOKUPS and not widest and op.layouts:
            is_wide = op.layouts[0].nbytes >= max(WIDER * read[0].nbytes, LEAST_BYTES)
        else:
            is_wide = bool(widest) and rule_for(info) is not None
        for (_, value), layout in zip(op.created, op.layouts, strict=True):
            if is_wide and math.prod(layout.size) >= widest / 2:
                wide[value] = layout
    # What a kernel from outside takes a pointer to has to be whole.
    pinned = {value.first for value in analysis.trace.values if value.must_save}
    return {value: layout for value, layout in wide.items() if value not in pinned}


def least_if_inexact(planner: Planner) -> int | None:
    """An estimate of the least budget with `exact=False`. None if nothing is wide."""
    analysis = planner.analysis
    if not (wide := wide_values(analysis)):
        return None
    raw = analysis.own_bytes(analysis.value_bytes)
    for value, layout in wide.items():
        raw[value] = min(raw[value], tile_bytes(layout))
    return Planner(analysis.with_values(raw), planner.settings, planner.dropped).minimum_bytes


def _round_seconds(analysis: Analysis, region: str) -> float:
    tiles = (tiled for place in analysis.tiled_places for tiled in place.tiled)
    return sum(tiled.round_seconds for tiled in tiles if tiled.region == region)


def _can_be_measured(decision: Decision, region: str, growth: float) -> bool:
    """A trial is measured as its call returns, while the outputs to be dropped are still held."""
    analysis, planner = decision.analysis, decision.planner
    dropped = sum(analysis.survivors[value] for value in planner.dropped)
    if planner.budget_bytes is None or not dropped or not analysis.tiling:
        return True
    tiles = [t for place in analysis.tiled_places for t in place.tiled if t.region == region]
    needs = []
    for tiled in tiles:
        own = growth * (tiled.workspace + tiled.scratch_bytes)
        # Exact tiles are cut from whole logits, which take scratch too.
        logits = analysis.tiling.exact * tiled.whole_bytes
        needs.append(logits + (own or (WHOLE_COPIES - 1) * tiled.whole_bytes))
    return dropped + planner.held_bytes + max(needs, default=0) <= planner.budget_bytes


def _badness(decision: Decision, own: Mapping[str, float], scales: Mapping[str, float]) -> float:
    """The slowdown within a budget. With no budget, the peak within the slowdown."""
    planner, limit = decision.planner, decision.planner.max_slowdown
    simulator = Simulator(_with_scales(decision, own, scales))
    simulator.cuts = planner.simulator.cuts
    # A plan may count as fitting in the hope that the allocator wastes less than it could.
    budget = planner.budget_bytes and max(planner.budget_bytes, decision.peaks.first)
    if is_too_slow(decision):
        limit = _true_limit(planner.settings, decision, decision.simulator.problem)
    elif planner.settings.limit.seeks_least:
        budget = int((1 + WORTH) * decision.peaks.first)
    plan = estimate(simulator, budget or 0, limit, [decision.plan, Plan()])
    choice = simulator.choice_of(plan)
    peak = simulator.run(choice, first_call=True).peak
    slowdown = simulator.slowdown(simulator.run(choice).seconds)
    if budget is None:
        return min(peak / max(planner.plain_bytes, 1), 1) if slowdown <= limit else slowdown
    return slowdown if peak <= budget else float("inf")


def _with_scales(
    decision: Decision, own: Mapping[str, float], scales: Mapping[str, float]
) -> Problem:
    planner, problem = decision.planner, decision.simulator.problem
    has_room_for_all = planner.plain_bytes <= (planner.budget_bytes or 0)
    has_room_for_all |= bool(problem.link and problem.link.host_bytes)
    ops, nodes, overhead = list(problem.ops), list(problem.nodes), problem.overhead_seconds
    for field, position, tiles, whole_bytes in decision.analysis.tiled_places:
        added = 0
        for tiled in (tiled for tiled in tiles if tiled.region in own):
            if (growth := scales[tiled.region] / own[tiled.region]) != WHOLE:
                added = max(added, tiled.extra_bytes(growth) - tiled.extra_bytes())
                overhead -= tiled.round_seconds * (1 - 1 / growth)
                continue
            added = max(added, WHOLE_COPIES * tiled.whole_bytes, whole_bytes + tiled.whole_bytes)
            overhead -= tiled.round_seconds + tiled.other_seconds
            # Anywhere else, what is stored must be held for long, or recomputed after all.
            is_stored = position == 0 or has_room_for_all
            overhead -= tiled.repeated_seconds if is_stored else tiled.duplicate_seconds
        if field == "workspace":
            ops[position] = replace(op := ops[position], workspace=op.workspace + added)
        elif field == "running":
            nodes[position] = replace(node := nodes[position], running=node.running + added)
        else:
            nodes[position] = replace(node := nodes[position], approach=node.approach + added)
    return replace(problem, ops=tuple(ops), nodes=tuple(nodes), overhead_seconds=overhead)
