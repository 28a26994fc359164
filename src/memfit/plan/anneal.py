"""Simulated annealing over plans.

A value's worth depends on which others are kept, so greedy choices get stuck. This random walk
changes one or two values at a time, simulates the step, and sometimes accepts a worse plan:

    swap      keep a value's neighbour in its place, which moves a checkpoint     45 % of the moves
    re-form   keep a value whole, as a code or on the host, or stop keeping it    35 %
    re-drop   change how often a rebuilt value is dropped again                   20 %

Some moves are repeated on a run of the value's peers (see `relatives`), so that a long chain of
like layers takes hardly more moves than a short one.

The energy is a weighted sum of the added time and of how far memory stands above a *floor*: the
budget, or without one a little under the best peak so far. The weight is adjusted between rounds,
so that the walk stays near the edge of what the goal allows.
"""

from __future__ import annotations

import math

import numpy as np

from memfit.plan.goal import TIME_PRICE, Goal, rank
from memfit.plan.memory import simulate
from memfit.plan.relatives import NEIGHBOURS, Relatives, relatives_of
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import ABSENT, AWAY, CODE, RESIDENT, WHOLE, Array, Scratch, Tables
from memfit.utils._numba import compiled, compiled_helper

ROUNDS = 60
HOT, WARM, COLD = 0.1, 0.02, 0.001
"""Temperatures, as shares of what one typical change does to the energy."""
AIM = 0.72
"""Without a budget, the floor as a share of the best peak so far."""
IN_BULK = 0.5
"""The share of the moves that a value's peers follow."""
NOW, TRIED, BEST = range(3)
FORMS, DROPS, REBUILT = range(3)
"""The walk has three plans in one array, each with these rows."""


def anneal(simulator: Simulator, goal: Goal, start: Choice, simulations: int, seed: int) -> Choice:
    """The best plan seen on a walk from `start`. The same arguments give the same walk."""
    tables = simulator.tables
    has_choice = ~tables.values["forced"] | tables.values["can_leave"]
    movable = np.flatnonzero(has_choice & (tables.values["bytes"] > 0) & simulator.is_original)
    if not len(movable):
        return start
    sizes = tables.values["bytes"][movable]
    # Large values matter more, but picking by size itself would starve the small ones.
    chances = np.sqrt(sizes) / np.sqrt(sizes).sum()
    thresholds = np.cumsum(chances)[:-1]
    typical_bytes = chances @ sizes
    typical_seconds = chances @ tables.ops["seconds"][tables.values["producer"][movable]]
    relatives = relatives_of(simulator)
    random = np.random.default_rng(seed)
    plans = np.tile(np.stack([start.forms, start.drops, np.zeros_like(start.forms)]), (3, 1, 1))
    outcome = simulator.run(start.copy(), 0, goal.first_call)
    best_peak, best_rank = outcome.peak, rank(goal, outcome.peak, outcome.seconds)
    weight = 1.0
    for cooled in np.geomspace(HOT, COLD, ROUNDS):
        # Cold, a walk only polishes, so it stays warm until it has found a plan that fits.
        temperature = max(cooled, WARM) if goal.budget and best_rank >= 0 else cooled
        floor = goal.budget or AIM * best_peak
        per_second, per_byte = 1 / goal.plain_seconds, weight / max(floor, 1)
        heat = temperature * min(per_second * typical_seconds * 4, per_byte * typical_bytes)
        heat = max(heat, temperature * per_byte * typical_bytes / 8)
        moves = simulations // ROUNDS + 1
        subjects = movable[np.searchsorted(thresholds, random.random((2, moves)))]
        followers = (len(movable) / 4) ** random.random(moves) * (random.random(moves) < IN_BULK)
        picks = np.column_stack([*subjects, followers, random.integers(4, size=moves)])
        peak, seconds, best_peak, best_rank = _walk(
            tables,
            simulator.scratch,
            simulator.order,
            simulator.held,
            relatives,
            goal,
            plans,
            (float(floor), per_second, per_byte, float(heat), best_peak, best_rank),
            picks.astype(np.int32),
            random.random((moves, 4)),
        )
        # Memory weighs more while there is time to spare and the plan does not yet fit.
        needs_less_memory = seconds <= goal.spare_seconds and peak > goal.budget
        most = 100 if goal.budget else 1 / TIME_PRICE
        weight = min(max(weight * (1.5 if needs_less_memory else 0.75), 1e-3), most)
    return Choice(plans[BEST, FORMS], plans[BEST, DROPS])


