"""Leaving the follower: giving a call the state that the recorder would have reached by now.

The trace has the state at the end of a whole forward pass. So this takes the part that has run, and
puts this call's own sizes, storages and saved tensors in it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from memfit import _torch
from memfit.layout import Layout
from memfit.runtime.handles import SavedTensor
from memfit.runtime.state import CallState, Phase
from memfit.tape.records import Buffer, ValueRecord
from memfit.tape.writes import WriteGuard
from memfit.utils.log import logger

if TYPE_CHECKING:
    from memfit.runtime.native.follower import Follower


def deoptimize(state: CallState, reason: str) -> None:
    """At any moment of the forward or the backward pass. It does nothing the second time."""
    follower: Follower | None = state.follower
    if follower is None:
        return
    follower.native.is_active = False
    state.follower, state.was_deoptimized = None, True
    done, steps = follower.native.steps_done, follower.trace.steps
    op = steps[done].func if done < len(steps) else "the end of the forward pass"
    logger.debug("A call left the follower at step %d (%s): %s.", done, op, reason)
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        _restore(state, follower, done)


def _restore(state: CallState, follower: Follower, done: int) -> None:
    tape = state.tape
    state.cache.traffic.land_sends()
    tape.streams.update(follower.trace.streams)
    for index in range(done):
        tape.append(follower.record_of(index))
    made = (v for v in follower.trace.values if v.made_at < done or follower.has_ended)
    tape.values += [_own_value(follower, value, done) for value in made]
    _restore_cache(state, follower)
    buffers = _restore_buffers(state, follower, done)
    state.survivors = [buffers[buffer.value.first] for buffer in state.survivors]
    _restore_saves(state, follower, buffers)
    if not follower.has_ended:
        _hold_as_planned(state)
    if state.in_forward and state.plan and follower.native.is_resized:
        state.move_to(Phase.RESIZED)


def _own_value(follower: Follower, usual: ValueRecord, done: int) -> ValueRecord:
    value = replace(usual, nbytes=follower.native.nbytes_of(usual.index))
    is_overwritten = usual.overwritten_at is not None and usual.overwritten_at < done
    if not (is_overwritten or follower.has_ended):
        value.keepable, value.overwritten_at = True, None
    return value


def _restore_cache(state: CallState, follower: Follower) -> None:
    cache, native, trace = state.cache, follower.native, follower.trace
    for index, tensor, fingerprint, is_intact in native.take_guards():
        value, _, is_weight, _ = follower.tables.guards[index]
        if fingerprint is None and is_intact:  # its mark has held, so the checksum is not too late
            guard = WriteGuard(tensor, is_weight=is_weight, is_stand_in=True)
        else:
            guard = WriteGuard.with_hash(tensor, fingerprint, is_weight)
        cache.guard(value, guard, (Layout.of(tensor), int(tensor.storage_offset())))
    for value in native.held_values():
        cache.keep(value, native.held(value), is_source=value in trace.sources)
        native.hold(value, None)
    # The op that was not confirmed may have held its inputs already.
    count = len(state.tape.values)
    cache.forget_from(count)
    state.replay_inputs.restore(trace.replay_inputs, count)


def _restore_buffers(state: CallState, follower: Follower, done: int) -> dict[int, Buffer]:
    """By their first values."""
    tape, buffers = state.tape, {}
    last_values = {value.first: value for value in tape.values}
    for usual in follower.trace.buffers:
        if (value := last_values.get(usual.value.first)) is None:
            break
        last_read = min(usual.last_read, done - 1)
        buffer = Buffer(value.nbytes, value.device, usual.allocated_at, None, last_read)
        buffer.value = value
        storage = follower.native.storage_for(value.index)
        if storage is None or not _torch.has_tensors(storage):
            buffer.freed_at = done if usual.freed_at is None else min(usual.freed_at, done)
        if storage is not None and state.phase not in (Phase.SEALED, Phase.BACKWARD):
            tape.follow(buffer, storage)
        tape.buffers.append(buffer)
        buffers[value.first] = buffer
    return buffers


def _restore_saves(state: CallState, follower: Follower, buffers: dict[int, Buffer]) -> None:
    handed_over = {saved.index: saved for saved in state.saves}
    state.saves, state.saves_on = [], {}
    for index, pack in enumerate(follower.trace.packs[: follower.native.packs_done]):
        if pack.saved is None:
            state.packs.append(pack)
            continue
        if pack.saved.index in handed_over:
            saved, tensor = handed_over[pack.saved.index], None
        else:
            saved, tensor = follower.take_saved(index)
        state.packs.append(pack._replace(saved=saved))

        # The record still names the trace's buffers.
        substitute = saved.instead_of and buffers.get(saved.buffer.value.first)
        saved.buffer = buffers[(saved.instead_of or saved.buffer).value.first]
        saved.instead_of = None
        if not follower.has_ended:
            _undo_the_end(state, saved, substitute)
        elif substitute:
            saved.buffer, saved.instead_of = substitute, saved.buffer
        state.saves.append(saved)
        state.saves_on.setdefault(saved.buffer, []).append(saved)

        if (handle := saved.handle()) and handle.settled is not None:
            handle.ready = handle.settled.untyped_storage()
        if tensor is not None and saved.is_rebound(tensor):
            saved.alias = None
            saved.follow_rebinding()
        elif tensor is not None:
            state.watch.add(saved, tensor, tensor.untyped_storage(), -1)


def _undo_the_end(state: CallState, saved: SavedTensor, substitute: Buffer | None) -> None:
    """The trace has what its whole forward pass found out, and this call may go another way."""
    if saved.owner is None or saved.owner >= len(state.tape.ops):
        saved.need, saved.owner = "whole", None
    elif substitute and substitute.value.op == saved.owner:
        state.substitutes.append((saved, substitute, substitute.value, saved.offset))
    saved.offset = saved.own_offset


def _hold_as_planned(state: CallState) -> None:
    """The follower holds a value only once it knows that no write will follow."""
    cache, choices = state.cache, state.plan.choices if state.plan else None
    for buffer, storage in state.tape.living():
        value = buffer.value
        if buffer.allocated_at is None:
            continue
        if value.must_save:
            is_wanted = is_coded = buffer in state.saves_on
            is_coded |= value.index in cache.whole and state.goes_to_the_host(buffer)
        else:
            is_coded = choices is not None and value.index in choices.coded
            is_coded |= state.goes_to_the_host(buffer)
            is_wanted = is_coded or (choices is not None and value.index in choices.kept)
        if is_wanted:
            cache.keep(value.index, storage)
        elif value.index not in state.replay_inputs:
            cache.drop(value.index)
        if is_coded:
            state.to_encode[buffer] = storage
