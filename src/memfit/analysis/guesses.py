"""The memory of the nodes that could not be measured, at its most or at its least.

A plan is made for the most. But a budget is refused only if even the least does not fit, since
plain PyTorch may well meet it. The first backward pass then tells the truth: see `observed.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from memfit import _torch
from memfit.analysis.checkpoints import Checkpoints, RealRegion, Saved, SecondRun
from memfit.analysis.costs import Costs, Effect
from memfit.analysis.observed import Guess, known_rise
from memfit.analysis.problems import forward_bytes_of
from memfit.analysis.twins import twin_effect
from memfit.device import HOST
from memfit.layout import Layout, dense
from memfit.ops import kinds, op_info

RANDOM_STATE_BYTES = 2**15
"""The copies of the host's that a region keeps and makes."""
BACKWARD_OVER_FORWARD = 1.5
"""In temporaries, since it makes those of its forward again, and their gradients."""
REACH = 4
"""By what factor sizes may differ from those of a node that has been observed."""
GRADIENTS_AT_ONCE = 2
"""In a region's own backward pass: one that comes in, and one that goes out."""


class Guesser:
    def __init__(self, costs: Costs, checkpoints: Checkpoints, at_most: bool) -> None:
        self.costs, self.checkpoints, self.at_most = costs, checkpoints, at_most
        self.guesses: list[Guess] = []

    def rerun_of(self, region: RealRegion) -> SecondRun:
        return region.at_most if self.at_most else region.at_least

    def held_beside(self, region: RealRegion) -> list[Saved]:
        """A plan expects the region's inputs to be needed only at its end."""
        tape, found = self.costs.state.tape, dict[int, Layout]()
        ops = tape.ops[region.ops.start : region.ops.stop] if self.at_most else []
        for value, layout, _ in (read for op in ops for read in op.call[2]):
            record = tape.values[value]
            if not (record.is_source or record.must_save) and record.made_at < region.ops.start:
                found[record.first] = layout
        if not ops:
            return []
        random_states = Layout.contiguous((RANDOM_STATE_BYTES,), torch.uint8, HOST)
        return [Saved(layout, ops[0].sequence) for layout in (*found.values(), random_states)]

    def peak_of(self, region: RealRegion) -> int:
        """While its forward pass runs again."""
        costs = self.costs.ops(self.costs.state.tape.ops[region.ops.start : region.ops.stop])
        pairs = zip(self.rerun_of(region).levels, costs, strict=True)
        return max((level + cost.workspace for level, cost in pairs), default=0)

    def effect_of(self, node: Any, position: int, incoming: Sequence[Layout | None]) -> Effect:
        """Its workspace is negative if its gradients lie in memory that it was given."""
        effect = self.costs.node(node, incoming)
        if effect.is_estimate and node in self.checkpoints.nodes and _torch.is_generated(node):
            ops = [self.costs.state.tape.ops[index] for index in self.checkpoints.ops_of(node)]
            twin = ops and twin_effect(self.costs, ops[0], incoming, node)
            effect = twin or effect
        if not effect.is_estimate:
            return effect
        region = self.checkpoints.starting_at.get(node)
        weights = sum(weight.nbytes for weight in region.weights) if region else 0
        returned = sum(effect.new_blocks) + weights
        rise = returned + effect.cost.workspace
        if self.at_most and not region:
            rise = max(rise, returned + round(BACKWARD_OVER_FORWARD * self._temporaries_of(node)))
        if not self.at_most:
            rise = weights if _torch.is_custom(node) else returned
        if region and region.is_reentrant:
            rise = self._rise_of(region, returned)
        # A reading of a node inside a region would have the region's second run in it.
        if node not in self.checkpoints.nodes:
            details, size = self._details_of(node, incoming, effect)
            # A region's ops tell its memory at a new size better than scaling would.
            reach = 1 if region else REACH
            if (known := known_rise(type(node), details, size, reach, self.at_most)) is not None:
                # The next time, the allocator may hand out a block that is too large.
                known = self.costs.counted(known, self.costs.counted.device)
                # torch's own nodes come here for their data, which may differ in the next call.
                may_be_less = not self.at_most or _torch.is_custom(node)
                rise = known if may_be_less else max(known, rise)
            self.guesses.append(Guess(position, weakref.ref(type(node)), details, size, rise))
        return effect._replace(cost=effect.cost._replace(workspace=rise - returned))

    def _temporaries_of(self, node: Any) -> int:
        """Those of its forward. A `Function` that works in chunks does so in backward too."""
        ops, (before, after) = self.checkpoints.ops_of(node), self._forward_bytes
        records = self.costs.state.tape.ops[ops.start : ops.stop]
        kernels = [op for op in records if op.rerun]
        workspace = max((cost.workspace for cost in self.costs.ops(kernels)), default=0)
        return max(max(after[ops.start : ops.stop], default=0) - before[ops.stop], workspace)

    @cached_property
    def _forward_bytes(self) -> tuple[list[int], list[int]]:
        return forward_bytes_of(self.costs.state, self.costs.counted)

    def _rise_of(self, region: RealRegion, returned: int) -> int:
        rerun = self.rerun_of(region)
        saved = sum(self.costs.counted.of(each.layout) for each in rerun.saved)
        if self.at_most:
            workspace = max([rerun.largest, *self._workspaces_in(region)])
            in_backward = saved + GRADIENTS_AT_ONCE * rerun.largest + workspace
            return max(self.peak_of(region) + rerun.largest, in_backward) + returned
        return max(saved, returned)

    def _workspaces_in(self, region: RealRegion) -> Iterator[int]:
        """Of those kernels of its backward pass that may take more than their tensors do."""
        for op in self.costs.state.tape.ops[region.ops.start : region.ops.stop]:
            name = op_info(op.func).name
            is_heavy = kinds.is_attention(name) or kinds.is_convolution(name)
            if op.layouts and (is_heavy or name in kinds.PRODUCTS):
                effect = twin_effect(self.costs, op, [dense(op.layouts[0])], None)
                yield effect.cost.workspace if effect else 0

    def _details_of(
        self, node: Any, incoming: Sequence[Layout | None], effect: Effect
    ) -> tuple[Hashable, int]:
        ops = [self.costs.state.tape.ops[index] for index in self.checkpoints.ops_of(node)]
        layouts = [*incoming, *(flow and flow.layout for flow in effect.flows)]
        forms = [layout and (len(layout.size), layout.dtype, layout.device) for layout in layouts]
        # The weights' sizes tell one layer from another, where all else may follow the batch.
        values = self.costs.state.tape.values
        read = {
            (values[v].is_source, layout.size[-1:]) for op in ops for v, layout, _ in op.call[2]
        }
        widths = frozenset(width for is_source, width in read if is_source)
        made = [layout for op in ops for layout in op.layouts]
        size = sum(layout.nbytes for layout in (*layouts, *made) if layout)
        return (tuple(forms), frozenset(op.func for op in ops), widths), max(size, 1)
