"""What all calls of one kind share: the steps of the forward pass, and what was found about them.

A trace is made once, from the state of the call that was analyzed. It holds no tensor and never
changes, so calls on several threads may follow it at once. Plans, analyses and the native follower
all refer to this one object.

A buffer goes by the index of its first value here, which is `ValueRecord.first`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from memfit.device import backend_of
from memfit.ops import trust
from memfit.ops.info import FunctionOp
from memfit.runtime.state import CallState, Pack
from memfit.tape.marks import storage_is_marked
from memfit.tape.records import OpRecord
from memfit.tape.rerun import Rerun
from memfit.tape.tape import COPY


class Trace:
    def __init__(self, state: CallState) -> None:
        """The call's forward pass has just ended."""
        tape, cache = state.tape, state.cache
        self.steps = tuple(tape.ops)
        self.values = tuple(tape.values)
        self.buffers = tuple(tape.buffers)
        self.survivors = tuple(state.survivors)
        self.rules = state.rules
        self.streams = frozenset(tape.streams)
        self.is_sharded = tape.is_sharded
        self.first_tiled_step = state.first_tiled_step
        self.regions = frozenset(state.regions)
        """Those of `checkpoint` that were seen through."""

        self.shared_reruns = {
            index: rerun
            for index, step in enumerate(self.steps)
            if (rerun := step.own_rerun()) and _needs_no_watching(step, rerun)
        }
        """By step, for the custom ops that the follower runs as it does ATen's, with no Python."""

        # What autograd has saved
        self.packs = tuple(map(_without_tensors, state.packs))
        self.pack_of = tuple(index for index, pack in enumerate(self.packs) if pack.saved)
        """For each saved tensor, its place among the packs."""
        self.saves = tuple(pack.saved for pack in self.packs if pack.saved)
        self.unused_packs = tuple(
            index
            for index, pack in enumerate(state.packs)
            if pack.saved and not pack.saved.handle()
        )
        """Those that autograd has dropped again before the call ended."""
        self.needed = frozenset(b.value.index for b in state.saves_on if state.is_needed(b))
        self.ways = {buffer.value.index: state.way_to_store(buffer) for buffer in state.saves_on}
        self.encoded = frozenset(cache.stored) - cache.away()

        functions = (step for step in self.steps if isinstance(step.func, FunctionOp))
        reads = (read for step in functions for read in step.call[2])
        self.constants = frozenset(value for value, _, requires_grad in reads if not requires_grad)
        """What replayable `Function`s read and give no gradient, such as RoPE's angles. Many nodes
        save each, and a backward that wrote over one would fail under `checkpoint` too."""

        # What replays read and can't recompute
        self.replay_inputs = state.replay_inputs.values()
        self.sources = frozenset(cache.sources)
        self.guarded = cache.sent_guards | {v: frozenset(own) for v, own in cache.guards.items()}
        """The places that have a guard, by value."""
        self.weights = frozenset(
            value
            for value in self.sources
            if all(guard.is_weight for guard in cache.guards.get(value, {}).values())
        )
        self.unmarked = frozenset(
            value
            for value, storage in cache.sources.items()
            if backend_of(storage.device).is_asynchronous and not storage_is_marked(storage)
        )
        """The sources to which the forward pass itself has taken a pointer."""

        obstacle = _obstacle_in(state)
        by_a_mode = None if state.is_heard_natively else "it was recorded by a dispatch mode"
        self.obstacle = by_a_mode or obstacle
        """Why the native follower can't follow it, if so."""
        self.is_slow = bool(obstacle if state.stands_for_a_native_call else self.obstacle)
        """Whether such calls go through Python."""
        self.lowered: Any = None
        """The follower's tables, which it makes when it first needs them."""


def _without_tensors(pack: Pack) -> Pack:
    if pack.saved is None or pack.saved.alias is None:
        return pack
    return pack._replace(saved=replace(pack.saved, alias=None))


def _needs_no_watching(step: OpRecord, rerun: Rerun) -> bool:
    """On the host, a kernel from outside ATen must not be given marked tensors."""
    is_plain = not (rerun.forward or rerun.written or step.grad_enabled)
    return is_plain and step.stream is not None and trust.draws_nothing(rerun.kernel)


def _obstacle_in(state: CallState) -> str | None:
    tape, saves = state.tape, state.saves
    held = {v for v in state.replay_inputs.values() if tape.values[v].must_save != COPY}
    handles = (handle for saved in saves if (handle := saved.handle()))
    if state.has_handed_back:
        return "it has made a real checkpoint region of one that it began to see through"
    if state.hints:
        return "it has hints"
    if state.has_inner_backward:
        return "it has a backward pass inside"
    if len(tape.streams) > 1:
        return "it uses several streams"
    if not all(map(_can_be_confirmed, tape.ops)):
        return "it has a conjugate or negative view"
    if any(value.nbytes != tape.values[value.first].nbytes for value in tape.values):
        return "it resizes a tensor"
    if any(tape.values[v].overwritten_at is not None for v in held | state.cache.sources.keys()):
        return "it overwrites a weight or an input that it has read"
    if state.has_set_aside or any(saved.final_version != saved.version for saved in saves):
        return "it overwrites a saved tensor"
    if any(handle.override() is not None for handle in handles):
        return "it rebinds a saved tensor"
    return None


def _can_be_confirmed(step: OpRecord) -> bool:
    layouts = [*step.layouts, *(ref.layout for ref in step.refs)]
    return not any(layout.conjugate or layout.negative for layout in layouts)