@compiled
def _walk(
    tables: Tables,
    scratch: Scratch,
    order: Array,
    held: Array,
    relatives: Relatives,
    goal: Goal,
    plans: Array,
    settings: tuple[float, float, float, float, float, float],
    picks: Array,
    dice: Array,
) -> tuple[float, float, float, float]:
    """One round. Returns the peak and seconds where it ends, and the best peak and rank so far.

    For each move, `picks` has two random values, how many peers follow, and in which column of
    `relatives.peers`. `dice` has four random numbers from 0 to 1.
    """
    floor, per_second, per_byte, heat, best_peak, best_rank = settings
    values, states = tables.values, scratch.states
    neighbours, peers = relatives
    forms, drops, rebuilt = plans[TRIED, FORMS], plans[TRIED, DROPS], plans[NOW, REBUILT]
    energy, peak, seconds = np.inf, np.inf, np.inf
    # Move -1 changes nothing: it gives the energy of the start.
    for move in range(-1, len(picks)):
        v, other, followers, column = picks[move, 0], picks[move, 1], picks[move, 2], picks[move, 3]
        kind, detail, luck = dice[move, 0], dice[move, 1], dice[move, 3]
        form, changes = forms[v], 0
        for _ in range(0 if move < 0 else 1 + followers):
            path = dice[move, 2]
            if kind < 0.35:  # most swaps are with a value that is one to four ops away
                other = v
                for _ in range(1 + int(4 * detail * detail)):
                    path *= NEIGHBOURS
                    other = neighbours[other, int(path)]
                    path -= int(path)
            if forms[v] == form:
                changes += _change(values, forms, drops, rebuilt[v], v, other, kind, detail, path)
            if not changes or peers[v, column] == v:
                break
            v, other = peers[v, column], peers[other, column]
        if move >= 0 and not changes:
            continue

        new_peak, excess, new_seconds = simulate(
            tables, scratch, forms, drops, scratch.leads[:0], order, held, floor, goal.first_call
        )
        overtime = max(new_seconds - goal.spare_seconds, 0.0)
        height = max(new_peak - floor, 0.0) + excess / 2
        new_energy = per_second * (new_seconds + overtime) + per_byte * height
        new_rank = rank(goal, new_peak, new_seconds)
        if new_rank < best_rank:
            best_peak, best_rank = new_peak, new_rank
            _copy(plans[TRIED], plans[BEST])
        # Metropolis's rule: a rise in energy is accepted with the chance exp(-rise / heat).
        if new_energy <= energy - heat * math.log(luck + 1e-300):
            energy, peak, seconds = new_energy, new_peak, new_seconds
            for u in range(len(forms)):
                rebuilt[u] = states[u].builds > 0
                is_in_vain = not (states[u].used or values[u].forced)  # kept, but never read
                if is_in_vain and forms[u] != RESIDENT:
                    forms[u] = ABSENT
            _copy(plans[TRIED], plans[NOW])
        else:
            _copy(plans[NOW], plans[TRIED])
    return peak, seconds, best_peak, best_rank


@compiled_helper
def _change(
    values: Array,
    forms: Array,
    drops: Array,
    is_rebuilt: bool,
    v: int,
    other: int,
    kind: float,
    detail: float,
    path: float,
) -> bool:
    """Make one move, if it applies to this value."""
    value, form = values[v], forms[v]
    if form == RESIDENT or forms[other] == RESIDENT:  # `host_starts` chooses those
        return False
    if value.can_leave and (value.forced or (0.45 <= kind < 0.8 and path > 0.6)):
        if form == ABSENT and not is_rebuilt:
            return False
        forms[v] = WHOLE if form == AWAY else AWAY
    elif kind < 0.45:  # hand the role of checkpoint from one value to another
        if values[other].forced or not (value.keepable and values[other].keepable):
            return False
        if (form == ABSENT) != (forms[other] == ABSENT):
            giver, taker = (other, v) if form == ABSENT else (v, other)
            forms[taker] = CODE if values[taker].code_bytes and path < 0.8 else WHOLE
            if forms[giver] == AWAY and values[taker].can_leave:
                forms[taker] = AWAY
            forms[giver] = ABSENT
        elif drops[v] != drops[other] and form == ABSENT:
            drops[v], drops[other] = drops[other], drops[v]
        else:
            return False
    elif kind < 0.8:  # change its form
        if value.code_bytes and form != CODE and detail < 0.6 and value.keepable:
            forms[v] = CODE
        elif form != ABSENT and (form != CODE or path < 0.5):
            forms[v] = ABSENT
            drops[v] = 0 if detail < 0.8 else 1
        elif value.keepable and (is_rebuilt or form == CODE):
            forms[v] = WHOLE
        else:
            return False
    elif is_rebuilt:  # change its drops
        drops[v] = (drops[v] + (1 if detail < 0.6 else 2 if detail < 0.7 else 3)) % 4
    else:
        return False
    return True


@compiled_helper
def _copy(source: Array, target: Array) -> None:
    for row in range(REBUILT):
        for v in range(source.shape[1]):
            target[row, v] = source[row, v]
