"""Serving saved tensors to the backward pass.

The schedule is made for the order in which nodes are expected to run. When another node asks, it is
made again from what is at hand, so the order changes no value:

    expected   tanh, mm, relu
    tanh asks  its actions run: replay mm, replay tanh, free mm's result
    relu asks  mm was passed over, so a new schedule starts from relu, and keeps mm servable
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device import streams
from memfit.device.backends import is_out_of_memory
from memfit.device.stand_ins import stand_in
from memfit.layout import flat
from memfit.plan.ancestry import irreplaceable
from memfit.plan.simulator import IDLE_ACTIONS, Action
from memfit.runtime.activations import UncodableError
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.handles import Handle
from memfit.runtime.loans import Loan
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.native.follower import Follower
from memfit.runtime.native.turns import take_turn
from memfit.runtime.on_demand import possible, recompute_on_demand
from memfit.runtime.replay_inputs import SMALL_BYTES
from memfit.runtime.state import CallState, Phase
from memfit.runtime.traffic import NO_TRANSFERS
from memfit.tape.replay import replaying
from memfit.tape.tape import COPY
from memfit.tape.writes import WriteGuard
from memfit.utils.collector import without_collecting

REBUILDING = "memfit::rebuild"
"""What a profiler's trace calls the replays and the decoding before a node."""
TRIES = 4
"""How often a node may get a lower plan, when memory runs out under `budget="auto"`."""


