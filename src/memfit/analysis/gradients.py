"""The bytes that gradients take at each node, from a dry run of the engine on layouts alone.

Which nodes return views or pass a gradient on, and with which strides, decides what later kernels
copy and whether sums happen in place. So the dry run follows each storage.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn

from memfit import _torch
from memfit.analysis.bench import Cost
from memfit.analysis.checkpoints import RealRegion
from memfit.analysis.graph import Graph, is_accumulator
from memfit.analysis.guesses import Guesser
from memfit.analysis.loads import Block, DryRun, Load
from memfit.analysis.occupancy import GradientUse
from memfit.analysis.sweeps import Tiled
from memfit.analysis.tiled_nodes import (
    Returned,
    TiledNodes,
    deferred_saves_in,
    layout_of,
    operands_of,
)
from memfit.layout import Layout, dense
from memfit.tiling.expressions import Expression
from memfit.tiling.nodes import tiled_node
from memfit.tiling.tensor import Deferred
from memfit.tiling.values import DeferredStorage


@dataclass(eq=False)
class _Gradient:
    layout: Layout
    block: Block
    is_view: bool = False
    holders: int = 0
    deferred: Deferred | None = None
    operands: Mapping[int, _Gradient] = field(default_factory=dict)
    """The real gradients that a deferred one holds, by the addresses of their scratch."""


class _Result(NamedTuple):
    """Of one node. The gradients are held."""

    gradients: list[_Gradient | None]
    new_blocks: tuple[int, ...]
    cost: Cost
    tiled: tuple[Tiled, ...] = ()
    spared: int = 0
    overwrites: int | None = None


def dry_run(graph: Graph, guesser: Guesser, gradient_uses: Mapping[int, GradientUse]) -> DryRun:
    engine = _Engine(guesser, gradient_uses)
    engine.find_deferred_saves(graph.order)
    for root in graph.roots:
        if isinstance(root, Deferred):
            engine.deliver(engine.gradient_of(root), root.grad_fn, root.output_nr)
        elif _torch.is_ordinary(root):
            gradient = engine.new(dense(Layout.of(root)))
            engine.deliver(gradient, root.grad_fn, root.output_nr)
    found = [engine.run(node) for node in graph.order]
    _, *totals = accumulate(engine.settled[place] for place in range(len(found) + 1))
    loads = [load._replace(settled=total) for load, total in zip(found, totals, strict=True)]
    return DryRun(loads, engine.blocks, engine.changes, guesser.guesses)


class _Engine:
    def __init__(self, guesser: Guesser, gradient_uses: Mapping[int, GradientUse]) -> None:
        self.guesser, self.costs, self.gradient_uses = guesser, guesser.costs, gradient_uses
        self.brought_back: list[tuple[int, _Gradient]] = []
        """What a checkpoint region has saved in its second run, by the node that frees it."""
        self.live = self.peak = self.place = 0
        self.settled: Counter[int] = Counter()
        self.seconds = 0.0
        self.requests: list[int] = []
        self.inboxes: defaultdict[Any, dict[int, _Gradient]] = defaultdict(dict)
        self.unreduced: list[_Gradient] = []
        self.blocks: list[Block] = []
        self.changes: list[int] = []
        self.given: tuple[int, ...] = ()
        self.tiles = TiledNodes(self.costs)
        self.deferred: Counter[DeferredStorage] = Counter()
        """How many gradients stand for each."""
        self.saved_until: dict[Any, int] = {}
        """For each node, the bytes of the deferred values that it is the last to have saved."""
        self.unstored = 0
        """Those of all such nodes that are still to run, and of deferred outputs."""

    def find_deferred_saves(self, order: list[Any]) -> None:
        seen: set[Expression] = set()
        for node in reversed(order if self.costs.state.deferred_saves else ()):
            own = {save.expression for save in deferred_saves_in(node)}
            self.saved_until[node] = sum(each.layout.nbytes for each in own - seen if each.operands)
            seen |= own
        self.unstored += sum(self.saved_until.values())

    def gradient_of(self, root: Deferred) -> _Gradient:
        layout = dense(layout_of(root))
        if not root.view_of_storage.is_deferred:
            return self.new(layout)
        self.unstored += layout.nbytes
        gradient: _Gradient = self.gradients_in(self.tiles.gradient_of(root), {})[0][0]
        return gradient

    def hold(self, gradient: _Gradient) -> _Gradient:
        if gradient.deferred is not None:
            self.deferred[gradient.deferred.view_of_storage.storage] += 1
            for operand in gradient.operands.values():
                self.hold(operand)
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
        if gradient.deferred is not None:
            self.deferred -= Counter([gradient.deferred.view_of_storage.storage])
            for operand in gradient.operands.values():
                self.release(operand)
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
        if earlier.deferred is not None or gradient.deferred is not None:
            tensors, known = self.tensors_for([earlier, gradient])
            outcome, before = self.tiles.add(*tensors), self.live
            ((inbox[position],), _) = self.gradients_in(outcome, known)
            # Terms that can't be cut alike, as rows and columns, are made whole to be added.
            layout, made = gradient.layout, self.live - before
            terms = math.ceil((outcome.peak - made) / max(layout.nbytes, 1) - 0.1)
            for term in [self.new(dense(layout)) for _ in range(terms)]:
                self.release(term)
            self.release(earlier)
            self.release(gradient)
            return
        self.seconds += self.costs.copy_seconds(gradient.layout.nbytes, gradient.layout.device)
        if earlier.block.holders > 1 or earlier.is_view or not earlier.layout.is_dense:
            inbox[position] = self.new(dense(earlier.layout))
            self.release(earlier)
        self.release(gradient)

    def accumulate(self, gradient: _Gradient, leaf: Tensor) -> None:
        if not _can_be_taken_over(gradient, leaf):
            original, gradient = gradient, self.new(dense(gradient.layout))
            self.release(original)
        # The gradient of a weight that is concatenated with activations is a view of theirs.
        is_whole = math.prod(gradient.block.size) == math.prod(gradient.layout.size)
        is_dense = math.prod(gradient.layout.size) == leaf.numel()
        gradient.block.is_for_parameter = isinstance(leaf, nn.Parameter) and is_whole and is_dense
        tape = self.costs.state.tape
        buffer = tape.is_sharded and _torch.is_ordinary(leaf) and tape.find(leaf.untyped_storage())
        if buffer and buffer.value.is_gathered:
            self.unreduced.append(gradient)
        elif id(leaf) in self.gradient_uses and self.gradient_uses[id(leaf)].is_freed:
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
            update = use.workspace if (use := self.gradient_uses.get(id(node.variable))) else 0
            requests = *self.requests, update
            return Load(waiting, self.peak + update, self.live, 0.0, update, 0, requests, marks)

        incoming = [inbox.get(position) for position in range(_torch.gradient_count(node))]
        region = self.guesser.checkpoints.starting_at.get(node) if inbox else None
        rerun_peak = self.bring_back(region) if region and not region.is_reentrant else 0
        inner = [(self.new(dense(Layout.of(w))), w) for w in (region.weights if region else ())]
        is_tiled = inbox and tiled_node(node)
        result = self.run_tiled(node, incoming) if is_tiled else self.run_whole(node, incoming)
        edges = zip(result.gradients, node.next_functions, strict=True)
        outgoing = [(gradient, edge[0], edge[1]) for gradient, edge in edges if gradient]
        workspace = max(result.cost.workspace, waiting + rerun_peak - self.live)
        running, ran = self.live + workspace, len(self.changes)
        unmade = sum(each.expression.layout.nbytes for each in self.deferred)
        spared = self.unstored + unmade + result.spared
        self.unstored -= self.saved_until.get(node, 0)
        for gradient in inbox.values():
            self.release(gradient)
        for gradient, weight in inner:
            self.accumulate(gradient, weight)
        sequence = self.guesser.checkpoints.sequence_of(node)
        while self.brought_back and self.brought_back[-1][0] >= sequence:
            self.release(self.brought_back.pop()[1])
        while self.unreduced and type(node).__name__ == _torch.FSDP_REDUCES:
            self.release(self.unreduced.pop())
        self.peak, released = self.live, len(self.changes)
        for delivery in outgoing:
            self.deliver(*delivery)
        seconds, workspace = result.cost.seconds + self.seconds, max(workspace, 0)
        requests = *result.new_blocks, workspace, *self.requests
        marks = start, ran, released, len(self.changes)
        blocks = *self.given, *[gradient.block.index for gradient, _, _ in outgoing]
        load = Load(waiting, running, self.peak, seconds, workspace, 0, requests, marks, blocks)
        return load._replace(
            tiled=result.tiled,
            spared=spared,
            whole_bytes=unmade,
            whole_saved_bytes=self.saved_until.get(node, 0),
            defers=bool(self.deferred),
            overwrites=result.overwrites,
        )

    def bring_back(self, region: RealRegion) -> int:
        """Returns the most that the region holds while it runs again."""
        rerun = self.guesser.rerun_of(region)
        saved = [*rerun.saved, *self.guesser.held_beside(region)]
        self.brought_back += [(each.sequence, self.new(each.layout)) for each in saved]
        self.brought_back.sort(key=lambda each: each[0])
        return self.guesser.peak_of(region)

    def run_whole(self, node: Any, incoming: list[_Gradient | None]) -> _Result:
        layouts = [each.layout if each else None for each in incoming]
        flows, sizes, cost, _ = self.guesser.effect_of(node, self.place - 1, layouts)
        new = [Block(nbytes, made_by=self.place) for nbytes in sizes]
        gradients: list[_Gradient | None] = []
        for flow in flows:
            if flow is None:
                gradients.append(None)
                continue
            source = incoming[flow.block] if flow.block < len(incoming) else None
            block = source.block if source else new[flow.block - len(incoming)]
            passed_on = source if flow.is_same else None
            gradients.append(self.hold(passed_on or _Gradient(flow.layout, block, flow.is_view)))
        # A node without the hooks gets its deferred saves whole.
        saves = deferred_saves_in(node) if self.saved_until else ()
        whole = sum(self.costs.counted.of(save.expression.layout) for save in saves)
        cost = cost._replace(workspace=cost.workspace + whole)
        return _Result(gradients, sizes, cost, spared=-whole)

    def run_tiled(self, node: Any, incoming: list[_Gradient | None]) -> _Result:
        tensors, known = self.tensors_for(incoming)
        dead = {address for address, each in known.items() if each.block.holders == 1}
        outcome, before = self.tiles.run(node, tensors, dead), self.live
        gradients, overwrites = self.gradients_in(outcome, known)
        made, peak = self.live - before, outcome.peak
        in_place = outcome.overwritten_bytes * (overwrites is None)
        if overwrites is not None:
            peak += self.costs.state.tape.values[overwrites].nbytes
        del outcome  # its memory is needed to measure the sweeps
        cost, tiled = self.tiles.sweeps(node)
        temporaries = self.costs.counted(max(peak - made, 0), self.costs.counted.device)
        spared = in_place - cost.workspace
        cost = cost._replace(workspace=cost.workspace + temporaries)
        return _Result(gradients, (made,), cost, tiled, spared, overwrites)

    def tensors_for(
        self, gradients: Sequence[_Gradient | None]
    ) -> tuple[list[Any], dict[int, _Gradient]]:
        """To run a formula on, and by address the real gradients that their storages stand for."""
        tensors: list[Tensor | None] = []
        known: dict[int, _Gradient] = {}
        for gradient in gradients:
            if gradient is None or gradient.deferred is not None:
                tensors.append(gradient.deferred if gradient else None)
                known |= gradient.operands if gradient else {}
            else:
                tensors.append(tensor := self.costs.operands.gradient_like(gradient.layout))
                known[id(tensor.untyped_storage())] = gradient
        return tensors, known

    def gradients_in(
        self, outcome: Returned, known: Mapping[int, _Gradient]
    ) -> tuple[list[Any], int | None]:
        """Holds a formula's results. Also gives the saved value that one is written over."""
        blocks = {address: gradient.block for address, gradient in known.items()}
        saved = outcome.saved.keys() - known.keys()

        def real(tensor: Tensor) -> _Gradient:
            storage = tensor.untyped_storage()
            nbytes = self.costs.counted(storage.nbytes(), storage.device)
            block = blocks.setdefault(id(storage), Block(nbytes, made_by=self.place))
            return _Gradient(Layout.of(tensor), block, _torch.base_of(tensor) is not None)

        gradients, overwrites = list[_Gradient | None](), None
        for result in outcome.results:
            if result is None:
                gradients.append(None)
                continue
            tensors = {id(tensor.untyped_storage()): tensor for tensor in operands_of(result)}
            if isinstance(result, Deferred) and result.view_of_storage.is_deferred:
                operands = {at: real(tensor) for at, tensor in tensors.items() if at not in saved}
                block = Block(0, made_by=self.place)
                gradient = _Gradient(layout_of(result), block, True, 0, result, operands)
            else:
                ((address, tensor),) = tensors.items()
                gradient = real(tensor)
                overwrites = outcome.saved.get(address) if address in saved else overwrites
            gradients.append(self.hold(gradient))
        return gradients, overwrites


def _can_be_taken_over(gradient: _Gradient, leaf: Tensor) -> bool:
    """Whether a gradient becomes `.grad` as it is, and not by a copy."""
    if not _torch.is_ordinary(leaf) or gradient.layout.size != leaf.shape:  # or a sparse gradient
        return True
    parameter = Layout.of(leaf)
    strides = zip(parameter.size, gradient.layout.stride, dense(parameter).stride, strict=True)
    return gradient.holders == 1 and all(size == 1 or one == other for size, one, other in strides)
