"""Simulated annealing over plans.

A value's worth depends on which others are kept, so greedy choices get stuck. This random walk
changes one or two values at a time, simulates the step, and sometimes accepts a worse plan:

    swap      keep a value's neighbour in its place, which moves a checkpoint     45 % of the moves
    re-form   keep a value whole, keep it as a code, or stop keeping it           35 %
    re-drop   change how often a rebuilt value is dropped again                   20 %

The energy is a weighted sum of the added time and of how far memory stands above a *floor*: the
budget, or without one a little under the best peak so far. The weight is adjusted between rounds,
so that the walk stays near the edge of what the goal allows.
"""

from __future__ import annotations

import math

import numpy as np

from memfit._numba import compiled
from memfit.plan.goal import TIME_PRICE, Goal, rank
from memfit.plan.memory import simulate
from memfit.plan.simulator import Choice, Simulator
from memfit.plan.tables import ABSENT, CODE, NO_PRODUCER, WHOLE, Array, Scratch, Tables

ROUNDS = 60
HOT, COLD = 0.1, 0.004
"""Temperatures, as shares of what one typical change does to the energy."""


def anneal(simulator: Simulator, goal: Goal, start: Choice, simulations: int, seed: int) -> Choice:
    """The best plan seen on a walk from `start`. The same arguments give the same walk."""
    tables = simulator.tables
    movable = np.flatnonzero(~tables.values["forced"] & (tables.values["bytes"] > 0))
    if not len(movable):
        return start
    sizes = tables.values["bytes"][movable]
    # Large values matter more, but picking by size itself would starve the small ones.
    chances = np.sqrt(sizes) / np.sqrt(sizes).sum()
    typical_bytes = chances @ sizes
    typical_seconds = chances @ tables.ops["seconds"][tables.values["producer"][movable]]
    neighbours = _neighbours(simulator)
    random = np.random.default_rng(seed)
    now, best = start.copy(), start.copy()
    outcome = simulator.run(best, 0, goal.first_call)
    best_peak, best_rank = outcome.peak, rank(goal, outcome.peak, outcome.seconds)
    weight = 1.0
    for temperature in np.geomspace(HOT, COLD, ROUNDS):
        floor = goal.budget or 0.8 * best_peak
        per_second, per_byte = 1 / goal.plain_seconds, weight / max(floor, 1)
        heat = temperature * min(per_second * typical_seconds * 4, per_byte * typical_bytes)
        heat = max(heat, temperature * per_byte * typical_bytes / 8)
        moves = simulations // ROUNDS + 1
        picks = random.choice(movable, (moves, 2), p=chances)
        peak, seconds, best_peak, best_rank = _walk(
            tables,
            simulator.scratch,
            simulator.order,
            simulator.held,
            neighbours,
            goal,
            (now.forms, now.drops, best.forms, best.drops),
            (float(floor), per_second, per_byte, float(heat), best_peak, best_rank),
            picks,
            random.random((moves, 4)),
        )
        # Memory weighs more while there is time to spare and the plan does not yet fit.
        needs_less_memory = seconds <= goal.spare_seconds and peak > goal.budget
        most = 100 if goal.budget else 1 / TIME_PRICE
        weight = min(max(weight * (1.5 if needs_less_memory else 0.75), 1e-3), most)
    return best


def _neighbours(simulator: Simulator, width: int = 6) -> Array:
    """For each value, some of those that are one op away. Rows repeat to fill the width."""
    producers = simulator.tables.values["producer"]
    near: list[list[int]] = [[] for _ in producers]
    for op in simulator.problem.ops:
        for source in op.inputs:
            if producers[source] != NO_PRODUCER:
                for result in op.outputs:
                    near[source].append(result)
                    near[result].append(source)
    return np.array([((row or [v]) * width)[:width] for v, row in enumerate(near)], np.int32)


@compiled
def _walk(
    tables: Tables,
    scratch: Scratch,
    order: Array,
    held: Array,
    neighbours: Array,
    goal: Goal,
    choices: tuple[Array, Array, Array, Array],
    settings: tuple[float, float, float, float, float, float],
    picks: Array,
    dice: Array,
) -> tuple[float, float, float, float]:
    """One round. Returns the peak and seconds where it ends, and the best peak and rank so far.

    For each move, `picks` has two random values and `dice` four random numbers from 0 to 1.
    """
    forms, drops, best_forms, best_drops = choices
    floor, per_second, per_byte, heat, best_peak, best_rank = settings
    values, states = tables.values, scratch.states
    rebuilt = scratch.rebuilt
    energy, peak, seconds = np.inf, np.inf, np.inf
    # Move -1 changes nothing: it gives the energy of the start.
    for move in range(-1, len(picks)):
        v, other = picks[move, 0], picks[move, 1]
        kind, detail, path, luck = dice[move, 0], dice[move, 1], dice[move, 2], dice[move, 3]
        if kind < 0.35:  # most swaps are with a value that is one to four ops away
            other = v
            for _ in range(1 + int(4 * detail * detail)):
                path *= neighbours.shape[1]
                other = neighbours[other, int(path)]
                path -= int(path)
        old = forms[v], drops[v], forms[other], drops[other]

        if move < 0:
            pass
        elif kind < 0.45:  # hand the role of checkpoint from one value to another
            if values[other].forced or not (values[v].keepable and values[other].keepable):
                continue
            if (forms[v] == ABSENT) != (forms[other] == ABSENT):
                giver, taker = (other, v) if forms[v] == ABSENT else (v, other)
                forms[giver] = ABSENT
                forms[taker] = CODE if values[taker].code_bytes and path < 0.8 else WHOLE
            elif drops[v] != drops[other] and forms[v] == ABSENT:
                drops[v], drops[other] = drops[other], drops[v]
            else:
                continue
        elif kind < 0.8:  # change its form
            if values[v].code_bytes and forms[v] != CODE and detail < 0.6 and values[v].keepable:
                forms[v] = CODE
            elif forms[v] == WHOLE or (forms[v] == CODE and path < 0.5):
                forms[v] = ABSENT
                drops[v] = 0 if detail < 0.8 else 1
            elif values[v].keepable and (rebuilt[v] or forms[v] == CODE):
                forms[v] = WHOLE
            else:
                continue
        elif rebuilt[v]:  # change its drops
            drops[v] = (drops[v] + (1 if detail < 0.6 else 2 if detail < 0.7 else 3)) % 4
        else:
            continue

        new_peak, excess, new_seconds = simulate(
            tables, scratch, forms, drops, order, held, floor, goal.first_call
        )
        overtime = max(new_seconds - goal.spare_seconds, 0.0)
        height = max(new_peak - floor, 0.0) + excess / 2
        new_energy = per_second * (new_seconds + overtime) + per_byte * height
        new_rank = rank(goal, new_peak, new_seconds)
        if new_rank < best_rank:
            best_peak, best_rank = new_peak, new_rank
            for u in range(len(forms)):
                best_forms[u], best_drops[u] = forms[u], drops[u]
        # Metropolis's rule: a rise in energy is accepted with the chance exp(-rise / heat).
        if new_energy <= energy - heat * math.log(luck + 1e-300):
            energy, peak, seconds = new_energy, new_peak, new_seconds
            for u in range(len(forms)):
                rebuilt[u] = states[u].builds > 0
                if not (states[u].used or values[u].forced):  # kept, but never read
                    forms[u] = ABSENT
        else:
            forms[other], drops[other] = old[2], old[3]
            forms[v], drops[v] = old[0], old[1]
    return peak, seconds, best_peak, best_rank