class Recomputer:
    """What a `Handle` asks for its tensor. It keeps nothing beside the `CallState`."""

    def __init__(self, state: CallState) -> None:
        self.state = state

    def serve(self, handle: Handle) -> Tensor:
        tensor = self._serve(handle)
        if self.state.after_serving:
            self.state.after_serving()
        return tensor

    def _serve(self, handle: Handle) -> Tensor:
        if self.state.follower and (tensor := self._serve_natively(handle)) is not None:
            return tensor
        if handle.by_value and not self.state.in_forward:
            tensor = self._tensor_for(handle)  # this makes up for the writes before the pass
            handle.saved.check_version()
            return tensor
        if self.state.loans and handle.ready is None:
            self._end_loans()
        handle.saved.check_version()
        if not self.state.in_forward:
            return self._tensor_for(handle)
        handle.saved.follow_rebinding()
        if not _torch.graph_is_retained():
            self.state.spent.append(handle.saved)
        with _torch.without_dispatch_modes():  # the tape must not take these ops for the model's
            return self._tensor_for(handle)

    def _end_loans(self) -> None:
        with self.state.lock:
            while self.state.loans:
                replaying(self.state.loans.pop().end)

    def _serve_natively(self, handle: Handle) -> Tensor | None:
        """None if the handle has a record of its own by now, to be served by as usual."""
        state, saved = self.state, handle.saved
        with state.lock:
            follower: Follower | None = state.follower
            if state.phase not in (Phase.SEALED, Phase.BACKWARD):
                deoptimize(state, "a backward pass runs inside the call")
            elif follower and saved.need == "shape":
                pack = follower.trace.pack_of[saved.index]
                if saved is follower.trace.packs[pack].saved:
                    return replaying(stand_in, follower.layout_of(pack))
            elif follower and handle.ready is None and handle.settled is None:
                replaying(self._take_turn, handle)
        return handle.settled

    def _take_turn(self, handle: Handle) -> None:
        state = self.state
        try:
            with _torch.profiler_range(REBUILDING):
                plan = self._settle_plan()
                if plan and state.follower:
                    node = plan.node_of.get(handle.saved.index)
                    if surprise := take_turn(state.follower, plan, node):
                        deoptimize(state, surprise)
        except BaseException as error:
            deoptimize(state, "a replay has failed")
            if not state.can_make_room_after(error):
                raise
        else:
            return
        # Outside the handler, whose traceback may hold tensors.
        assert state.plan
        state.plan = self._lower_plan(state.plan)

    def _settle_plan(self) -> ExecutionPlan | None:
        state = self.state
        if state.phase is Phase.SEALED and state.choose_plan:
            self._keep_changed_outputs()
            self._drop_changed_operands()
            chosen = state.choose_plan()
            if state.plan and chosen.limits and chosen.choices != state.plan.choices:
                deoptimize(state, "backward has chosen another plan")
                state.abandon_plan()  # a budget has no room for what two plans keep
            state.plan = chosen
            state.cache.traffic.follow(chosen.timetable)
            if chosen.timetable.weights or chosen.choices.offloaded:
                # A pass may end before it has come to what was fetched ahead.
                _torch.after_backward(state.cache.traffic.settle)
            if chosen.requests:
                state.spare_copies = self._copies()
            state.move_to(Phase.BACKWARD)
        return state.plan if state.phase is Phase.BACKWARD else None

    def _copies(self) -> dict[int, UntypedStorage]:
        """The tiny ones that replays start from. A lower plan needs them after this one is done."""
        state, follower = self.state, self.state.follower
        values = follower.trace.values if follower else state.tape.values
        find = follower.native.held if follower else state.cache.whole.get
        tiny = [v.index for v in values if v.must_save == COPY and v.nbytes <= SMALL_BYTES]
        return {value: storage for value in tiny if (storage := find(value)) is not None}

    def _tensor_for(self, handle: Handle) -> Tensor:
        saved, storage = handle.saved, handle.ready
        if storage is None and saved.need != "shape":
            with self.state.lock:
                storage = replaying(self._recompute, handle)
        if handle.settled is not None:
            return handle.settled
        if handle.tensor is not None and (override := handle.override()) is not None:
            return override
        if storage is None:
            return replaying(stand_in, saved.layout)
        return saved.layout.view(storage, saved.offset)

    def _recompute(self, handle: Handle) -> UntypedStorage:
        state = self.state
        with _torch.profiler_range(REBUILDING):
            if handle.ready is not None:  # another thread came first
                return handle.ready
            if plan := self._settle_plan():
                return self._advance(plan, handle)
            return recompute_on_demand(state, handle)

    def _keep_changed_outputs(self) -> None:
        """An output may be dropped and recomputed, unless the caller has written to it first."""
        state = self.state
        for buffer in state.survivors:
            if (storage := state.cache.if_changed(buffer.value.index)) is not None:
                for saved in state.live_saves(buffer):
                    handle = saved.handle()
                    if handle and not handle.by_value and handle.override() is None:
                        handle.tensor = saved.layout.view(storage, saved.offset)
                        handle.if_rebound = False

    def _drop_changed_operands(self) -> None:
        """An output that was saved by value, such as the logits, is replayed after a write."""
        state = self.state
        for value in [buffer.value for buffer in state.survivors if state.tiling or state.regions]:
            saves = [s for s in state.live_saves() if s.buffer.value.index == value.index]
            saves = [s for s in saves if (handle := s.handle()) and handle.by_value]
            if not saves or value.must_save:
                continue
            if state.cache.if_changed(value.index) is not None:
                deoptimize(state, "an output has been written to")
                state.cache.drop(value.index)
                del state.cache.guards[value.index]
            for saved in saves:
                if saved.alias is not None:
                    saved.version = _torch.version_of(saved.alias)

    def _advance(self, plan: ExecutionPlan, handle: Handle, tries: int = TRIES) -> UntypedStorage:
        """Run the schedule up to this handle's node, and give all its handles their storages."""
        state, node = self.state, plan.node_of[handle.saved.index]
        while state.served:
            if earlier := state.served.pop()():
                earlier.ready = None
        if is_new_pass := state.scheduled_pass != _torch.backward_pass_id():
            self._drop_changed_operands()
            state.cache.start_pass()
        if is_new_pass or not (state.schedule and state.schedule[-1][0] == node):
            without_collecting(self._reschedule, plan, node)
        schedule, state.schedule = state.schedule, []  # void until the actions have all run
        check_room = partial(plan.check_room, node) if state.lower_budget and tries else None
        try:
            self._serve_nodes(plan, schedule, check_room)
        except RuntimeError as error:
            if not (check_room and is_out_of_memory(error)):
                raise
            tries, state.plan = tries - 1, self._lower_plan(plan)
        except UncodableError as error:
            state.plan = replace(plan, choices=plan.choices.keeping(error.value))
        else:
            state.schedule = schedule
            assert handle.ready is not None
            return handle.ready
        return self._advance(state.plan, handle, tries)

    def _serve_nodes(
        self,
        plan: ExecutionPlan,
        schedule: list[tuple[int, list[Action]]],
        check_room: Callable[[], object] | None,
    ) -> None:
        """Run the next node's actions, and give its handles their storages."""
        state, cache = self.state, self.state.cache
        node, actions = schedule.pop()
        nodes = plan.simulator.problem.nodes
        storages = cache.run(actions, nodes[node].needs, state.way_for, check_room)
        handles = self._handles_of(plan, node)
        for each in handles:
            each.ready = storages[each.saved.buffer.value.index]
        if nodes[node].may_write:
            self._lend(
                [h for h in handles if h.saved.buffer.value.index not in plan.trace.constants]
            )
        if _torch.graph_is_retained():
            state.served = [each.saved.handle for each in handles]
        elif not (plan.requests or state.loans or streams.others_among(state.tape.streams)):
            # Their handles then hold what the schedule frees, for just as long as it would have.
            while schedule and len(schedule[-1][1]) == IDLE_ACTIONS:
                if nodes[schedule[-1][0]].may_write:
                    break
                self._serve_ahead(plan, *schedule.pop())

    def _lend(self, handles: list[Handle]) -> None:
        """To a node that may write to them."""
        state, cache = self.state, self.state.cache
        for buffer in {handle.saved.buffer for handle in handles}:
            own = [handle for handle in handles if handle.saved.buffer is buffer]
            value, storage = buffer.value.index, own[0].ready
            assert storage is not None
            is_held = cache.whole.get(value) is storage
            # This schedule replays nothing from it, but one that is made later might.
            if is_held and not buffer.value.must_save and value not in cache.guards:
                cache.guard(value, WriteGuard(flat(storage, torch.uint8)))
            saves = [saved for saved in state.live_saves(buffer) if saved.handle() not in own]
            if others := [saved for saved in saves if saved.need != "shape"]:
                state.loans.append(Loan(storage, own, others, is_shared=is_held))

    def _serve_ahead(self, plan: ExecutionPlan, node: int, actions: list[Action]) -> None:
        """A node that needs no work."""
        cache = self.state.cache
        for handle in self._handles_of(plan, node):
            saved, value = handle.saved, handle.saved.buffer.value.index
            handle.ready = cache.whole[value]
            is_final = saved.alias is None and saved.final_version == saved.version
            if is_final and handle.tensor is None:
                handle.settled = cache.tensor_for((value, saved.layout, saved.offset))
        for action in actions:
            cache.carry_out(action, self.state.way_for)

    def _lower_plan(self, plan: ExecutionPlan) -> ExecutionPlan:
        """Memory has run out. Dropping all that can be replayed lets its blocks merge again."""
        state, cache, problem = self.state, self.state.cache, plan.simulator.problem
        for value, storage in state.spare_copies.items():
            cache.keep(value, storage)
        needs = [value for node in self._waiting(plan) for value in problem.nodes[node].needs]
        cache.traffic.follow(NO_TRANSFERS)
        lasting = irreplaceable(problem, needs, cache.away().union(cache.whole), cache.stored)
        for value in cache.at_hand() - lasting - state.always_kept - cache.guards.keys():
            if not state.tape.values[value].must_save:
                cache.drop(value)
        assert state.lower_budget
        assert state.choose_plan
        state.lower_budget()
        lower = state.choose_plan()
        cache.traffic.follow(lower.timetable)
        return lower

    def _waiting(self, plan: ExecutionPlan) -> list[int]:
        saves = self.state.saves
        nodes = {
            node
            for index, node in plan.node_of.items()
            if (handle := saves[index].handle()) and handle.ready is None
        }
        return sorted(nodes)

    def _reschedule(self, plan: ExecutionPlan, first: int) -> None:
        cache, problem, waiting = self.state.cache, plan.simulator.problem, self._waiting(plan)
        order = [node for node in waiting if node >= first]
        # Nodes that were passed over, or that may run again, must stay servable.
        later = waiting if _torch.graph_is_retained() else waiting[: -len(order)]
        needs = [value for node in later for value in problem.nodes[node].needs]
        whole, coded, away = cache.whole.keys(), cache.stored.keys(), cache.away()
        lasting = irreplaceable(problem, needs, away.union(whole), coded)
        cache.traffic.settle()
        actions = possible(
            plan.simulator.schedule(plan.choices, whole, coded, order, lasting, away)
        )
        self.state.schedule = list(zip(order, actions, strict=True))[::-1]
        self.state.scheduled_pass = _torch.backward_pass_id()

    def _handles_of(self, plan: ExecutionPlan, node: int) -> list[Handle]:
        saves = self.state.saves
        return [handle for index in plan.saves_of[node] if (handle := saves[index].handle())]
