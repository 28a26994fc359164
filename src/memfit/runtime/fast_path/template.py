"""What later calls need of one call's forward pass. It holds no tensor.

A buffer goes by the index of its first value here, which is `ValueRecord.first`.
"""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import Role, op_info
from memfit.runtime.execution_plan import Stop
from memfit.runtime.frame import CallFrame
from memfit.runtime.handles import SavedTensor
from memfit.tape.marks import storage_is_marked
from memfit.tape.records import Buffer, OpRecord, TensorRef
from memfit.tape.tape import COPY

Place = tuple[Any, ...]
"""A saved tensor's shape, strides, offset and version."""


class Operand(NamedTuple):
    value: int
    ref: TensorRef
    """What a replay reads for it, which may be a copy."""
    requires_grad: bool
    role: Role


class Pack(NamedTuple):
    """One call of autograd's pack hook."""

    ops_before: int
    saved: SavedTensor | None
    """None for a `Passthrough`."""
    first: int
    is_input: bool


class Release(NamedTuple):
    """A buffer with saved tensors, for when the model lets go of it."""

    first: int
    value: int
    packs: tuple[int, ...]
    is_marked: bool
    must_save: bool


class Ending(NamedTuple):
    """The state of the forward pass where a call stops listening, which is usually at its end."""

    ops: int
    packs: int
    due: list[Release]
    shared: list[Release]
    """Those that the model has not let go of."""
    unused: list[int]
    """The packs that autograd has dropped again."""
    passing: list[tuple[int, int]]
    """The first and last value of each buffer that the model has made and let go of."""
    survivors: list[Buffer]


