"""Straight-line code that records the ops of one signature, in a tenth of `Recorder`'s time.

It does just what `Recorder._record` does in the usual case, with no loop and hardly a call. For
`mul(x0, x1)` it comes to this, and `inspect.getsource(op.record)` shows the real thing:

    if the arguments are of another signature, or one has lost its mark: return MISS
    result = kernel(x0, x1)
    if the result is not a new tensor: return recorder.end_in_full(...)
    outline = the values read and made, the grad mode, ...
    details = the sizes, strides and numbers, the backend's settings, ...
    op = expected if those are the expected op's, else OpRecord(...)

So a planned step makes no records: each op only passes the guard of the one that the plan expects.
Sizes are never compiled in, so first calls and new shapes run the same code.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import operator
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.device import HOST, backend_of
from memfit.device.streams import stream_of
from memfit.layout import Layout, shared_layout
from memfit.ops import WRITES, OpInfo, Role, draws, settings
from memfit.ops.replayable import may_race, waits
from memfit.ops.shortcuts import has_shortcut, shortcut_for
from memfit.tape import marks, randomness
from memfit.tape.call_stack import hides_its_work
from memfit.tape.listener import TensorArgument
from memfit.tape.records import SCRATCH, SHAPE_ONLY, Buffer, OpRecord, TensorRef, ValueRecord
from memfit.tape.replay import returned_tensors
from memfit.tape.signature import (
    PLAIN_TENSORS,
    FixedSlot,
    ListSlot,
    NumberSlot,
    Signature,
    Slot,
    signature_of,
)
from memfit.tape.tape import StorageRef

Record = Callable[[Any, tuple[Any, ...], dict[str, Any], OpRecord], Any]
"""Takes the recorder, the op's arguments and the expected record. Returns the result or `MISS`."""
MISS = object()
"""The op has not run, and has to be recorded in full."""
MOST_SIGNATURES = 4096

_by_signature: dict[tuple[int, Signature], Record | None] = {}
_numbers = itertools.count()
_GLOBALS: dict[str, Any] = {
    **{
        str(each.__name__): each
        for each in (
            *(Buffer, Layout, OpRecord, StorageRef, Tensor, TensorArgument, TensorRef),
            *(ValueRecord, hides_its_work, returned_tensors, shortcut_for, stream_of),
            *(randomness.run_recorded, settings.snapshot_of, marks.unmark, marks.restore_marks),
        )
    },
    "MISS": MISS,
    "MethodType": MethodType,
    "PLAIN_TENSORS": PLAIN_TENSORS,
    "backend_of": backend_of,
    "call": operator.call,
    "current_stream": _torch.current_stream,
    "is_grad_enabled": torch.is_grad_enabled,
    "is_inference_mode_enabled": torch.is_inference_mode_enabled,
    "is_marked": marks.is_marked,
    "is_ordinary": _torch.is_ordinary,
    "new": tuple.__new__,
    "resize_writable": _torch.resize_writable,
    "set_copy_on_write": _torch.set_copy_on_write,
    "shared_layout": shared_layout,
    "weak": weakref.ref,
}


