"""What the regions of `checkpoint` that stay as they are take when backward runs them again.

A region saves nothing in the forward pass, so no hook tells what it will save. But its ops are on
the tape, and the slots of each op's node say which tensors that keeps:

    h = linear(x)     saves `x`, which is from before the region and costs nothing more
    a = gelu(h)       saves `h`
    y = linear(a)     saves `a`, unless the weight is frozen

A reentrant region is one node, which runs all of this and its backward pass. The nodes of any other
are in the graph. The first of them to run brings back the tensors of all.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.analysis.graph import Graph, is_accumulator
from memfit.layout import Layout
from memfit.ops import kinds, op_info
from memfit.ops.info import FunctionOp
from memfit.ops.scratch import is_floating
from memfit.runtime.handles import RegionServer, handles_in
from memfit.tape.records import OpRecord, TensorRef
from memfit.tape.tape import Tape

_BILINEAR = {*kinds.MATRIX_PRODUCTS, "mul"}


class Saved(NamedTuple):
    layout: Layout
    sequence: int
    """That of the first op to save it, whose node is the last to read it."""


class SecondRun(NamedTuple):
    """A region's second forward pass."""

    saved: list[Saved]
    levels: list[int]
    """After each op, what it has saved so far and what it holds meanwhile."""
    largest: int
    """Of its tensors."""


class RealRegion(NamedTuple):
    ops: range
    is_reentrant: bool
    at_most: SecondRun
    at_least: SecondRun
    """It leaves out what only a kernel from outside ATen connects to a gradient."""
    weights: list[Tensor]
    """Those that get their gradients inside a reentrant region, where no graph shows them."""


class Checkpoints:
    """It holds nodes and weights, so let go of it."""

    def __init__(self, tape: Tape, graph: Graph, parameters: Iterable[Tensor]) -> None:
        self._tape, self._parameters = tape, parameters
        self._sequences = list(accumulate((op.sequence for op in tape.ops), max))
        self.starting_at: dict[Any, RealRegion] = {}
        """By the node that runs it again."""
        self.nodes: set[Any] = set()
        """Those whose saved tensors a region will bring back."""
        self._trained: dict[int, Tensor] | None = None
        members: defaultdict[Any, list[Any]] = defaultdict(list)
        for node in graph.order:
            if not is_accumulator(node) and (region := _region_of(node)):
                members[region].append(node)
                self.nodes.add(node)
            elif _is_reentrant(node):
                self.starting_at[node] = self._region(self.ops_of(node), is_reentrant=True)
        for first, *others in members.values():
            last = others[-1] if others else first
            ops = range(self.ops_of(last).start, self.ops_of(first).stop)
            self.starting_at[first] = self._region(ops, is_reentrant=False)

    def sequence_of(self, node: Any) -> int:
        """As `OpRecord.sequence` counts."""
        return _torch.sequence_number(node) + 1 - self._tape.first_node

    def ops_of(self, node: Any) -> range:
        """Those that ran between the making of this node and of the next."""
        sequence = self.sequence_of(node)
        if (ops := self._tape.ops_of_nodes.get(sequence)) is not None:
            return ops
        start = bisect.bisect_left(self._sequences, sequence)
        return range(start, bisect.bisect_right(self._sequences, sequence))

    def weights(self) -> list[Tensor]:
        return [weight for region in self.starting_at.values() for weight in region.weights]

    def _region(self, ops: range, is_reentrant: bool) -> RealRegion:
        records = self._tape.ops[ops.start : ops.stop]
        weights = self._weights_read_by(records) if is_reentrant else []
        return RealRegion(
            ops, is_reentrant, self._rerun(ops, True), self._rerun(ops, False), weights
        )

    def _weights_read_by(self, records: Sequence[OpRecord]) -> list[Tensor]:
        if self._trained is None:
            trained = [p for p in self._parameters if p.requires_grad and _torch.is_ordinary(p)]
            buffers = [(self._tape.find(p.untyped_storage()), p) for p in trained]
            self._trained = {buffer.value.index: p for buffer, p in buffers if buffer}
        read = {value for op in records for value, _, _ in op.call[2]}
        return [self._trained[value] for value in sorted(read & self._trained.keys())]

    def _rerun(self, ops: range, at_most: bool) -> SecondRun:
        values = self._tape.values
        made: dict[int, tuple[Layout, int]] = {}
        last_read: dict[int, int] = {}
        saved: dict[int, Saved] = {}
        trained = set[int]()
        for index in ops:
            op = self._tape.ops[index]
            for value, layout, requires_grad in op.call[2]:
                first = values[value].first
                last_read[first] = index
                # Under no_grad, a view of what needs a gradient may not show that it does.
                is_activation = is_floating(layout) and not values[value].is_source
                if requires_grad or (is_activation and at_most):
                    trained.add(first)
            for (_, value), layout in zip(op.created, op.layouts, strict=True):
                made[value] = layout, index
            needs_grad = [values[value].first in trained for value, _, _ in op.call[2]]
            if any(needs_grad):
                trained.update(values[value].first for value in op.outputs)
                for value in _saved_by(op, needs_grad):
                    if (first := values[value].first) in made:
                        saved.setdefault(first, Saved(made[first][0], op.sequence))

        changes = [0] * (len(ops) + 1)
        for value, (layout, index) in made.items():
            changes[index - ops.start] += layout.nbytes
            if value not in saved:
                changes[last_read.get(value, index) + 1 - ops.start] -= layout.nbytes
        largest = max((each.layout.nbytes for each in saved.values()), default=0)
        return SecondRun(list(saved.values()), list(accumulate(changes))[:-1], largest)


def _region_of(node: Any) -> Any:
    servers = (handle.server for handle in handles_in(node))
    handed_back = (server.unpack for server in servers if isinstance(server, RegionServer))
    return next(handed_back, None) or _torch.checkpoint_of(node)


def _is_reentrant(node: Any) -> bool:
    """DeepSpeed, Megatron, FairScale and Unsloth have their own copies of torch's `Function`."""
    return _torch.is_custom(node) and "checkpoint" in type(node).__name__.lower()


def _saved_by(op: OpRecord, needs_grad: list[bool]) -> list[int]:
    """The values that its node would keep. `needs_grad` is for each tensor that it reads."""
    name, read = op_info(op.func).base_name, [value for value, _, _ in op.call[2]]
    if name in _BILINEAR:  # each factor is saved for the gradient of the other
        others = needs_grad[-2:][::-1] if len(read) > 1 else [False]
        return [value for value, is_needed in zip(read[-2:], others, strict=True) if is_needed]
    slots = _torch.slots_by_op().get(name.replace("_", ""), ())
    if isinstance(op.func, FunctionOp):  # what it saves is not known
        return [*read, *op.outputs]
    if op.args is None:
        return [*read, *op.outputs] if slots else []
    names = [argument.name for argument in _torch.schema_of(op.func).arguments]
    arguments = dict(zip(names, op.args, strict=False)) | op.kwargs
    found = [ref.value for slot in slots if type(ref := arguments.get(slot)) is TensorRef]
    for slot in set(slots).difference(names):
        place = slot.removeprefix("result")
        found += op.outputs[int(place) :][:1] if place.isdigit() else op.outputs
    return [value for value in found if value >= 0]
