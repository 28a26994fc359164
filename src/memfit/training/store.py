"""Serving saved tensors to the backward pass.

The store follows a schedule made for the order in which nodes are expected to run. When another
node asks, it has the schedule made again from what is at hand, so the order changes no value.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.plan import Plan
from memfit.plan.ancestry import irreplaceable
from memfit.plan.simulator import Step
from memfit.tape.layout import stand_in
from memfit.tape.replay import replaying
from memfit.training.call import Call
from memfit.training.decision import Decision
from memfit.training.handles import Handle
from memfit.training.rescue import possible, rescue
from memfit.training.shelf import WHOLE_STORAGE, UncodableError

REBUILDING = "memfit::rebuild"
"""What a profiler's trace calls the replays and the decoding before a node."""


class Store:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.recording = True
        self._lock = threading.RLock()
        self._decide: Callable[[], Decision] | None = None
        self._decision: Decision | None = None
        self._plan = Plan()
        self._pass = -2
        self._upcoming: list[tuple[int, list[Step]]] = []
        self._lent: list[weakref.ref[Handle]] = []

    def open(self, decide: Callable[[], Decision]) -> None:
        """`decide` is called when backward starts."""
        self._decide = decide

    def serve(self, handle: Handle) -> Tensor:
        if not self.recording:
            return self._tensor_for(handle)
        handle.saved.follow_rebinding()
        if not _torch.graph_is_retained():
            self.call.spent.append(handle.saved)
        with _torch.without_dispatch_modes():  # the tape must not take these ops for the model's
            return self._tensor_for(handle)

    def _tensor_for(self, handle: Handle) -> Tensor:
        saved, storage = handle.saved, handle.ready
        if storage is None and saved.need != "shape":
            with self._lock:
                storage = replaying(self._rebuild, handle)
        if handle.tensor is not None and (override := handle.override()) is not None:
            return override
        if storage is None:
            return replaying(stand_in, saved.layout)
        return saved.layout.view(storage, saved.offset)

    def _rebuild(self, handle: Handle) -> UntypedStorage:
        with _torch.profiler_range(REBUILDING):
            if handle.ready is not None:
                return handle.ready
            if self._decide:
                return self._advance(handle)
            return rescue(self.call, handle, self.recording)

    def _advance(self, handle: Handle) -> UntypedStorage:
        """Bring the shelf up to this handle's node, and give all its handles their storages."""
        decision = self._decision or self._start()
        groups = decision.analysis.groups
        node = decision.analysis.node_of[handle.saved.index]
        if self._lent:
            self._take_back()
        while True:
            expected = self._upcoming and self._upcoming[-1][0] == node
            if not expected or self._pass != _torch.backward_pass_id():
                self._schedule(decision, node)
            upcoming, self._upcoming = self._upcoming, []  # void until the steps have all run
            needs = decision.simulator.problem.nodes[node].needs
            try:
                served = self.call.shelf.carry_out(upcoming.pop()[1], needs, self.call.codec_for)
            except UncodableError as error:
                kept, coded = self._plan.kept | {error.value}, self._plan.coded - {error.value}
                self._plan = replace(self._plan, kept=kept, coded=coded)
                continue
            self._upcoming = upcoming
            break
        for index in groups[node]:
            saved = self.call.saves[index]
            if each := saved.handle():
                each.ready = served[saved.buffer.value.index]
        if _torch.graph_is_retained():
            self._lent = [self.call.saves[index].handle for index in groups[node]]
        return served[handle.saved.buffer.value.index]

    def _start(self) -> Decision:
        assert self._decide is not None
        self._review_survivors()
        decision = self._decide()
        self._plan, self._decision = decision.plan, decision
        return decision

    def _review_survivors(self) -> None:
        """What the caller has let go of may be dropped and rebuilt, unless it was changed first."""
        call = self.call
        for buffer in call.survivors:
            storage = call.shelf.whole.get(buffer.value.index)
            guard = call.shelf.guards.get(buffer.value.index, {}).get(WHOLE_STORAGE)
            if storage is not None and guard and guard.is_broken():
                for saved in call.live_saves(buffer):
                    if (handle := saved.handle()) and handle.override() is None:
                        handle.tensor = saved.layout.view(storage, saved.offset)
                        handle.if_rebound = False

    def _take_back(self) -> None:
        """Autograd frees a node's handles once it has run, unless the graph is retained."""
        for reference in self._lent:
            if handle := reference():
                handle.ready = None
        self._lent = []

    def _schedule(self, decision: Decision, first: int) -> None:
        shelf, problem = self.call.shelf, decision.simulator.problem
        waiting = [
            node
            for node, group in enumerate(decision.analysis.groups)
            if any(handle.ready is None for handle in self._handles(group))
        ]
        order = [node for node in waiting if node >= first]
        # Nodes that were passed over, or that may run again, must stay servable.
        later = waiting if _torch.graph_is_retained() else waiting[: -len(order)]
        needs = [value for node in later for value in problem.nodes[node].needs]
        lasting = irreplaceable(problem, needs, shelf.whole.keys(), shelf.codes.keys())
        steps = decision.steps(self._plan, shelf.whole.keys(), shelf.codes.keys(), order, lasting)
        self._upcoming = list(zip(order, possible(steps), strict=True))[::-1]
        self._pass = _torch.backward_pass_id()

    def _handles(self, group: tuple[int, ...]) -> Iterator[Handle]:
        for index in group:
            if handle := self.call.saves[index].handle():
                yield handle