def record_for(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Record | None:
    """None if calls like this one are always recorded in full."""
    if not info.can_rerun or (signature := signature_of(info, args, kwargs)) is None:
        return None
    key = id(info), signature
    if key not in _by_signature and len(_by_signature) < MOST_SIGNATURES:
        _by_signature[key] = _Writer(info, signature, args, kwargs).compiled()
    return _by_signature.get(key)


@dataclass
class _Operand:
    """A tensor argument. In the code it is `x3`, with `storage3`, `buffer3` and `value3`."""

    number: int
    layout: Layout
    role: Role

    def fill(self, text: str) -> str:
        return text.replace("#", str(self.number))


class _Writer:
    def __init__(
        self, info: OpInfo, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"info": info, "func": info.func, "kernel": info.kernel}
        self.operands: list[_Operand] = []
        self.unpacking: list[str] = []
        self.mismatches = [f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs"]
        self.numbers: list[str] = []
        self.recorded: dict[int | str, str] = {}
        """For each argument, the expression that stands for it in the record."""
        self.unpacking += ["[" + ", ".join(f"a{place}" for place in range(len(args))) + "] = args"]
        roles = info.roles_for(args, kwargs)
        for place, slot in signature:
            arg = args[place] if isinstance(place, int) else kwargs[place]
            if isinstance(place, str):
                self.unpacking += [f"a{place} = kwargs[{place!r}]"]
            role = roles.get(place, Role.READ)
            self.recorded[place] = self._argument(f"a{place}", slot, arg, role)
        self.written = [each for each in self.operands if each.role in WRITES]
        self.updated = [each for each in self.written if each.role is not Role.TRACK]
        devices = [each.layout.device for each in self.operands]
        self.device = kwargs.get("device") or next((d for d in devices if d != HOST), HOST)
        self.is_random = draws(info, args, kwargs)
        returns = [str(each.type) for each in _torch.schema_of(info.func).returns]
        self.returns_a_tensor = "Tensor" in returns or "List[Tensor]" in returns
        self.is_in_place = returns == ["Tensor"] and len(self.updated) == len(self.written) == 1
        self.makes_one = returns == ["Tensor"] and not self.written

    def _constant(self, name: str, value: Any) -> str:
        self.constants[name] = value
        return name

    def _argument(self, name: str, slot: Slot, arg: Any, role: Role) -> str:
        """Note what has to be checked of it, and return its expression for the record."""
        if isinstance(slot, FixedSlot):
            fixed = self._constant(f"fixed_{name}", slot.value)
            kind = self._constant(f"type_{name}", slot.kind)
            self.mismatches += [f"type({name}) is not {kind} or {name} != {fixed}"]
            return fixed
        if isinstance(slot, NumberSlot):
            self.mismatches += [f"type({name}) is not {slot.kind.__name__}"]
            if slot.kind is list:
                self.mismatches += [f"not whole_numbers.issuperset(map(type, {name}))"]
                self._constant("whole_numbers", frozenset([int]))
            # 0.0 equals -0.0.
            self.numbers += [f"({name} or str({name}))" if slot.kind is float else name]
            return f"tuple({name})" if slot.kind is list else name
        if isinstance(slot, ListSlot):
            names = [f"{name}_{index}" for index in range(len(arg))]
            self.mismatches += [f"type({name}) is not list"]
            self.unpacking += [f"[{', '.join(names)}] = {name}"]
            items = zip(names, slot.items, arg, strict=True)
            text = ", ".join([self._argument(*item, role) for item in items])
            return f"[{text}]" if any(isinstance(item, Tensor) for item in arg) else f"({text},)"
        self.operands += [operand := _Operand(len(self.operands), Layout.of(arg), role)]
        self._constant(operand.fill("dtype#"), slot.dtype)
        self._constant(operand.fill("device#"), slot.device)
        self._constant(operand.fill("role#"), role)
        self.unpacking += [operand.fill(f"x# = {name}")]
        text = "type(x#) not in PLAIN_TENSORS or x#.dtype is not dtype# or x#.device != device#"
        text += " or x#.is_neg()" + " or x#.is_conj()" * slot.dtype.is_complex
        self.mismatches += [operand.fill(text)]
        return operand.fill("ref#")

    def compiled(self) -> Record | None:
        info, device = self.info, self.device
        if (
            not self.returns_a_tensor
            or len(self.updated) > 1
            or may_race(info, self.args, self.kwargs, device)
            or waits(info, [(each.layout, each.role) for each in self.operands], device)
        ):
            return None
        for part in (self._check, self._run, self._results, self._hold, self._record, self._values):
            part()
        source = "def record(recorder, args, kwargs, expected):\n"
        source += "".join(f"    {line}\n" for line in self.lines)
        source += self._rerun() if self._reruns else ""
        name = f"<memfit {info.func} {next(_numbers)}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        scope: dict[str, Any] = _GLOBALS | self.constants | {"device": device}
        exec(compile(source, name, "exec"), scope)
        record: Record = scope["record"]
        return record

    @property
    def _reruns(self) -> bool:
        roles = {each.role for each in self.operands}
        is_direct = not (self.is_random or has_shortcut(self.info.func))
        return is_direct and roles.isdisjoint([Role.SHAPE, Role.TRACK])

    def _rerun(self) -> str:
        """The replay of such a record."""
        given = []
        for place, text in self.recorded.items():
            name = f"{place}=" if isinstance(place, str) else ""
            own = f"op.kwargs[{place!r}]" if name else f"op.args[{place}]"
            given += [
                name
                + (
                    re.sub(r"ref(\d+)", r"tensor_for(refs[\1])", text)
                    if re.search(r"\bref\d", text)
                    else own
                )
            ]
        is_one = self.makes_one or self.is_in_place
        call = f"kernel({', '.join(given)})"
        return (
            "def rerun(op, tensor_for):\n"
            "    if tuple(map(call, getters)) == op.settings[1]:\n"
            "        refs = op.refs\n"
            f"        return {f'[{call}]' if is_one else f'returned_tensors({call})'}\n"
        )

    def _add(self, text: str, operands: list[_Operand] | None = None) -> None:
        """Lines that are indented by twelve spaces, once or else for each operand."""
        lines = [line.removeprefix(12 * " ") for line in text.splitlines() if line.strip()]
        if operands is None:
            self.lines += lines
        for operand in operands or ():
            self.lines += map(operand.fill, lines)

    def _each(self, text: str, operands: list[_Operand] | None = None) -> str:
        """The items of a tuple."""
        operands = self.operands if operands is None else operands
        return "".join(operand.fill(text) + ", " for operand in operands)

    def _check(self) -> None:
        self._add(f"""
            tape, grad_enabled = recorder.tape, is_grad_enabled()
            if is_inference_mode_enabled() or (not grad_enabled and hides_its_work()):
                return MISS
            living, values, index = tape.by_address, tape.values, len(tape.ops)
            try:
                {"; ".join(self.unpacking)}
                if {" or ".join(self.mismatches)}:
                    return MISS
                {self._each("storage#")}_ = {self._each("x#.untyped_storage()")}None
                shapes = ({self._each("x#.shape, x#.stride(), x#.storage_offset()")})
            except (ValueError, KeyError, TypeError, RuntimeError):
                return MISS""")
        self._add(
            """
            buffer# = living.get(id(storage#))
            if buffer# is None or buffer#.storage() is not storage#:
                if not is_ordinary(x#):
                    return MISS
                buffer# = tape.buffer_of(storage#)
            value#, buffer#.last_read, marked# = buffer#.value, index, is_marked(x#)
            if not marked# and value#.op is not None:
                return MISS""",
            self.operands,
        )
        if self.is_random:
            self._add("""
            if (source := backend_of(device).default_generator(device)) is None:
                return MISS""")
        if self.written:
            are_distinct = f"len({{{self._each('buffer#', self.written)}}}) == {len(self.written)}"
            self._add(f"""
            if tape.is_sharded{f" or not {are_distinct}" * (len(self.written) > 1)}:
                return MISS""")

    def _run(self) -> None:
        device, stream = self.device, "None"
        if stream_of(device) is not None:
            stream = (
                "stream_of(device)" if device.index is None else f"current_stream({device.index})"
            )
        self._add(f"""
            listener = recorder.listener
            listener.before_op(func)
            stream, generator = {stream}, None""")
        # Letting go of a saved tensor may have shown an unseen write to its storage.
        self._add(
            """
            if buffer#.value is not value#:
                return MISS""",
            self.operands,
        )
        self._add(
            """
            value#.overwritten_at = index
            listener.before_write(buffer#, storage#)
            unmark(storage#)""",
            self.written,
        )
        read = [each for each in self.operands if each not in self.written]
        if self.written:
            self._add("            marked# = marked# and is_marked(x#)", read)
        draw = "result, generator = run_recorded(info, args, kwargs, source)"
        marked = f"({self._each('(x#, marked#)', read)})"
        losses = " or ".join(each.fill("(marked# and not is_marked(x#))") for each in read)
        self._add(f"""
            try:
                {draw if self.is_random else "result = kernel(*args, **kwargs)"}
            except Exception as error:
                if recorder.may_retry(error, info, args, kwargs, {marked}):
                    return MISS
                raise
            loses_mark = {losses or False}
            if loses_mark:
                restore_marks({marked})
            if tape.dead:
                tape.note_deaths()""")

    @functools.cached_property
    def _give_up(self) -> str:
        return "return recorder.end_in_full(info, args, kwargs, result, generator, loses_mark)"

    def _results(self) -> None:
        if self.makes_one:
            is_usual = "type(result) is Tensor" + " and is_ordinary(result)" * (
                not self.info.is_pointwise
            )
            self._add(f"""
            if not ({is_usual}) or id(storage := result.untyped_storage()) in living:
                {self._give_up}
            result_bytes, dtype = storage.nbytes(), result.dtype
            made = (
                result.shape, result.stride(), dtype, result.device,
                result.is_conj(), result.is_neg(),
            )
            positions = (0,)""")
        elif self.is_in_place:
            self._add("            result_bytes, made, positions = 0, (), ()")
        else:
            self._add(f"""
            results = returned_tensors(result)
            if not all(map(is_ordinary, results)) or not (fresh := recorder.fresh_among(results)):
                {self._give_up}
            made, positions = tuple(map(Layout.of, fresh.values())), tuple(fresh)
            result_bytes = sum([each.untyped_storage().nbytes() for each in fresh.values()])""")
        self._add(
            f"""
            if storage#.nbytes() != buffer#.nbytes:
                {self._give_up}
            result_bytes += buffer#.nbytes""",
            self.written,
        )

    def _hold(self) -> None:
        inherited = "".join(each.fill("value#.must_save or ") for each in self.updated)
        self._add(
            f"            must_save, shortcut, note = {inherited}recorder.must_save, None, None"
        )
        for operand in self.operands:
            if operand.role in (Role.SHAPE, Role.TRACK):
                unread = SHAPE_ONLY if operand.role is Role.SHAPE else SCRATCH
                self._add(f"            source# = {unread}", [operand])
                continue
            self._add(
                f"""
            source# = value#.index
            if value#.must_save and not must_save:
                layout = {self._layout(operand)}
                read = TensorArgument(x#, storage#, buffer#, value#, layout, role#, loses_mark)
                if (held := listener.hold_for_replay(read, result_bytes)) is None:
                    {self._give_up}
                source# = held.index""",
                [operand],
            )
        if has_shortcut(self.info.func):
            self._add("""
            if not must_save and (shortcut := shortcut_for(func, args)):
                note = recorder.note_for(shortcut, returned_tensors(result))""")

    def _layout(self, operand: _Operand) -> str:
        size, stride = (f"shapes[{3 * operand.number + place}]" for place in range(2))
        return f"shared_layout({size}, {stride}, dtype#, device#, False, False)"

    def _record(self) -> None:
        switches = self.info.switches
        group = self._constant("group", switches.on_host if self.device == HOST else switches)
        self._constant("getters", self.constants[group].getters)
        self._add(f"""
            first, switches = len(values), tuple(map(call, getters))
            outline = (
                record, grad_enabled, must_save, first, positions, {"dtype, " * self.makes_one}
                {self._each("value#.index, source#, x#.requires_grad")}
            )
            details = (
                shapes, made, result_bytes, switches, stream, shortcut, note,
                {", ".join(self.numbers)}
            )
            is_alike = outline == expected.outline
            if is_alike and details == expected.details and generator is None:
                op = expected
            else:""")
        for operand in self.operands:
            self._add(
                f"""
                layout# = {self._layout(operand)}
                ref# = new(TensorRef, (source#, layout#, shapes[{3 * operand.number + 2}]))""",
                [operand],
            )
        recorded = self.recorded.items()
        args = "".join(f"{text}, " for place, text in recorded if isinstance(place, int))
        kwargs = ", ".join(
            f"{place!r}: {text}" for place, text in recorded if isinstance(place, str)
        )
        returned = "1" if self.makes_one or self.is_in_place else "len(results)"
        reads = self._each("(value#.index, layout#, x#.requires_grad)")
        written = "".join(
            each.fill(f"(value#.index, first + len(positions) + {self.written.index(each)}), ")
            for each in self.updated
        )
        self._add(f"""
                refs = ({self._each("ref#")}) + ((note,) if note else ())
                if is_alike and not note:
                    inputs, created, written = expected.inputs, expected.created, expected.written
                else:
                    inputs = tuple({{ref[0]: None for ref in refs if ref[0] >= 0}})
                    created = tuple(zip(positions, range(first, first + len(positions))))
                    written = ({written})
                op = OpRecord(
                    func, (func, grad_enabled, ({reads})),
                    ({args}), {{{kwargs}}}, refs, inputs, created, written,
                    {"(shared_layout(*made),)" if self.makes_one else "made"},
                    not must_save, grad_enabled, snapshot_of(group, switches), generator, stream,
                    shortcut, note, {returned}, loses_mark,
                    record, outline, details, {"rerun" if self._reruns else None},
                )""")

    def _values(self) -> None:
        if self.makes_one:
            self._add("""
            value = ValueRecord(first, result_bytes, made[3], index, must_save, first, index)
            watch = StorageRef(storage, tape.on_death)
            watch.address = id(storage)
            buffer = Buffer(result_bytes, made[3], index, watch, index)
            buffer.value = value
            values.append(value)
            tape.buffers.append(buffer)
            living[id(storage)] = buffer
            if set_copy_on_write(result):
                storage.resize_ = MethodType(resize_writable, watch)
            if first not in listener.dropped or must_save:
                listener.on_value(buffer, storage)""")
        elif not self.is_in_place:
            self._add("            recorder.add_fresh(fresh.values(), index, must_save)")
        self._add(
            "            recorder.add_written(x#, storage#, buffer#, role#, index, must_save)",
            self.written,
        )
        first_result = "result" if self.makes_one or self.is_in_place else "results[0]"
        self._add(f"""
            if op is not expected:
                listener.after_op(op, is_alike)
            if grad_enabled and op.has_rules:
                recorder.last_result = weak({first_result})
            {"tape.ops.append(op) if op is expected else " * (self.device == HOST)}tape.append(op)
            return result""")
