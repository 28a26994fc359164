"""The bytes that gradients take at each node, from a dry run of the engine on layouts alone.

Which nodes return views or pass a gradient on, and with which strides, decides what later kernels
copy and whether sums happen in place. So the dry run follows each storage.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn

from memfit import _torch
from memfit.layout import Layout
from memfit.training.analysis.costs import Costs
from memfit.training.analysis.graph import Graph, is_accumulator
from memfit.training.occupancy import Fate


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
    marks: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The count of `changes` as it starts, has run, has let go of its gradients, and is done."""
    blocks: tuple[int, ...] = ()
    """Those of the gradients that it takes and returns."""


@dataclass(eq=False)
class Block:
    """The storage of some gradients."""

    nbytes: int
    holders: int = 0
    made_by: int = 0
    """The node's place in the order, from 1."""
    index: int = -1
    size: tuple[int, ...] = ()
    """That of the first gradient in it."""
    causes: tuple[int, ...] = ()
    """The blocks that its node was given."""
    is_for_parameter: bool = False


class DryRun(NamedTuple):
    loads: list[Load]
    """One for each node in `graph.order`."""
    blocks: list[Block]
    changes: list[int]
    """Each allocation as its block's index plus 1, and each release as the negative of that."""


@dataclass(eq=False)
class _Gradient:
    layout: Layout
    block: Block
    is_view: bool = False
    holders: int = 0


def dry_run(graph: Graph, costs: Costs, fates: Mapping[int, Fate]) -> DryRun:
    engine = _Engine(costs, fates)
    for root in graph.roots:
        if _torch.is_ordinary(root):
            gradient = engine.new(_dense(Layout.of(root)))
            engine.deliver(gradient, root.grad_fn, root.output_nr)
    found = [engine.run(node) for node in graph.order]
    _, *totals = accumulate(engine.settled[place] for place in range(len(found) + 1))
    loads = [load._replace(settled=total) for load, total in zip(found, totals, strict=True)]
    return DryRun(loads, engine.blocks, engine.changes)


class _Engine:
    def __init__(self, costs: Costs, fates: Mapping[int, Fate]) -> None:
        self.costs, self.fates = costs, fates
        self.live = self.peak = self.place = 0
        self.settled: Counter[int] = Counter()
        self.seconds = 0.0
        self.requests: list[int] = []
        self.inboxes: defaultdict[Any, dict[int, _Gradient]] = defaultdict(dict)
        self.unreduced: list[_Gradient] = []
        self.blocks: list[Block] = []
        self.changes: list[int] = []
        self.given: tuple[int, ...] = ()

    def hold(self, gradient: _Gradient) -> _Gradient:
        if not (block := gradient.block).holders:
            block.index, block.size = len(self.blocks), tuple(gradient.layout.size)
            block.causes = self.given
            self.blocks.append(block)
            self.changes.append(block.index + 1)
            self.live += block.nbytes
        self.peak = max(self.peak, self.live)
        gradient.holders += 1
        gradient.block.holders += 1
        return gradient

    def release(self, gradient: _Gradient) -> None:
        gradient.holders -= 1
        gradient.block.holders -= 1
        if not gradient.block.holders:
            self.changes.append(-gradient.block.index - 1)
            self.live -= gradient.block.nbytes

    def new(self, layout: Layout) -> _Gradient:
        block = Block(self.costs.counted.of(layout), made_by=self.place)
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
        # The gradient of a weight that is concatenated with activations is a view of theirs.
        is_whole = math.prod(gradient.block.size) == math.prod(gradient.layout.size)
        is_dense = math.prod(gradient.layout.size) == leaf.numel()
        gradient.block.is_for_parameter = isinstance(leaf, nn.Parameter) and is_whole and is_dense
        tape = self.costs.frame.tape
        buffer = tape.is_sharded and _torch.is_ordinary(leaf) and tape.find(leaf.untyped_storage())
        if buffer and buffer.value.is_gathered:
            self.unreduced.append(gradient)
        elif id(leaf) in self.fates and self.fates[id(leaf)].is_freed:
            self.release(gradient)
            return
        self.settled[gradient.block.made_by] += gradient.block.nbytes

    def run(self, node: Any) -> Load:
        self.place += 1
        inbox = self.inboxes.pop(node, {})
        waiting, self.peak, self.seconds, self.requests = self.live, self.live, 0.0, []
        start, self.given = len(self.changes), tuple([each.block.index for each in inbox.values()])
        if is_accumulator(node):
            if inbox:
                self.accumulate(inbox[0], node.variable)
            end = len(self.changes)
            marks = start, end, end, end
            update = fate.workspace if (fate := self.fates.get(id(node.variable))) else 0
            requests = *self.requests, update
            return Load(waiting, self.peak + update, self.live, 0.0, update, 0, requests, marks)

        incoming = [inbox.get(position) for position in range(_torch.gradient_count(node))]
        effect = self.costs.node(node, [each.layout if each else None for each in incoming])
        new = [Block(nbytes, made_by=self.place) for nbytes in effect.new_blocks]
        outgoing = []
        for flow, (successor, position) in zip(effect.flows, node.next_functions, strict=True):
            if flow is None:
                continue
            source = incoming[flow.block] if flow.block < len(incoming) else None
            block = source.block if source else new[flow.block - len(incoming)]
            passed_on = source if flow.is_same else None
            gradient = passed_on or _Gradient(flow.layout, block, flow.is_view)
            outgoing.append((self.hold(gradient), successor, position))
        running, ran = self.live + effect.cost.workspace, len(self.changes)
        for gradient in inbox.values():
            self.release(gradient)
        while self.unreduced and type(node).__name__ == _torch.FSDP_REDUCES:
            self.release(self.unreduced.pop())
        self.peak, released = self.live, len(self.changes)
        for delivery in outgoing:
            self.deliver(*delivery)
        seconds = effect.cost.seconds + self.seconds
        requests = *effect.new_blocks, effect.cost.workspace, *self.requests
        marks = start, ran, released, len(self.changes)
        blocks = *self.given, *[gradient.block.index for gradient, _, _ in outgoing]
        workspace = effect.cost.workspace
        return Load(waiting, running, self.peak, seconds, workspace, 0, requests, marks, blocks)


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
