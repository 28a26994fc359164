"""What one call and its backward pass take, in a step that has other work too.

    the call ─── a loss, other calls ─── their backward ─── the call's backward ─── earlier nodes
    └ budget ┘                                             └────── budget ──────┘
    └──────────────────────────────────────── memory ───────────────────────────────────────────┘

Under a budget, the backward pass is counted from what the call itself holds as that starts.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.analysis.graph import Graph, is_accumulator
from memfit.analysis.observed import Guess
from memfit.runner.checking.meter import Meter
from memfit.runtime.state import CallState

Result = TypeVar("Result")


class StepCheck:
    """The hooks on the call's nodes own it. It holds no tensor and no node."""

    def __init__(
        self, meter: Meter, device: torch.device, is_close: bool, counts_all: bool
    ) -> None:
        """With `counts_all`, all that happens until the backward pass ends is the step's."""
        self.device, self.is_close = device, is_close
        self._meter, self._counts_all = meter, counts_all
        self.start, self.peak_before = meter.read(is_close)
        """The level as the call starts, and the highest that the allocator had shown by then."""
        self.rise = 0
        """The most that the step is known to have taken."""
        self.rise_of_the_pass = 0
        """The same with the nodes from before the call."""
        self.loss: int | None = None
        """With `counts_all`, what came on top of the call before its backward pass started."""
        self.measuring = 0
        """The rise while its kernels were measured, if the call was analyzed."""
        self.left = 0
        """What it holds as the backward pass ends."""
        self.is_whole = True
        """Whether no part of the step was hidden behind an earlier peak."""
        self._has_left = False
        self.observed: list[tuple[Guess, int]] = []
        self._outputs: list[tuple[weakref.ref[UntypedStorage], int]] = []
        self._held = self._gradients = 0
        self._base = self.start
        """The level from which the call's own memory is counted."""
        self._running: int | None = None
        """The id of the backward pass that is being read."""
        self._node_start: int | None = None
        self._on_end: Callable[[StepCheck], None] | None = None

    @property
    def is_own(self) -> bool:
        """Whether all that was read counts towards the limit, and none is other nodes' memory."""
        return self._counts_all or self._has_left

    def end_forward(self) -> None:
        self._held = self._read() - self.start
        if self.is_close:
            self._meter.give_back()

    def watch_outputs(self, storages: Iterable[weakref.ref[UntypedStorage]]) -> None:
        """The caller may free them before backward."""
        pairs = ((reference, reference()) for reference in storages)
        self._outputs = [(ref, storage.nbytes()) for ref, storage in pairs if storage is not None]

    def abandon(self) -> None:
        self._on_end = None
        self._meter.close()

    def await_backward(
        self, outputs: Sequence[Tensor], graph: Graph | None, on_end: Callable[[StepCheck], None]
    ) -> None:
        """A close check needs the `graph`, to see where the call's part of the pass ends.

        Call it after `observe`, since a node's hooks run in the order of their registration.
        """
        self.measuring = (self._meter.read().peak or self.start) - self.start
        self._on_end = on_end
        roots = graph.roots if graph else outputs
        self._gradients = sum(root.numel() * root.element_size() for root in roots)
        for node in {output.grad_fn for output in outputs}:
            node.register_prehook(self._start_backward)  # type: ignore[union-attr]
        nodes = [node for node in graph.order if not is_accumulator(node)] if graph else []
        if nodes and not self._counts_all:
            nodes[-1].register_hook(self._end_own_nodes)

    def observe(self, guesses: Iterable[Guess], graph: Graph, state: CallState) -> None:
        """Have one node of each kind measured as it runs."""
        for guess in {guess[1:]: guess for guess in guesses}.values():
            node = graph.order[guess.position]
            node.register_prehook(self._start_node)
            node.register_hook(partial(self._end_node, guess))
            state.after_serving = partial(_after_serving, weakref.ref(self))

    def _read(self, closely: bool = False) -> int:
        level, peak = self._meter.read(closely and self.is_close)
        self.is_whole &= peak is not None
        self.rise = max(self.rise, (peak or level) - self._base)
        return level

    @_torch.never_compiled
    def _start_backward(self, _: Any) -> None:
        if self._running is not None or self._on_end is None:
            return
        self._running = _torch.backward_pass_id()
        if self._counts_all:
            level, peak = self._meter.read(self.is_close)
            self.rise = max(self.rise, (peak or level) - self.start)
            if self.loss is None:
                self.loss = (peak or level) - self.start - self._held
        else:
            level = self._meter.read(self.is_close).level
            freed = sum(nbytes for reference, nbytes in self._outputs if reference() is None)
            own = min(level - self.start, self._held - freed + self._gradients)
            self._base = level - own
        _torch.after_backward(partial(self._end_backward, _torch.graph_is_retained()))
        if torch.is_grad_enabled() and not self._counts_all:
            self._on_end = None  # a budget does not cover the graph that `create_graph` builds

    @_torch.never_compiled
    def _start_node(self, _: Any) -> None:
        self._start_backward(None)
        if self._on_end and not (self._has_left or torch.is_grad_enabled()):
            self._node_start = self._read(closely=True)

    @_torch.never_compiled
    def _end_node(self, guess: Guess, *_: Any) -> None:
        start, self._node_start = self._node_start, None
        if start is not None and (peak := self._meter.read(closely=True).peak) is not None:
            self.rise = max(self.rise, peak - self._base)
            self.observed.append((guess, peak - start))

    @_torch.never_compiled
    def _end_own_nodes(self, *_: Any) -> None:
        """The engine runs the latest node first, so only those from before the call are left."""
        if self._running is not None and self._on_end:
            self._read()
            self._has_left = True

    @_torch.never_compiled
    def _end_backward(self, is_retained: bool) -> None:
        on_end, self._running = self._on_end, None
        own, was_whole = self.rise, self.is_whole
        self.left = self._read() - self._base
        self.rise_of_the_pass = self.rise
        if self._has_left:
            self.rise, self.is_whole = own, was_whole
        if self.is_close:
            self._meter.give_back()
        if not (is_retained and self._counts_all):
            self.abandon()
        if on_end and (self._counts_all or not self._meter.is_shared):
            on_end(self)


def run_checked(check: StepCheck | None, forward: Callable[..., Result], *args: Any) -> Result:
    try:
        return forward(*args)
    finally:
        if check:
            check.end_forward()


def _after_serving(reference: weakref.ref[StepCheck]) -> None:
    """A node's own memory is counted from when it has its saved tensors."""
    if (check := reference()) and check._node_start is not None:
        check._node_start = check._read(closely=True)
