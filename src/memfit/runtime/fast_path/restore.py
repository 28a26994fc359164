"""Leaving the fast path: giving a frame all that it would have recorded by now."""

from __future__ import annotations

from dataclasses import replace

from memfit import _torch
from memfit.runtime.fast_path.call import FastCall
from memfit.runtime.frame import CallFrame, State
from memfit.runtime.handles import GONE, SavedTensor
from memfit.tape.records import Buffer, ValueRecord


def leave_fast_path(frame: CallFrame) -> None:
    """At any moment of the forward or the backward pass. It does nothing the second time."""
    call: FastCall | None = frame.fast_call
    if call is None:
        return
    frame.fast_call, frame.has_left_fast_path = None, True
    tape, template = frame.tape, call.template
    if frame.in_forward:
        template.note_outcome(stayed=False)
    for index in range(call.index):
        tape.append(call.record_of(index))
    tape.values += [_value(call, v) for v in template.values if v.made_at < call.index]
    _restore_cache(frame, call)
    buffers = _restore_buffers(frame, call)
    frame.survivors = [buffers[buffer.value.first] for buffer in frame.survivors]
    _restore_saves(frame, call, buffers)
    if frame.in_forward:
        _hold_as_planned(frame)
        if call.is_resized and frame.plan:
            frame.move_to(State.RESIZED)
    else:
        for own, usual in zip(tape.values, template.values, strict=False):
            own.keepable = usual.keepable
        # The plan also knows of those after the stop, which autograd holds by itself.
        unheard = [pack.saved for pack in template.packs[len(call.handles) :] if pack.saved]
        frame.saves += [replace(saved, handle=GONE) for saved in unheard]


def _value(call: FastCall, usual: ValueRecord) -> ValueRecord:
    at = usual.overwritten_at
    overwritten_at = at if at is not None and at < call.index else None
    nbytes = call.bytes_of(usual.index)
    return replace(usual, nbytes=nbytes, keepable=True, overwritten_at=overwritten_at)


def _restore_cache(frame: CallFrame, call: FastCall) -> None:
    cache, count = frame.cache, len(frame.tape.values)
    for value in list(call.watched):
        call.guard_watched(value)
    for value, tensor in call.tensors.items():
        cache.keep(value, tensor.untyped_storage(), is_source=value in call.template.sources)
    call.tensors.clear()
    # The op that was not confirmed may have held its inputs already.
    cache.forget_from(count)
    frame.replay_inputs.restore(call.template.held, count)


def _restore_buffers(frame: CallFrame, call: FastCall) -> dict[int, Buffer]:
    """By their first values."""
    tape, done, buffers = frame.tape, call.index, {}
    last = {value.first: value for value in tape.values}
    for usual in call.template.buffers:
        if (value := last.get(usual.value.first)) is None:
            break
        buffer = Buffer(value.nbytes, value.device, usual.allocated_at, None, 0)
        buffer.value, buffer.last_read = value, min(usual.last_read, done - 1)
        storage, expected = call.storages[value.first](), usual.freed_at
        if storage is None or not _torch.has_tensors(storage):
            buffer.freed_at = done if expected is None else min(expected, done)
        if storage is not None and frame.state not in (State.SEALED, State.BACKWARD):
            tape.follow(buffer, storage)
        tape.buffers.append(buffer)
        buffers[value.first] = buffer
    return buffers


def _restore_saves(frame: CallFrame, call: FastCall, buffers: dict[int, Buffer]) -> None:
    handed_over = {saved.index: saved for saved in frame.saves}
    frame.saves, frame.saves_on = [], {}
    for index, (ops_before, usual, first, is_input) in enumerate(call.template.packs):
        if index == len(call.handles):
            break
        saved = usual and (handed_over.get(usual.index) or call.own_saved(index))
        frame.packs.append((ops_before, saved, is_input))
        if saved is None:
            continue
        result = saved.instead_of and buffers.get(saved.buffer.value.first)
        saved.buffer, saved.instead_of = buffers[first], None
        if frame.in_forward:
            _undo_the_end(frame, call, saved, result)
        elif result:
            saved.buffer, saved.instead_of = result, saved.buffer
        frame.saves.append(saved)
        frame.saves_on.setdefault(saved.buffer, []).append(saved)
        if (handle := saved.handle()) and handle.settled is not None:
            handle.ready = handle.settled.untyped_storage()
        if (tensor := call.held[index]) is not None and saved.is_rebound(tensor):
            saved.alias = None
            saved.follow_rebinding()
        elif tensor is not None:
            frame.watch.add(saved, tensor, tensor.untyped_storage(), -1)
    call.held.clear()


def _undo_the_end(
    frame: CallFrame, call: FastCall, saved: SavedTensor, result: Buffer | None
) -> None:
    """The template has what its whole forward pass found out, and this call may go another way."""
    if saved.owner is None or saved.owner >= call.index:
        saved.need, saved.owner = "whole", None
    elif result and result.value.op == saved.owner:
        frame.substitutes.append((saved, result, result.value, saved.offset))
    saved.offset = saved.own_offset


def _hold_as_planned(frame: CallFrame) -> None:
    """The fast path holds a value only once it knows that no write will follow."""
    cache, choices = frame.cache, frame.plan.choices if frame.plan else None
    for buffer, storage in frame.tape.living():
        value = buffer.value
        if buffer.allocated_at is None:
            continue
        if value.must_save:
            is_wanted = is_coded = buffer in frame.saves_on
        else:
            is_coded = choices is not None and value.index in choices.coded
            is_wanted = is_coded or (choices is not None and value.index in choices.kept)
        if is_wanted:
            cache.keep(value.index, storage)
        elif value.index not in frame.replay_inputs:
            cache.drop(value.index)
        if is_coded:
            frame.to_encode[buffer] = storage
