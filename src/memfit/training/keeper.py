"""What is held on to during the forward pass.

With a plan, that is what the plan keeps, for as long as the ops are the planned ones. Without one
it is only what can't be rebuilt. A value is encoded when its last outside reference has died, since
only then is it known who has saved it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.measure.heap import HeapWatch
from memfit.rules import needs_of, result_serves
from memfit.tape import writes
from memfit.tape.layout import Layout, flat, stand_ins_are_free
from memfit.tape.values import Buffer, Hint, Op
from memfit.training.anchors import Anchors
from memfit.training.call import Call
from memfit.training.decision import Decision
from memfit.training.handles import Handle, Saved, Server, Untouched, Witness
from memfit.training.lending import calls_agree, results_agree
from memfit.training.shelf import WHOLE_STORAGE
from memfit.training.substitutes import Substitutes
from memfit.training.watch import SavedWatch

CROWDED = 64
"""With more buffers than this to watch, those that can only stay whole are let be."""


class Keeper(Anchors):
    def __init__(
        self, call: Call, server: Server, guide: Decision | None, locate: Callable[[], str]
    ) -> None:
        super().__init__(call)
        self.server, self.locate = server, locate
        self.guide = guide
        """The decision that is being followed, until the call strays from it."""
        self.precedents = guide.analysis.precedents_under(call.rules) if guide else None
        self.ops_followed = 0
        self.is_borrowing = False
        """Whether the call has other sizes than those that its plan was made for."""
        self._watched: dict[Buffer, UntypedStorage] = {}
        self._substitutes = Substitutes(call)
        self._saved_watch = SavedWatch()
        self._crowd = CROWDED
        self._heap = HeapWatch()

    def pack(self, tensor: Tensor) -> Handle | Untouched:
        if type(tensor) is nn.Parameter or not _torch.is_ordinary(tensor):
            return Untouched(tensor)
        storage = tensor.untyped_storage()
        buffer, index = self.tape.find(storage), len(self.call.saves)
        if buffer is None or buffer.born is None:
            return Untouched(tensor, is_input=buffer is None or buffer.value.is_untouched)
        if buffer.value.op is not None and not writes.is_marked(tensor):
            self.pin(buffer, storage, writes.UNSEEN)
        saved = Saved(
            index,
            buffer,
            Layout.of(tensor),
            int(tensor.storage_offset()),
            Witness.of(tensor),
            _torch.next_sequence_number(),
            self.guide.analysis.module_of(index) if self.guide else self.locate(),
            weakref.ref(tensor),
            weakref.ref(storage),
        )
        self.call.add(saved)
        self._saved_watch.add(saved, tensor, storage)
        if buffer.value.pin:
            self._hold(buffer, storage, watch=True)
        return Handle(saved, self.server)

    def hint(self, tensor: Tensor, hint: Hint) -> None:
        buffer = self.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
        if buffer is None or buffer.value.pin:
            return
        buffer.hint = hint
        self.call.hints.append((buffer.value.index, hint))
        self.call.insisted.discard(buffer.value.index)
        self.shelf.whole.pop(buffer.value.index, None)
        self._watched.pop(buffer, None)
        self.value_made(buffer, tensor.untyped_storage())

    # What the recorder reports

    def node_made(self, result: Tensor) -> bool:
        node, saves_less = result.grad_fn, False
        for slot, rule in needs_of(node, self.call.rules):
            for packed in _torch.packed_in(node, slot):
                if isinstance(packed, Handle) and packed.server is self.server:
                    packed.saved.need = rule(node, packed.saved.layout)
                    saves_less = saves_less or packed.saved.need != "whole"
                    if result_serves(node, packed.saved.need):
                        self._substitutes.offer(packed.saved, result)
        return saves_less

    def op_starts(self, op: Op) -> None:
        if self.guide:
            calls, index = self.guide.analysis.calls, self.ops_followed
            if index < len(calls) and (calls[index] is op.call or calls[index] == op.call):
                op.call = calls[index]  # one copy less for the collector to visit
            elif index >= len(calls) or not self._borrows(calls_agree, op.call, calls[index]):
                self.abandon_plan()
            self.ops_followed += self.guide is not None
        self._saved_watch.poll(self._inspect)
        if self._watched:
            self._settle()
        if self.call.spent:
            self._release_spent()

    def op_ends(self, op: Op) -> None:
        if self.guide:
            result, planned = op.result, self.guide.analysis.results[len(self.tape.ops)]
            if result != planned and not self._borrows(results_agree, result, planned):
                self.abandon_plan()

    def value_made(self, buffer: Buffer, storage: UntypedStorage) -> None:
        value = buffer.value
        if value.pin:
            if self.call.has_saves(buffer):
                self._hold(buffer, storage, watch=True)
        elif buffer.hint == "drop":
            value.keepable = False
        elif buffer.hint == "keep":
            value.keepable = True
            self.call.insisted.add(value.index)
            self._hold(buffer, storage, watch=False)
        elif self.guide:
            plan = self.guide.plan
            if value.index in plan.kept or value.index in plan.coded:
                self._hold(buffer, storage, watch=value.index in plan.coded)
        elif buffer.born == len(self.tape.ops) and buffer.device.type == "cpu":
            self._heap.allocated(buffer.nbytes)

    def value_ends(self, buffer: Buffer, storage: UntypedStorage, intact: bool = True) -> None:
        value, shelf = buffer.value, self.shelf
        watched = self._watched.pop(buffer, None) is not None
        if value.index in shelf.sources:
            del shelf.sources[value.index]
            value.is_source = False
        elif shelf.whole.pop(value.index, None) is None:
            return
        wanted = value.index in self.call.anchored if value.pin else not watched
        if value.index in self.call.insisted and (buffer.hint or not intact):
            self.call.insisted.remove(value.index)  # a hint goes with the tensor, to its next value
            value.keepable = wanted = False
        if intact and wanted:
            shelf.whole[value.index] = storage.clone()
            if not any(guard.is_broken() for guard in shelf.guards.get(value.index, {}).values()):
                shelf.guards.pop(value.index, None)

    def pin(self, buffer: Buffer, storage: UntypedStorage, reason: str) -> None:
        old = buffer.value
        if old.pin:
            old.op = None
            return
        old.keepable, old.superseded = False, len(self.tape.ops)
        self.value_ends(buffer, storage, intact=False)
        self.tape.set_value(buffer, None, reason)
        self.value_made(buffer, storage)

    def _inspect(self, buffer: Buffer, storage: UntypedStorage) -> None:
        if buffer.value.op is not None and not writes.storage_is_marked(storage):
            self.pin(buffer, storage, writes.UNSEEN)

    # The end of the forward pass

    def finish(self) -> None:
        """Note what outlives the call. Others may write to it, so it serves its own savers only."""
        self._saved_watch.finish(self._inspect)
        self._settle()
        self._substitutes.settle()
        call, shelf = self.call, self.shelf
        for buffer, storage in self.tape.living():
            if buffer.born is None:
                continue
            value, survives = buffer.value, _torch.has_tensors(storage)
            if survives:
                call.survivors.append(buffer)
            if survives and call.is_needed(buffer):
                shelf.whole[value.index] = storage
                if not value.pin:
                    guard = writes.WriteGuard(flat(storage, torch.uint8), trusts_mark=True)
                    shelf.guards[value.index] = {WHOLE_STORAGE: guard}
            elif survives and value.index not in call.anchored:
                value.keepable = False
                shelf.whole.pop(value.index, None)
            elif not value.pin and not writes.storage_is_marked(storage):
                self._distrust(buffer)
        self._unmark_unguarded()
        self._watched.clear()
        for saved in call.live_saves():
            # Where a stand-in takes memory, the real thing is no dearer if it is there anyway.
            if saved.need == "shape" and not stand_ins_are_free(saved.layout.device):
                saved.need = "whole" if call.is_needed_whole(saved.buffer) else "shape"

    def abandon_plan(self) -> None:
        """Go on as if there had never been a plan."""
        guide, self.guide, self.precedents = self.guide, None, None
        if guide is None:
            return
        planned = guide.simulator.problem.values
        for buffer, storage in self.tape.living():
            if not _torch.has_tensors(storage) and buffer.value.index < len(planned):
                released = min(planned[buffer.value.index].released, len(self.tape.ops))
                self.tape.note_death(buffer, max(released, buffer.last_read + 1))
        values = self.tape.values
        spared = self.call.insisted | self.shelf.guards.keys()
        for table in (self.shelf.whole, self.shelf.codes):
            for index in [v for v in table if not values[v].pin and v not in spared]:
                del table[index]
        self._watched = {buffer: s for buffer, s in self._watched.items() if buffer.value.pin}

    def close(self) -> None:
        self._saved_watch.clear()
        self._unmark_unguarded()
        self.tape.close()

    def _unmark_unguarded(self) -> None:
        for buffer, storage in self.tape.living():
            if buffer.born is not None and buffer.value.index not in self.shelf.guards:
                writes.unmark(storage)

    def _distrust(self, buffer: Buffer) -> None:
        """It is held only to start replays from, and may have changed since its last read."""
        self.call.insisted.discard(buffer.value.index)
        self.shelf.whole.pop(buffer.value.index, None)

    def _borrows(self, agree: Callable[..., bool], mine: Hashable, planned: Hashable) -> bool:
        growth = self.guide and self.guide.scenario.growth
        if not growth or not agree(mine, planned, growth):
            return False
        self.is_borrowing, self.precedents = True, None
        return True

    def _hold(self, buffer: Buffer, storage: UntypedStorage, watch: bool) -> None:
        self.shelf.whole[buffer.value.index] = storage
        if watch:
            self._watched[buffer] = storage

    def _release_spent(self) -> None:
        """Let go of pinned values that only a backward pass in the call has needed."""
        call, shelf = self.call, self.shelf
        freed = [saved.buffer for saved in call.spent if saved.handle() is None]
        call.spent = [saved for saved in call.spent if saved.handle() is not None]
        for buffer in freed:
            index = buffer.value.index
            if buffer.value.pin and index not in call.anchored and not call.has_saves(buffer):
                self._watched.pop(buffer, None)
                buffer.died = buffer.died and len(self.tape.ops)
                shelf.whole.pop(index, None)
                shelf.codes.pop(index, None)

    def _settle(self) -> None:
        """Give each watched buffer that the model has let go of its smallest form."""
        call, watched = self.call, self._watched
        for buffer in [b for b, storage in watched.items() if not _torch.has_tensors(storage)]:
            del watched[buffer]
            self.tape.note_death(buffer)
            index = buffer.value.index
            if index in call.anchored:
                continue
            if not call.is_needed(buffer) or self.shelf.encode(index, call.codec_of(buffer)):
                del self.shelf.whole[index]
        if len(watched) > self._crowd:
            for buffer in list(watched)[: -CROWDED // 2]:
                if call.is_needed(buffer) and call.codec_of(buffer) is None:
                    del watched[buffer]
            self._crowd = len(watched) + CROWDED
