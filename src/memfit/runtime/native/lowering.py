"""A `Trace` as the tables that the native follower reads. `csrc/trace.h` has the same records."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import WRITES, Role, op_info, settings
from memfit.ops.replayable import may_race_by_name
from memfit.ops.shortcuts import has_shortcut
from memfit.runtime.handles import SavedTensor
from memfit.runtime.native.extension import extension
from memfit.runtime.state import Pack
from memfit.runtime.trace import Trace
from memfit.tape.records import SCRATCH, SHAPE_ONLY, OpRecord, TensorRef, ValueRecord

NONE = -1
"""In place of an index."""


class NativeValue(NamedTuple):
    buffer: int
    nbytes: int
    is_source: bool
    is_untouched: bool
    is_marked: bool
    """Whether the tape vouches for it, for as long as it has the mark."""
    is_keepable: bool
    """Whether the plan decides if it is held."""
    is_final: bool
    """Whether no op overwrites it."""
    is_guarded: bool


class NativeOperand(NamedTuple):
    value: int
    layout: Layout
    offset: int
    requires_grad: bool
    replayed_from: int
    """The value itself, a copy of it, or a negative number if a replay does not read it."""
    guard: int
    is_written: bool
    written_to: int
    """The value that the op leaves there, unless a replay has no use for that."""
    covers_storage: bool
    """Whether it is written to and is all of its storage."""


class NativeResult(NamedTuple):
    position: int
    value: int
    layout: Layout


class Release(NamedTuple):
    """A buffer with saved tensors, for when the model lets go of it."""

    value: int
    packs: tuple[int, ...]
    is_held: bool
    """Whether it is held under any plan, since no replay can bring it back."""
    is_encoded: bool


class NativeStep(NamedTuple):
    arguments: Any
    operands: list[NativeOperand]
    results: list[NativeResult]
    returned: int
    releases: list[Release]
    """Those that come just before it."""
    packs_before: int
    settings: int
    varying: int
    """A bit for the position of each argument whose numbers may differ from call to call."""
    stream: torch.Stream | None
    grad_enabled: bool
    can_rerun: bool
    is_trusted: bool
    """Whether it is known to write to no other operands than those that say so."""
    reads_operands: bool
    writes: bool
    note: int
    """The value of its shortcut's note."""
    runs_in_python: bool
    shares_rerun: bool
    """Whether it needs no Python after all, if autocast is as it was."""
    resizes_in_python: bool
    """Whether it runs in Python if its sizes differ, since it could not be run a second time."""
    replays_in_python: bool


class NativePack(NamedTuple):
    steps_before: int
    saved: SavedTensor | None
    buffer: int
    served_from: int
    is_input: bool
    is_held_itself: bool
    outlives_call: bool


class GuardedRead(NamedTuple):
    """One place in a value that replays read, and that others can write to."""

    value: int
    is_native: bool
    """If not, a `WriteGuard` watches it."""
    is_weight: bool
    is_repeated: bool