class Template:
    def __init__(self, frame: CallFrame, misses: int = 0) -> None:
        """`misses` are those of the template that this one replaces."""
        tape, cache = frame.tape, frame.cache
        self.rules, self.streams = frame.rules, tuple(tape.streams)
        self.ops, self.values, self.buffers = tape.ops, tape.values, tape.buffers
        self.survivors = frame.survivors
        self.loses_marks = any(op.loses_mark for op in tape.ops)
        self.sources = frozenset(cache.sources)
        self.guarded = {value: frozenset(guards) for value, guards in cache.guards.items()}
        self.quiet = frozenset(
            value
            for value, storage in cache.sources.items()
            if backend_of(storage.device).has_dear_fingerprints
            and not self.loses_marks
            and storage_is_marked(storage)
        )
        """Sources that nothing has taken a pointer to, and whose fingerprints had better wait."""
        self.held = frame.replay_inputs.values()
        self.needed = frozenset(b.value.index for b in frame.saves_on if frame.is_needed(b))
        self.codecs = {b.value.index: frame.codec_of(b) for b in frame.saves_on}
        self.encoded = frozenset(cache.codes)
        """Of the values that must be saved, those that are held as codes."""
        self.packs = [self._pack(*each) for each in frame.packs]
        self.unused = [
            index
            for index, (_, saved, _) in enumerate(frame.packs)
            if saved and saved.handle() is None
        ]

        # Generated code, which is made when it is first needed.
        self.guards: list[Callable[..., Any]] = []
        self._endings: dict[Stop | None, Ending] = {}
        self.unread_by: OrderedDict[Hashable, frozenset[int]] = OrderedDict()
        """For the values that a plan keeps and encodes, the `quiet` sources that it never reads."""
        self.views: dict[int, Callable[..., Any]] = {}
        self.turns: OrderedDict[Hashable, Any] = OrderedDict()
        self.misses, self._rest = misses, 0
        """How many calls in a row have left the fast path in their forward pass."""

    @staticmethod
    def _pack(ops_before: int, saved: SavedTensor | None, is_input: bool) -> Pack:
        if saved is None:
            return Pack(ops_before, None, -1, is_input)
        first = (saved.instead_of or saved.buffer).value.first
        return Pack(
            ops_before, saved if saved.alias is None else replace(saved, alias=None), first, False
        )

    @property
    def is_stale(self) -> bool:
        return self.misses > 2

    def is_worth_trying(self) -> bool:
        """A call that leaves the fast path costs more than one that was never on it."""
        self._rest -= 1
        return self._rest < 0

    def note_outcome(self, stayed: bool) -> None:
        self.misses = 0 if stayed else self.misses + 1
        self._rest = min(2 ** (self.misses - 2), 64) if self.is_stale else 0

    @functools.cached_property
    def funcs(self) -> list[Any]:
        """With one more that no op is."""
        return [*(op.func for op in self.ops), None]

    @functools.cached_property
    def packs_and_end(self) -> list[Pack]:
        return [*self.packs, Pack(-1, None, -1, False)]

    @functools.cached_property
    def places(self) -> list[Place]:
        """By the index of the pack."""
        saves = [pack.saved for pack in self.packs]
        return [(*s.layout[:2], s.own_offset, s.version) if s else () for s in saves]

    @functools.cached_property
    def pack_of(self) -> list[int]:
        """By the index of the saved tensor."""
        return [index for index, pack in enumerate(self.packs) if pack.saved]

    @functools.cached_property
    def releases(self) -> dict[int | None, list[Release]]:
        """By the op before which they come. Those under None outlive the call."""
        by_buffer: defaultdict[int, list[int]] = defaultdict(list)
        for index in self.pack_of:
            by_buffer[self.packs[index].first].append(index)
        found: dict[int | None, list[Release]] = {}
        for first, packs in by_buffer.items():
            saved: Any = self.packs[packs[0]].saved
            value = (saved.instead_of or saved.buffer).value
            is_marked, must_save = value.op is not None, bool(value.must_save)
            release = Release(first, value.index, tuple(packs), is_marked, must_save)
            found.setdefault(saved.released_at, []).append(release)
        return found

    def ending(self, stop: Stop | None) -> Ending:
        if stop not in self._endings:
            self._endings[stop] = self._last_ending() if stop is None else self._ending_at(stop)
        return self._endings[stop]

    def _last_ending(self) -> Ending:
        ops, releases = len(self.ops), self.releases
        due, shared = releases.get(ops, []), releases.get(None, [])
        passing = self._passing(ops, self.survivors)
        return Ending(ops, len(self.packs), due, shared, self.unused, passing, self.survivors)

    def _ending_at(self, stop: Stop) -> Ending:
        ops, packs = stop.ops, self.pack_of[stop.save] + 1
        later = [r for at, each in self.releases.items() if at is None or at >= ops for r in each]
        shared = [r._replace(packs=tuple(p for p in r.packs if p < packs)) for r in later]
        shared = [release for release in shared if release.packs]
        watched = {release.first for release in shared}
        survivors = [
            buffer
            for buffer in self._made_before(ops)
            if buffer.freed_at is None or buffer.freed_at >= ops or buffer.value.first in watched
        ]
        return Ending(ops, packs, [], shared, [], self._passing(ops, survivors), survivors)

    def _made_before(self, ops: int) -> list[Buffer]:
        return [b for b in self.buffers if b.allocated_at is not None and b.allocated_at < ops]

    def _passing(self, ops: int, survivors: list[Buffer]) -> list[tuple[int, int]]:
        others = set(survivors)
        return [(b.value.first, b.value.index) for b in self._made_before(ops) if b not in others]

    @functools.cached_property
    def surviving(self) -> frozenset[int]:
        return frozenset(buffer.value.index for buffer in self.survivors)

    @functools.cached_property
    def bound_to_numbers(self) -> frozenset[int]:
        """The ops for which other numbers might mean another need or codec."""
        owners = {p.saved.owner for p in self.packs if p.saved and p.saved.owner is not None}
        makers = {self.values[v].op for v, codec in self.codecs.items() if codec and codec.exact}
        return frozenset(owners | {op for op in makers if op is not None})

    @functools.cached_property
    def dtypes(self) -> list[torch.dtype]:
        """By value, that of the tensor which stands for it in `FastCall.tensors`."""
        found: dict[int, torch.dtype] = {}
        for op in self.ops:
            for ref in op.refs:
                found.setdefault(ref.value, ref.layout.dtype)
            found |= {
                value: each.dtype for (_, value), each in zip(op.created, op.layouts, strict=True)
            }
        return [found.get(value.first, torch.uint8) for value in self.values]

    @functools.cached_property
    def reinterprets(self) -> bool:
        """Whether any op reads a storage in another dtype than it was made in."""
        dtypes, refs = self.dtypes, (ref for op in self.ops for ref in op.refs)
        return any(ref.value >= 0 and ref.layout.dtype is not dtypes[ref.value] for ref in refs)

    def numbers_of(self, index: int) -> list[int | str]:
        """The places of an op's arguments that may differ from call to call."""
        op = self.ops[index]
        if op.args is None or index in self.bound_to_numbers or op_info(op.func).is_random:
            return []
        return [place for place, arg in arguments_of(op) if _is_number(arg)]

    def reads_of(self, index: int) -> tuple[Any, ...]:
        """For each operand its shape, strides and offset, and then the op's numbers."""
        op = self.ops[index]
        layouts = [(*each.ref.layout[:2], each.ref.offset) for each in operands_of(op)]
        args = dict(arguments_of(op))
        numbers = [args[place] for place in self.numbers_of(index)]
        return sum(layouts, ()) + tuple([list(n) if type(n) is tuple else n for n in numbers])


