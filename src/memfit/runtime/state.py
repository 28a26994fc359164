"""All that changes during one call and its backward pass.

    RECORDING ◄───── FOLLOWING ──► RESIZED ──► (RECORDING)      the forward pass
        └───────────────┴────┬────────┘
                         UNPLANNED ──► SEALED ──► BACKWARD

The handles that autograd holds own this object, and nothing in it owns them. So it dies with the
autograd graph, without the cycle collector. A call that bypasses memfit has none.
"""

from __future__ import annotations

import copy
import enum
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import UntypedStorage

from memfit import _torch
from memfit.device.allocator import HeapWatch
from memfit.device.backends import is_out_of_memory
from memfit.layout import Layout
from memfit.plan.simulator import Action
from memfit.rules import Storage, exact_codec
from memfit.runtime.activations import ActivationCache
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.handles import Handle, SavedTensor
from memfit.runtime.loans import Loan
from memfit.runtime.replay_inputs import ReplayInputs
from memfit.runtime.traffic import NO_TRANSFERS, can_leave, weight_read_by
from memfit.runtime.watch import SavedWatch
from memfit.tape.records import Buffer, Hint, ValueRecord
from memfit.tape.tape import Tape
from memfit.tape.writes import WriteGuard

if TYPE_CHECKING:
    from memfit.runtime.regions import Region, Span
    from memfit.tiling.tiler import Tiling


class Phase(enum.Enum):
    RECORDING = enum.auto()
    """The forward pass runs with no plan, and keeps only what can't be recomputed."""
    FOLLOWING = enum.auto()
    """It keeps what the plan says, and each op so far was the planned one."""
    RESIZED = enum.auto()
    """The same, but at other sizes than those that the plan was made for."""
    UNPLANNED = enum.auto()
    """It is over or has failed. A backward pass would recompute on demand."""
    SEALED = enum.auto()
    """A plan is known to fit, and is chosen when backward starts."""
    BACKWARD = enum.auto()
    """Backward has started, and follows that plan's schedule."""


_FORWARD = Phase.RECORDING, Phase.FOLLOWING, Phase.RESIZED
_COMES_FROM = {
    Phase.RECORDING: (Phase.FOLLOWING, Phase.RESIZED),
    Phase.RESIZED: (Phase.FOLLOWING, Phase.RESIZED),
    Phase.UNPLANNED: _FORWARD,
    Phase.SEALED: (Phase.UNPLANNED,),
    Phase.BACKWARD: (Phase.SEALED,),
}


class Pack(NamedTuple):
    """One call of autograd's pack hook."""

    steps_before: int
    saved: SavedTensor | None
    """None for a `Passthrough`, which the other two fields describe."""
    is_input: bool = False
    is_held_itself: bool = False