class Lowered:
    """One trace's tables. The attributes are those of `memfit::Trace`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.settings: list[tuple[settings.Snapshot, bool]] = []
        """Each with whether its ops repeat only if deterministic algorithms are enforced."""
        self._settings_index: dict[Hashable, int] = {}
        self._bound_to_numbers = _bound_to_numbers(trace)
        self._releases = _releases(trace)
        self.last_releases = self._releases.get(len(trace.steps), [])
        self.surviving_saves = self._releases.get(None, [])

        surviving = {buffer.value.index for buffer in trace.survivors}
        self.values = [self._value(value, value.index in surviving) for value in trace.values]
        made = (buffer.value.index for buffer in trace.buffers if buffer.allocated_at is not None)
        self.passing = [value for value in made if value not in surviving]
        """The last value of each buffer that the model has made and let go of."""
        older = (buffer.value for buffer in trace.buffers if buffer.allocated_at is None)
        self.refilled = [value.index for value in older if not value.is_source]
        """The same for those from before the call that it has overwritten whole."""

        outliving = {pack for release in self.surviving_saves for pack in release.packs}
        self.packs = [_pack(pack, index in outliving) for index, pack in enumerate(trace.packs)]
        self.unused_packs = trace.unused_packs

        reads = Counter(ref for step in trace.steps if step.replayable for ref in step.refs)
        guarded = [ref for ref in reads if ref[1:] in trace.guarded.get(ref.value, ())]
        self.guards = [self._guarded_read(ref, reads[ref] > 1) for ref in guarded]
        self._guard_of = {ref: index for index, ref in enumerate(guarded)}
        self.repeated_copies = _repeated_copies(trace)

        self.steps = list(self._steps())
        self.native = extension().Trace(self)
        del self._trace, self.steps, self.values  # the trace owns this, and C++ has its own copies
        self.schedules: OrderedDict[Hashable, Any] = OrderedDict()

    def _value(self, value: ValueRecord, survives: bool) -> NativeValue:
        return NativeValue(
            buffer=value.first,
            nbytes=value.nbytes,
            is_source=value.is_source,
            is_untouched=value.is_untouched,
            is_marked=value.op is not None,
            is_keepable=value.keepable and not (value.must_save or survives),
            is_final=value.overwritten_at is None,
            is_guarded=value.index in self._trace.guarded,
        )

    def _guarded_read(self, ref: TensorRef, is_repeated: bool) -> GuardedRead:
        trace = self._trace
        is_weight = ref.value in trace.weights
        is_native = trace.values[ref.value].is_untouched
        if backend_of(ref.layout.device).is_asynchronous:
            # Inputs are few, and are always compared. A weight that loses its mark in each call
            # needs its checksum in any case.
            is_quiet = is_weight and ref.value not in trace.unmarked
            is_native = is_native and is_quiet and extension().has_pointer_hook
        return GuardedRead(ref.value, is_native, is_weight, is_repeated)

    def _steps(self) -> Iterator[NativeStep]:
        packs_at = Counter(pack.steps_before for pack in self._trace.packs)
        packs_before = 0
        for index, step in enumerate(self._trace.steps):
            packs_before += packs_at[index]
            yield self._step(index, step, packs_before)

    def _step(self, index: int, step: OpRecord, packs_before: int) -> NativeStep:
        info, operands = op_info(step.func), self._operands(step)
        writes = any(operand.is_written for operand in operands)
        made = zip(step.created, step.layouts, strict=True)
        may_vary = step.args is not None and not info.is_random
        may_vary = may_vary and index not in self._bound_to_numbers
        is_special = bool(step.generator or step.shortcut or step.rerun)
        return NativeStep(
            arguments=step.arguments,
            operands=operands,
            results=[NativeResult(position, value, layout) for (position, value), layout in made],
            returned=step.returned,
            releases=self._releases.get(index, []),
            packs_before=packs_before,
            settings=self._settings_of(step),
            varying=sum(1 << position for position in number_positions(step)) if may_vary else 0,
            stream=step.stream,
            grad_enabled=step.grad_enabled,
            can_rerun=step.args is not None,
            is_trusted=info.is_aten or (step.rerun is not None and step.stream is not None),
            reads_operands=info.name != "lift_fresh",
            writes=writes,
            note=step.note.value if step.note else NONE,
            runs_in_python=step.args is None or bool(step.generator or step.rerun),
            shares_rerun=step.args is not None and index in self._trace.shared_reruns,
            resizes_in_python=has_shortcut(step.func) or (writes and not _is_in_place(step)),
            replays_in_python=is_special or any(each.replayed_from < 0 for each in operands),
        )

    def _operands(self, step: OpRecord) -> list[NativeOperand]:
        new_values, operands = dict(step.written), []
        for (value, layout, requires_grad), ref, role in zip(
            step.call[2], step.refs, step.roles, strict=False
        ):
            is_written = role in WRITES
            is_updated = is_written and role is not Role.TRACK
            operands.append(
                NativeOperand(
                    value=value,
                    layout=layout,
                    offset=ref.offset,
                    requires_grad=requires_grad,
                    replayed_from=ref.value,
                    guard=self._guard_of.get(ref, NONE) if step.replayable else NONE,
                    is_written=is_written,
                    written_to=new_values.get(value, NONE) if is_updated else NONE,
                    covers_storage=is_updated and layout.nbytes == self.values[value].nbytes,
                )
            )
        return operands

    def _settings_of(self, step: OpRecord) -> int:
        if not step.replayable:
            return NONE
        key = step.settings, may_race_by_name(op_info(step.func))
        if key not in self._settings_index:
            self._settings_index[key] = len(self.settings)
            self.settings.append(key)
        return self._settings_index[key]


def lowered(trace: Trace) -> Lowered:
    if trace.lowered is None:
        trace.lowered = Lowered(trace)
    return trace.lowered  # type: ignore[no-any-return]


def number_positions(step: OpRecord) -> dict[int, int | str]:
    """For each argument that is a number or a list of them: where the record has it."""
    positions = op_info(step.func).positions
    places: list[tuple[int | str, Any]] = [*enumerate(step.args or ()), *step.kwargs.items()]
    return {
        place if isinstance(place, int) else positions[place]: place
        for place, arg in places
        if type(arg) in (int, float) or (type(arg) is tuple and {*map(type, arg)} == {int})
    }


def _is_in_place(step: OpRecord) -> bool:
    """Unlike an op with `out=`, such a one can't resize what it writes to."""
    info = op_info(step.func)
    return info.name != info.base_name and not step.created


