"""The tensors that one call has at hand, and running a schedule's actions on them.

A value is held whole, put away by a `Storage`, or not at all. Only this class writes to its tables:

    cache.keep(3, storage)                    # in the forward pass
    cache.run([REPLAY op 4, RUN], needs=[4])  # in backward: value 4 is recomputed from value 3
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device import backend_of, streams
from memfit.errors import OverwrittenError
from memfit.layout import Layout
from memfit.plan.schedule import DECODE, DECODE_FOR_NODE, ENCODE, FETCH, REPLAY, RUN, SEND
from memfit.plan.simulator import Action
from memfit.rules import Storage, Stored
from memfit.runtime.traffic import ON_HOST, Traffic
from memfit.tape.marks import is_marked, restore_mark, stop_watching
from memfit.tape.records import OpRecord
from memfit.tape.replay import refuse_result, replay
from memfit.tape.tape import Tape
from memfit.tape.writes import WriteGuard

Result = TypeVar("Result")
Place = tuple[Layout, int] | None
"""The layout and offset of one read, or None for all of a storage."""


class UncodableError(Exception):
    """A value can't be put away: its data allows no code, or the host is full."""

    def __init__(self, value: int) -> None:
        self.value = value


class ActivationCache:
    """All tables go by the value's index."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.whole: dict[int, UntypedStorage] = {}
        self.stored: dict[int, Stored] = {}
        self.sources: dict[int, UntypedStorage] = {}
        """Weights and inputs. They cost nothing to hold, so plans don't know of them."""
        self.guards: dict[int, dict[Place, WriteGuard]] = {}
        """For the values that others can still write to."""
        self.sent_guards: dict[int, frozenset[Place]] = {}
        """Where values had guards until they were sent to the host."""
        self.traffic = Traffic()
        self.is_first_of_its_kind = False
        self._intact: set[WriteGuard] = set()
        self._checked: set[WriteGuard] = set()
        """Those that have held since the last node, after which no code of the user's has run."""
        self._views: dict[int, tuple[Layout, int, Tensor]] = {}
        """A tensor on each value, since making one from a storage takes a while."""

    def at_hand(self) -> set[int]:
        return self.whole.keys() | self.stored.keys()

    def away(self) -> frozenset[int]:
        """Those of the stored values that are on the host."""
        return frozenset([value for value, each in self.stored.items() if each.way is ON_HOST])

    def keep(self, value: int, storage: UntypedStorage, is_source: bool = False) -> None:
        (self.sources if is_source else self.whole)[value] = storage

    def forget_from(self, first: int) -> None:
        for table in (self.whole, self.stored, self.sources, self.guards):
            for value in [value for value in table if value >= first]:
                del table[value]

    def keep_view(self, value: int, layout: Layout, offset: int, tensor: Tensor) -> None:
        self._views[value] = layout, offset, tensor

    def has_view(self, value: int) -> bool:
        return value in self._views

    def drop(self, value: int) -> None:
        self.whole.pop(value, None)
        self.stored.pop(value, None)
        self._views.pop(value, None)

    def guard(self, value: int, guard: WriteGuard, place: Place = None) -> None:
        self.guards.setdefault(value, {})[place] = guard

    def start_pass(self) -> None:
        """Decide how each guard on an accelerator is checked in this backward pass.

        Backward's own kernels may clear marks, and that alone must not make the host wait. So a
        guard that is certain now is compared on the device from here on, if at all.

        A pointer from before the call writes without clearing the mark. Inputs are few, so they
        are always compared. Weights are in the first call of a kind, which may wait in any case.
        """
        self._intact = set()
        for value, guards in self.guards.items():
            storage = self.sources[value] if value in self.sources else self.whole.get(value)
            if storage is None or not backend_of(storage.device).is_asynchronous:
                continue
            tensor, is_source = _torch.empty_tensor_on(storage), value in self.sources
            for guard in guards.values():
                if is_source and self.is_first_of_its_kind:
                    guard.distrust_mark()
                elif self.tape.is_sharded and is_source and guard.is_weight:
                    self._intact.add(guard)  # FSDP frees it and gathers it again, in every step
                elif guard.is_certain(tensor):
                    self._intact.add(guard)
                    if is_source and not guard.is_weight:
                        guard.distrust_mark()

    def stop_watching_host_sources(self) -> None:
        """Their marks spare the forward pass a fingerprint at each read. Replays compare bytes."""
        for storage in self.sources.values():
            if backend_of(storage.device).is_host:
                stop_watching(storage)

    def compare_on_device(self, guard: WriteGuard) -> None:
        """For the rest of this pass, so that the host does not wait."""
        self._intact.add(guard)

    def is_broken(self, guard: WriteGuard, tensor: Tensor) -> bool:
        return guard.is_broken(tensor, may_wait=guard not in self._intact)

    def if_changed(self, value: int) -> UntypedStorage | None:
        """The storage of a value that is guarded as a whole, if it has been written to."""
        guard = self.guards.get(value, {}).get(None)
        return self.whole[value] if value in self.whole and guard and guard.is_broken() else None

    def vacate(self, value: int, storage: UntypedStorage, copy: bool) -> None:
        """Its storage is about to be overwritten, so hold a copy of the value, or nothing."""
        self.sources.pop(value, None)
        self.whole.pop(value, None)
        self._views.pop(value, None)
        if copy:
            self.whole[value] = storage.clone()
            # A guard that is broken already stays, since the copy has the wrong data too.
            if not any(guard.is_broken() for guard in self.guards.get(value, {}).values()):
                self.guards.pop(value, None)

    def shrink(self, value: int, way: Storage | None) -> None:
        """Put it away and let go of the whole, if its data allows that."""
        if value in self.whole and self._in_order(self.put_away, value, self.whole[value], way):
            del self.whole[value]

    def send(self, value: int, lands_later: bool = False) -> bool:
        """Move a value that nobody else can reach to the host. False if it has to stay."""
        # One that has changed keeps its guards, so that a replay from it raises.
        if any(guard.is_broken() for guard in self.guards.get(value, {}).values()):
            return False
        if not self._in_order(self._send_a_copy, value, lands_later):
            return False
        if value in self.guards:
            self.sent_guards[value] = frozenset(self.guards.pop(value))
        self._views.pop(value, None)
        del self.whole[value]
        return True

    def _send_a_copy(self, value: int, lands_later: bool) -> bool:
        if stored := self.traffic.send(value, self.whole[value], lands_later):
            self.stored[value] = stored
        return stored is not None

    def _in_order(self, work: Callable[..., Result], *args: Any) -> Result:
        return streams.fenced(streams.others_among(self.tape.streams), work, *args)

    def put_away(self, value: int, data: UntypedStorage, way: Storage | None) -> bool:
        """False if its data does not allow that."""
        if (stored := Stored.of(data, way)) is None:
            return False
        self.stored[value] = stored
        return True

    def run(
        self,
        actions: Iterable[Action],
        needs: Collection[int],
        way_for: Callable[[int], Storage | None],
        check_room: Callable[[], object] | None = None,
    ) -> dict[int, UntypedStorage]:
        """Run the actions that lead up to one node. Returns the storages that it needs.

        With `check_room`, which may raise, the node can be served again after any error.
        """
        codes = {v: self.stored[v] for v in needs if v in self.stored} if check_room else {}
        others = streams.others_among(self.tape.streams)
        try:
            served = streams.fenced(others, self._run, actions, needs, way_for, check_room)
        except RuntimeError:
            self.stored |= codes
            raise
        for storage in served.values() if others else ():
            streams.lend_to_current(storage)
        return served

    def _run(
        self,
        actions: Iterable[Action],
        needs: Collection[int],
        way_for: Callable[[int], Storage | None],
        check_room: Callable[[], object] | None,
    ) -> dict[int, UntypedStorage]:
        served: dict[int, UntypedStorage] = {}
        self._checked.clear()
        for action in actions:
            if action.kind == RUN:
                if check_room:
                    check_room()
                served = {
                    value: served[value] if value in served else self.whole[value]
                    for value in needs
                }
                for value in action.copies:
                    if served[value] is self.whole[value]:
                        self.vacate(value, served[value], copy=True)
            elif action.kind == DECODE_FOR_NODE:
                served[action.subject] = self.stored[action.subject].get()
            self.carry_out(action, way_for)
        return served

    def carry_out(self, action: Action, way_for: Callable[[int], Storage | None]) -> None:
        """All of an action but what it hands to a node."""
        kind, subject, whole, views = action.kind, action.subject, self.whole, self._views
        if kind == REPLAY:
            op = self.tape.ops[subject]
            if op.stream is None or streams.is_current(op.stream):
                self._replay(op, action)
            else:
                streams.fenced([op.stream], streams.run_on, op.stream, self._replay, op, action)
        elif kind == DECODE:
            whole[subject] = self.stored[subject].get()
        elif (kind == ENCODE and not self.put_away(subject, whole[subject], way_for(subject))) or (
            kind == SEND and not self._send_a_copy(subject, lands_later=False)
        ):
            raise UncodableError(subject)
        elif kind == FETCH:
            self.traffic.start_fetching(subject, self.stored.get(subject))
        for value in action.frees:
            whole.pop(value, None)
            views.pop(value, None)
            if value in self.guards:
                del self.guards[value]
        for value in action.code_frees:
            self.stored.pop(value, None)

    def forget_views(self) -> None:
        """For when the forward pass goes on, and may overwrite what they show."""
        self._views.clear()

    def _replay(self, op: OpRecord, action: Action) -> None:
        whole, views, guards = self.whole, self._views, self.guards
        marked = () if guards.keys().isdisjoint(op.inputs) else self._check(op)
        tensors = self._overwrite(op, action) if op.written else replay(op, self.tensor_for)
        for tensor in marked:
            if not is_marked(tensor):
                restore_mark(tensor)
        if rerun := op.own_rerun():
            rerun.verify(tensors, may_wait=self.is_first_of_its_kind)
        for (position, value), layout in zip(op.created, op.layouts):  # noqa: B905
            tensor = tensors[position]
            if (
                tensor.stride() != layout.stride
                or tensor.shape != layout.size
                or tensor.dtype is not layout.dtype
            ):
                refuse_result(op, tensor, layout)
            if value not in action.discards:
                whole[value] = tensor.untyped_storage()
                views[value] = layout, tensor.storage_offset(), tensor  # type: ignore[assignment]
                if value in guards:
                    del guards[value]

    def _overwrite(self, op: OpRecord, action: Action) -> list[Tensor]:
        """Replay an in-place op. It takes over its input's storage, or a copy if that must stay."""
        whole, views, spared = self.whole, self._views, {}
        for old, _ in op.written:
            if old not in action.frees:
                spared[old], whole[old] = whole[old], whole[old].clone()
                views.pop(old, None)
        try:
            tensors = replay(op, self.tensor_for)
            for old, new in op.written:
                if new not in action.discards:
                    whole[new] = whole[old]
                    self.guards.pop(new, None)
                    if old in views:
                        views[new] = views[old]
        finally:
            for old, _ in op.written:
                views.pop(old, None)
                del whole[old]
            whole |= spared
        return tensors

    def tensor_for(self, ref: tuple[int, Layout, int]) -> Tensor:
        value, layout, offset = ref
        if view := self._views.get(value):
            known, known_offset, tensor = view
            if known is layout and known_offset == offset:
                return tensor
            if known[2:] == layout[2:]:
                return _torch.restrided(tensor, layout.size, layout.stride, offset - known_offset)
        tensor = layout.view(self._storage_of(value), offset)
        self._views[value] = layout, offset, tensor
        return tensor

    def _storage_of(self, value: int) -> UntypedStorage:
        return self.sources[value] if value in self.sources else self.whole[value]

    def _check(self, op: OpRecord) -> list[Tensor]:
        """Raises if an input has changed. Returns those that are marked, and are only read."""
        marked = []
        for ref in op.refs:
            guards = self.guards.get(ref.value)
            guard = guards and (guards.get(ref[1:]) or guards.get(None))
            if not guard:
                continue
            # A view would make a storage that has been freed grow again.
            is_freed = self._storage_of(ref.value).nbytes() < self.tape.values[ref.value].nbytes
            if is_freed or self._has_changed(guard, tensor := self.tensor_for(ref)):
                raise OverwrittenError(
                    f"Backward has to replay {op.func}, but its input [{ref.layout.dtype} "
                    f"{list(ref.layout.size)}] was modified in place or freed after it was read. "
                    "Change it after the backward pass, give the model a copy, or pass "
                    "recompute=False."
                )
            if is_marked(tensor) and all(old != ref.value for old, _ in op.written):
                marked.append(tensor)
        return marked

    def _has_changed(self, guard: WriteGuard, tensor: Tensor) -> bool:
        """A weight that many replays in a row read is compared once."""
        if guard not in self._checked and self.is_broken(guard, tensor):
            return True
        self._checked.add(guard)
        return False
