"""The backward pass of a followed call: its schedule, cut into turns that C++ runs.

A *turn* is the work for one node, and with it the serving of all the nodes after it that need none.
So Python runs once for each stretch of replays, and not for each node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from memfit import _torch
from memfit.device import streams
from memfit.plan.schedule import ENCODE, REPLAY, SEND
from memfit.plan.simulator import IDLE_ACTIONS, Action
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.native.extension import extension
from memfit.runtime.native.follower import Follower
from memfit.runtime.trace import Trace
from memfit.utils.collector import without_collecting

REMEMBERED = 16
"""How many schedules a trace keeps."""
PASSED_BYTES = 2**15


class Turn(NamedTuple):
    nodes: frozenset[int]
    nbytes: int
    """Of what they have saved."""
    guarded_reads: dict[int, list[tuple[int, int]]]
    """For each value that others can write to, the step and the operand of each read."""


class NativeSchedule(NamedTuple):
    native: Any
    turns: list[Turn]
    last_reads: dict[int, int]
    """For each guarded value, the last turn that reads it."""


class Turns:
    """Those that one backward pass has yet to take."""

    def __init__(self, schedule: NativeSchedule) -> None:
        self.schedule = schedule
        self.backward_pass = _torch.backward_pass_id()
        self.taken = 0

    @property
    def are_over(self) -> bool:
        return self.taken == len(self.schedule.turns)

    def will_read(self, value: int) -> bool:
        return self.schedule.last_reads.get(value, -1) >= self.taken


def take_turn(follower: Follower, plan: ExecutionPlan, node: int | None) -> str | None:
    """Run the next turn. If that is not the way to serve this node, say why, and lose nothing."""
    if _torch.graph_is_retained():
        return "the graph is retained"
    if streams.others_among(follower.trace.streams):
        return "backward runs on another stream"
    if follower.turns is None:
        if (schedule := without_collecting(_schedule_for, follower, plan)) is None:
            return "the schedule is an unusual one"
        _start(follower, schedule)
    turns: Turns = follower.turns
    if turns.are_over or turns.backward_pass != _torch.backward_pass_id():
        return "another backward pass runs"
    # An output that only goes to a log has nodes that never run. If they hold little, they are
    # served all the same, which leaves the schedule as it is.
    last, passed_bytes = turns.taken, 0
    while node not in turns.schedule.turns[last].nodes:
        passed_bytes += turns.schedule.turns[last].nbytes
        last += 1
        if last == len(turns.schedule.turns) or passed_bytes > PASSED_BYTES:
            return "backward visits the nodes in another order"
    while turns.taken <= last:
        if surprise := follower.native.confirm_turn(turns.schedule.native, turns.taken):
            return str(surprise)
        if _has_changed_input(follower, turns.schedule.turns[turns.taken]):
            return "a weight or an input has changed"
        turns.taken += 1
        follower.native.run_turn(turns.schedule.native, turns.taken - 1, bool(plan.requests))
    return None


def _start(follower: Follower, schedule: NativeSchedule) -> None:
    cache = follower.state.cache
    cache.start_pass()
    for value in list(cache.whole):  # the outputs, which Python has held so far
        follower.native.hold(value, cache.whole.pop(value))
    follower.native.start(schedule.native)
    follower.turns = Turns(schedule)


def _has_changed_input(follower: Follower, turn: Turn) -> bool:
    """For the values that Python guards. C++ has checked its own."""
    cache = follower.state.cache
    for value in turn.guarded_reads.keys() & cache.guards.keys():
        if (storage := follower.native.held(value)) is None:
            continue
        by_place, tensor = cache.guards[value], _torch.empty_tensor_on(storage)
        if len(by_place) == 1:
            guards = set(by_place.values())
        else:
            refs = (follower.record_of(s).refs[at] for s, at in turn.guarded_reads[value])
            places = {place for ref in refs for place in (ref[1:], None)}
            guards = {by_place[place] for place in places & by_place.keys()}
        if any(cache.is_broken(guard, tensor) for guard in guards):
            return True
    return False


def _schedule_for(follower: Follower, plan: ExecutionPlan) -> NativeSchedule | None:
    cache, choices, known = follower.state.cache, plan.choices, follower.tables.schedules
    whole = (frozenset(follower.native.held_values()) - follower.trace.sources).union(cache.whole)
    coded, drops = frozenset(cache.stored), frozenset(choices.drops.items())
    away = cache.away()
    transfers = choices.offloaded, choices.resident, frozenset(choices.leads.items()), away
    key = choices.kept, choices.coded, drops, whole, coded, bool(plan.requests), transfers
    if key not in known:
        order = [node for node, saves in enumerate(plan.saves_of) if saves]
        by_node = plan.simulator.schedule(choices, whole, coded, order, away=away)
        is_usual = by_node is not None and _is_usual(plan, by_node)
        known[key] = _lowered(follower, plan, by_node) if by_node and is_usual else None
        if len(known) > REMEMBERED:
            known.popitem(last=False)
    known.move_to_end(key)
    return known[key]  # type: ignore[no-any-return]


def _is_usual(plan: ExecutionPlan, by_node: Sequence[list[Action]]) -> bool:
    """Not if it puts values away, or if a node may overwrite what a later node has saved too."""
    nodes, saved_later = plan.simulator.problem.nodes, set[int]()
    for actions in reversed(by_node):
        node = nodes[actions[-1].subject]
        if node.may_write and saved_later.intersection(node.needs) - plan.trace.constants:
            return False
        if any(action.kind in (ENCODE, SEND) for action in actions):
            return False
        saved_later.update(node.needs)
    return True


def _lowered(
    follower: Follower, plan: ExecutionPlan, by_node: Sequence[list[Action]]
) -> NativeSchedule:
    trace = follower.trace
    stretches: list[list[list[Action]]] = []
    for actions in by_node:
        # Where memory is short, each node's allocations are tried just before it runs.
        if len(actions) > IDLE_ACTIONS or plan.requests or not stretches:
            stretches.append([])
        stretches[-1].append(actions)
    turns = [_turn(plan, trace, stretch) for stretch in stretches]
    last_reads = {value: index for index, turn in enumerate(turns) for value in turn.guarded_reads}
    flattened = [[action for actions in stretch for action in actions] for stretch in stretches]
    packs = [[trace.pack_of[save] for save in saves] for saves in plan.saves_of]
    native = extension().Schedule(follower.tables.native, flattened, packs)
    return NativeSchedule(native, turns, last_reads)


def _turn(plan: ExecutionPlan, trace: Trace, stretch: list[list[Action]]) -> Turn:
    reads: dict[int, list[tuple[int, int]]] = {}
    for step in (action.subject for action in stretch[0] if action.kind == REPLAY):
        for operand, ref in enumerate(trace.steps[step].refs):
            if ref.value in trace.guarded:
                reads.setdefault(ref.value, []).append((step, operand))
    nodes = frozenset(actions[-1].subject for actions in stretch)
    needs = {value for node in nodes for value in plan.simulator.problem.nodes[node].needs}
    return Turn(nodes, sum(trace.values[value].nbytes for value in needs), reads)