def arguments_of(op: OpRecord) -> list[tuple[int | str, Any]]:
    return [*enumerate(op.args or ()), *op.kwargs.items()]


def operands_of(op: OpRecord) -> list[Operand]:
    roles = op_info(op.func).roles_for(op.args or (), op.kwargs)
    places = [place for place, arg in arguments_of(op) for _ in refs_in(arg)]
    return [
        Operand(value, ref, requires_grad, roles.get(place, Role.READ))
        for (value, _, requires_grad), ref, place in zip(op.call[2], op.refs, places, strict=False)
    ]


def refs_in(arg: Any) -> Iterator[TensorRef]:
    for item in arg if type(arg) is list else (arg,):
        if type(item) is TensorRef:
            yield item


def with_refs(arg: Any, others: Iterator[Any]) -> Any:
    """A recorded argument, with the next of these in place of each `TensorRef`."""
    if type(arg) is list:
        return [with_refs(item, others) for item in arg]
    return next(others) if type(arg) is TensorRef else arg


def _is_number(arg: Any) -> bool:
    """Zero is left out of the floats, because it equals -0.0."""
    if type(arg) is tuple:
        return bool(arg) and all(type(item) is int for item in arg)
    return type(arg) is int or (type(arg) is float and arg != 0)


def template_after(frame: CallFrame, last: Template | None) -> Template | None:
    """The template for a kind of call, now that this frame has been one of that kind."""
    is_good = last and last.rules == frame.rules and not last.is_stale
    if is_good or frame.fast_call or frame.has_left_fast_path or not can_be_template(frame):
        return last
    return Template(frame, last.misses if last else 0)


def can_be_template(frame: CallFrame) -> bool:
    """Whether the tape tells all that happened, in ops that generated code can confirm."""
    tape, cache = frame.tape, frame.cache
    if frame.is_irregular or frame.hints or frame.has_inner_backward or tape.is_sharded:
        return False
    held = {v for v in frame.replay_inputs.values() if tape.values[v].must_save != COPY}
    return (
        len(tape.streams) <= 1
        and all(map(_is_confirmable, tape.ops))
        and all(value.nbytes == tape.values[value.first].nbytes for value in tape.values)
        and all(tape.values[value].overwritten_at is None for value in held | cache.sources.keys())
        and all(saved.final_version == saved.version for saved in frame.saves)
        and not any(
            (handle := saved.handle()) and handle.override() is not None for saved in frame.saves
        )
    )


def _is_confirmable(op: OpRecord) -> bool:
    layouts: list[Layout] = [*op.layouts, *(ref.layout for ref in op.refs)]
    if any(layout.conjugate or layout.negative for layout in layouts):
        return False
    return op.args is not None or (op_info(op.func).name == "lift_fresh" and len(op.created) == 1)
