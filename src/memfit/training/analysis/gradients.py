"""The bytes that gradients take at each node, from a dry run of the engine on layouts alone.

Which nodes return views or pass a gradient on, and with which strides, decides what later kernels
copy and whether sums happen in place. So the dry run follows each storage.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.layout import Layout
from memfit.training.analysis.costs import Costs
from memfit.training.analysis.graph import Graph, is_accumulator


class Load(NamedTuple):
    """Gradient and workspace bytes around one node."""

    waiting: int
    running: int
    after: int
    """The most while its results are added to those of other nodes, its saved tensors freed."""
    seconds: float
    workspace: int = 0
    settled: int = 0
    """The part of `running` that ends up in `.grad`."""
    requests: tuple[int, ...] = ()
    """The size of each block that it allocates."""


@dataclass(eq=False)
class _Block:
    nbytes: int
    holders: int = 0
    made_by: int = 0
    """The node's place in the order, from 1."""


@dataclass(eq=False)
class _Gradient:
    layout: Layout
    block: _Block
    is_view: bool = False
    holders: int = 0


def loads(graph: Graph, costs: Costs) -> list[Load]:
    """One for each node in `graph.order`."""
    engine = _Engine(costs)
    for root in graph.roots:
        if _torch.is_ordinary(root):
            gradient = engine.new(_dense(Layout.of(root)))
            engine.deliver(gradient, root.grad_fn, root.output_nr)
    found = [engine.run(node) for node in graph.order]
    _, *totals = accumulate(engine.settled[place] for place in range(len(found) + 1))
    return [load._replace(settled=total) for load, total in zip(found, totals, strict=True)]


class _Engine:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.live = self.peak = self.place = 0
        self.settled: Counter[int] = Counter()
        self.seconds = 0.0
        self.requests: list[int] = []
        self.inboxes: defaultdict[Any, dict[int, _Gradient]] = defaultdict(dict)
        self.unreduced: list[_Gradient] = []

    def hold(self, gradient: _Gradient) -> _Gradient:
        self.live += 0 if gradient.block.holders else gradient.block.nbytes
        self.peak = max(self.peak, self.live)
        gradient.holders += 1
        gradient.block.holders += 1
        return gradient

    def release(self, gradient: _Gradient) -> None:
        gradient.holders -= 1
        gradient.block.holders -= 1
        self.live -= 0 if gradient.block.holders else gradient.block.nbytes

    def new(self, layout: Layout) -> _Gradient:
        block = _Block(self.costs.counted.of(layout), made_by=self.place)
        self.requests.append(block.nbytes)
        return self.hold(_Gradient(layout, block))

    def deliver(self, gradient: _Gradient, node: Any, position: int) -> None:
        inbox = self.inboxes[node]
        earlier = inbox.get(position)
        if earlier is None:
            inbox[position] = gradient
            return
        self.seconds += self.costs.copy_seconds(gradient.layout.nbytes, gradient.layout.device)
        if earlier.block.holders > 1 or earlier.is_view or not earlier.layout.is_dense:
            inbox[position] = self.new(_dense(earlier.layout))
            self.release(earlier)
        self.release(gradient)

    def accumulate(self, gradient: _Gradient, leaf: Tensor) -> None:
        if not _can_be_taken_over(gradient, leaf):
            original, gradient = gradient, self.new(_dense(gradient.layout))
            self.release(original)
        self.settled[gradient.block.made_by] += gradient.block.nbytes
        tape = self.costs.frame.tape
        buffer = tape.is_sharded and _torch.is_ordinary(leaf) and tape.find(leaf.untyped_storage())
        if buffer and buffer.value.is_gathered:
            self.unreduced.append(gradient)

    def run(self, node: Any) -> Load:
        self.place += 1
        inbox = self.inboxes.pop(node, {})
        waiting, self.peak, self.seconds, self.requests = self.live, self.live, 0.0, []
        if is_accumulator(node):
            if inbox:
                self.accumulate(inbox[0], node.variable)
            return Load(waiting, self.peak, self.live, 0.0, requests=tuple(self.requests))

        incoming = [inbox.get(position) for position in range(_torch.gradient_count(node))]
        effect = self.costs.node(node, [each.layout if each else None for each in incoming])
        new = [_Block(nbytes, made_by=self.place) for nbytes in effect.new_blocks]
        outgoing = []
        for flow, (successor, position) in zip(effect.flows, node.next_functions, strict=True):
            if flow is None:
                continue
            source = incoming[flow.block] if flow.block < len(incoming) else None
            block = source.block if source else new[flow.block - len(incoming)]
            passed_on = source if flow.is_same else None
            gradient = passed_on or _Gradient(flow.layout, block, flow.is_view)
            outgoing.append((self.hold(gradient), successor, position))
        running = self.live + effect.cost.workspace
        for gradient in inbox.values():
            self.release(gradient)
        while self.unreduced and type(node).__name__ == _torch.FSDP_REDUCES:
            self.release(self.unreduced.pop())
        self.peak = self.live
        for delivery in outgoing:
            self.deliver(*delivery)
        seconds = effect.cost.seconds + self.seconds
        requests = *effect.new_blocks, effect.cost.workspace, *self.requests
        return Load(waiting, running, self.peak, seconds, effect.cost.workspace, 0, requests)


def _dense(layout: Layout) -> Layout:
    """The layout of an elementwise result."""
    return layout if layout.is_dense else Layout.contiguous(layout.size, *layout[2:4])


def _can_be_taken_over(gradient: _Gradient, leaf: Tensor) -> bool:
    """Whether a gradient becomes `.grad` as it is, and not by a copy."""
    if not _torch.is_ordinary(leaf) or gradient.layout.size != leaf.shape:  # or a sparse gradient
        return True
    parameter = Layout.of(leaf)
    strides = zip(parameter.size, gradient.layout.stride, _dense(parameter).stride, strict=True)
    return gradient.holders == 1 and all(size == 1 or one == other for size, one, other in strides)