def _bound_to_numbers(trace: Trace) -> set[int | None]:
    """The steps for which other numbers might mean another need or codec."""
    owners = {pack.saved.owner for pack in trace.packs if pack.saved}
    coded = (value for value, way in trace.ways.items() if way and way.exact)
    return owners | {trace.values[value].op for value in coded}


def _own_value(saved: SavedTensor) -> ValueRecord:
    """The last one in the buffer that the saved tensor itself lies in."""
    return (saved.instead_of or saved.buffer).value


def _pack(pack: Pack, outlives_call: bool) -> NativePack:
    saved = pack.saved
    return NativePack(
        steps_before=pack.steps_before,
        saved=saved,
        buffer=_own_value(saved).first if saved else NONE,
        served_from=saved.buffer.value.index if saved else NONE,
        is_input=pack.is_input,
        is_held_itself=pack.is_held_itself,
        outlives_call=outlives_call,
    )


def _releases(trace: Trace) -> dict[int | None, list[Release]]:
    """By the step before which they come. Those under None outlive the call."""
    by_buffer: defaultdict[int, list[tuple[int, SavedTensor]]] = defaultdict(list)
    for index, pack in enumerate(trace.packs):
        if pack.saved:
            by_buffer[_own_value(pack.saved).first].append((index, pack.saved))
    found: dict[int | None, list[Release]] = {}
    for saves in by_buffer.values():
        first_save = saves[0][1]
        value = _own_value(first_save)
        is_read_by_replays = value.index in trace.replay_inputs
        is_held = bool(value.must_save) and (is_read_by_replays or value.index in trace.needed)
        is_encoded = is_held and not is_read_by_replays and value.index in trace.encoded
        release = Release(value.index, tuple(index for index, _ in saves), is_held, is_encoded)
        found.setdefault(first_save.released_at, []).append(release)
    return found


def _repeated_copies(trace: Trace) -> list[int]:
    """The copies that stand in for their value at more than one read, in order."""
    counts = Counter(
        ref.value
        for step in trace.steps
        for (value, _, _), ref in zip(step.call[2], step.refs, strict=False)
        if ref.value not in (value, SHAPE_ONLY, SCRATCH)
    )
    return sorted(copy for copy, count in counts.items() if count > 1)