class CallState:
    def __init__(self, rules: tuple[str, ...], plan: ExecutionPlan | None, heap: HeapWatch) -> None:
        self.rules, self.plan, self.heap = rules, plan, heap
        self.phase = Phase.FOLLOWING if plan else Phase.RECORDING
        self.tape = Tape()
        self.cache = ActivationCache(self.tape)
        self.saves: list[SavedTensor] = []
        self.saves_on: dict[Buffer, list[SavedTensor]] = {}
        self._buffers: dict[int, Buffer] = {}

        self.tiling: Tiling | None = None
        """What the forward pass is to defer, and after it what it has deferred."""
        self.deferred_saves: list[Layout] = []
        self.operand_guards: set[WriteGuard] = set()

        self.first_tiled_step = 0
        self.tile_obstacles: dict[int, str] = {}

        # The regions of `checkpoint` that are seen through
        self.region: Region | None = None
        """The one that the forward pass is in."""
        self.regions: list[Span] = []
        self.region_nodes: list[range] = []
        """For each, what `SavedTensor.sequence` is inside it."""
        self.region_weights: list[tuple[int, int, list[Buffer]]] = []
        """For each reentrant one: its position, the step after it, and the weights it trains."""
        self.regions_met = 0
        self.has_handed_back = False

        self.follower: Any = None
        """A `Follower`, while the native one has the call. The tape is empty until it leaves."""
        self.was_deoptimized = False
        self.is_heard_natively = False
        self.stands_for_a_native_call = False
        """Whether it is a tool's, whose dispatch mode a real call would not have."""
        self.lower_budget: Callable[[], None] | None = None
        """Under `budget="auto"`, has the next `choose_plan` take less memory than has run out."""

        # The forward pass
        self.ops_followed = 0
        self.replay_inputs = ReplayInputs(self.tape, self.cache)
        self.watch = SavedWatch()
        self.to_encode: dict[Buffer, UntypedStorage] = {}
        """Held whole until the model lets go. Only then is it known who has saved each."""
        self.to_encode_limit = 0
        self.substitutes: list[tuple[SavedTensor, Buffer, ValueRecord, int]] = []
        """Saved inputs for which their op's result would do, and where that result lies."""
        self.always_kept: set[int] = set()
        """Values that are kept under any plan: by a hint, or for a backward pass in the call."""
        self.hints: list[tuple[int, Hint]] = []
        self.spent: list[SavedTensor] = []
        """What a backward pass in the call has been served, and is about to free."""
        self.packs: list[Pack] = []
        self.has_inner_backward = False
        self.has_set_aside = False
        self.survivors: list[Buffer] = []
        """What was made in the call and outlives it."""
        self.outputs: dict[int, weakref.ref[UntypedStorage]] = {}
        """Their storages, by value."""

        # The backward pass
        self.lock = threading.RLock()
        self.choose_plan: Callable[[], ExecutionPlan] | None = None
        self.schedule: list[tuple[int, list[Action]]] = []
        """The nodes to come, the next one last, each with the actions that lead up to it."""
        self.scheduled_pass: int | None = None
        self.served: list[weakref.ref[Handle]] = []
        """The last node's handles, if the graph is retained and so does not free them."""
        self.spare_copies: dict[int, UntypedStorage] = {}
        """Where memory is short: what a lower plan may have to replay from."""
        self.after_serving: Callable[[], None] | None = None
        """For measuring a node apart from the replays that come before it."""
        self.loans: list[Loan] = []
        """What the last node may have written to, and other nodes have saved too."""

    @property
    def in_forward(self) -> bool:
        return self.phase in _FORWARD

    @property
    def steps_done(self) -> int:
        return self.follower.native.steps_done if self.follower else len(self.tape.ops)

    @property
    def packs_done(self) -> int:
        return self.follower.native.packs_done if self.follower else len(self.packs)

    def move_to(self, phase: Phase) -> None:
        assert self.phase in _COMES_FROM[phase], f"{self.phase} can't lead to {phase}"
        self.phase = phase

    def seal(self, choose_plan: Callable[[], ExecutionPlan]) -> None:
        self.choose_plan = choose_plan
        self.move_to(Phase.SEALED)

    def abandon_plan(self) -> None:
        """Go on as if there had never been a plan."""
        plan, self.plan = self.plan, None
        self.cache.traffic.follow(NO_TRANSFERS)
        if self.phase in _COMES_FROM[Phase.RECORDING]:
            self.move_to(Phase.RECORDING)
        if plan is None:
            return
        tape, planned = self.tape, plan.simulator.problem.values
        self.ops_followed = len(tape.ops)
        self.watch.forget_plan()
        # Holding a buffer has hidden when the model let go of it, so go by the plan's record.
        for buffer, storage in tape.living():
            if not _torch.has_tensors(storage) and buffer.value.index < len(planned):
                released = min(planned[buffer.value.index].released, len(tape.ops))
                tape.note_freed(buffer, max(released, buffer.last_read + 1))
        for value in self.cache.at_hand() - self.always_kept - self.cache.guards.keys():
            if not tape.values[value].must_save:
                self.cache.drop(value)
        self.to_encode = {b: storage for b, storage in self.to_encode.items() if b.value.must_save}

    def can_make_room_after(self, error: BaseException) -> bool:
        return bool(self.plan and self.lower_budget and is_out_of_memory(error))

    def make_room(self) -> None:
        """Drop all that can be replayed, and have backward choose a lower plan."""
        self.abandon_plan()
        if self.lower_budget:
            self.lower_budget()

    def guards(self) -> list[WriteGuard]:
        of_values = [guard for each in self.cache.guards.values() for guard in each.values()]
        return [*of_values, *self.replay_inputs.guards_of_copies(), *self.operand_guards]

    # What autograd has saved

    def substitute(self, saved: SavedTensor, buffer: Buffer, offset: int) -> None:
        self.saves_on[saved.buffer].remove(saved)
        self.saves_on[buffer].append(saved)
        saved.instead_of, saved.buffer, saved.offset = saved.buffer, buffer, offset

    def save_by_value(self, saves: Iterable[SavedTensor]) -> None:
        """A region's second run would not see what is written to its tensors after the first."""
        for saved in saves if self.region_nodes else ():
            if (handle := saved.handle()) and any(saved.sequence in r for r in self.region_nodes):
                handle.by_value = True

    def set_aside(self, buffer: Buffer) -> bool:
        """Before a write: move what was saved by value to a buffer that keeps the old value."""
        saves = [s for s in self.saves_on.get(buffer, ()) if (h := s.handle()) and h.by_value]
        if saves:
            self.has_set_aside = True
            old = copy.copy(buffer)
            self.saves_on[old], old.storage = saves, None
            for saved in saves:
                self.saves_on[buffer].remove(saved)
                saved.buffer, saved.alias, saved.final_version = old, None, saved.version
        return bool(saves)

    def live_saves(self, buffer: Buffer | None = None) -> Iterator[SavedTensor]:
        """The saved tensors that autograd still has, all of them or those on one buffer."""
        saves = self.saves if buffer is None else self.saves_on.get(buffer, ())
        return (saved for saved in saves if saved.handle() is not None)

    def has_saves(self, buffer: Buffer) -> bool:
        return buffer in self.saves_on and any(self.live_saves(buffer))

    def is_needed(self, buffer: Buffer) -> bool:
        """Whether backward reads any of a buffer's data."""
        return any(saved.need != "shape" for saved in self.live_saves(buffer))

    def is_needed_whole(self, buffer: Buffer) -> bool:
        return any(saved.need == "whole" for saved in self.live_saves(buffer))

    def way_to_store(self, buffer: Buffer) -> Storage | None:
        """A smaller form that serves everyone who has saved the buffer."""
        needs = {saved.need for saved in self.live_saves(buffer)} - {"shape"}
        if not needs or not buffer.nbytes:
            return None
        way: Storage | None = exact_codec(self.tape, buffer.value, self.rules)
        if way is None and len(needs) == 1 and isinstance(need := needs.pop(), Storage):
            way = need
        return way if way and way.stored_bytes(buffer.nbytes) < buffer.nbytes else None

    def goes_to_the_host(self, buffer: Buffer) -> bool:
        """Once the model lets go of it. Without a plan, only what has no code and no replay."""
        value = buffer.value
        if self.plan:
            return value.index in self.plan.choices.offloaded
        if self.cache.traffic.host_limit is None or not value.must_save or self.has_inner_backward:
            return False
        return can_leave(value.nbytes, value.device) and not self.has_forced_code(buffer)

    def has_forced_code(self, buffer: Buffer) -> bool:
        is_free = buffer.value.index not in self.replay_inputs
        return bool(buffer.value.must_save and is_free and self.way_to_store(buffer))

    def way_for(self, value: int) -> Storage | None:
        """`way_to_store` by the value's index, once the forward pass is over."""
        if not self._buffers:
            self._buffers = {buffer.value.index: buffer for buffer in self.saves_on}
        return self.way_to_store(self._buffers[value]) if value in self._buffers else None

    def ending(self) -> Hashable:
        """With the ops, what tells this call from another that needs a different plan."""
        saves = [
            (s.index, s.buffer.value.index, s.layout, s.need) for s in self.saves if s.handle()
        ]
        return len(self.tape.values), tuple(saves), self.constraints()

    def constraints(self) -> Hashable:
        """What the model, and not the plan, has decided about its values."""
        survivors = frozenset([buffer.value.index for buffer in self.survivors])
        regions = bool(self.regions), self.has_handed_back
        kept, hints = frozenset(self.always_kept), tuple(self.hints)
        weights = tuple(filter(None, map(weight_read_by, self.tape.ops)))
        return survivors, kept, hints, self.tiling, regions, weights
