"""The memory of the nodes that could not be measured, at its most or at its least.

A plan is made for the most. But a budget is refused only if even the least does not fit, since
plain PyTorch may well meet it. The first backward pass then tells the truth: see `observed.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from memfit import _torch
from memfit.analysis.checkpoints import Checkpoints, Region, Rerun
from memfit.analysis.costs import Costs, Effect
from memfit.analysis.observed import Guess, known_rise
from memfit.layout import Layout

REACH = 4
"""By what factor sizes may differ from those of a node that has been observed."""
GRADIENTS_AT_ONCE = 3
"""In a region's own backward pass: one that comes in, one that goes out, and a workspace."""


class Guesser:
    def __init__(self, costs: Costs, checkpoints: Checkpoints, at_most: bool) -> None:
        self.costs, self.checkpoints, self.at_most = costs, checkpoints, at_most
        self.guesses: list[Guess] = []

    def rerun_of(self, region: Region) -> Rerun:
        return region.at_most if self.at_most else region.at_least

    def effect_of(self, node: Any, position: int, incoming: Sequence[Layout | None]) -> Effect:
        """Its workspace is negative if its gradients lie in memory that it was given."""
        effect = self.costs.node(node, incoming)
        if not effect.is_estimate:
            return effect
        region = self.checkpoints.starting_at.get(node)
        weights = sum(weight.nbytes for weight in region.weights) if region else 0
        returned = sum(effect.new_blocks) + weights
        rise = returned + effect.cost.workspace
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
                rise = known
            self.guesses.append(Guess(position, weakref.ref(type(node)), details, size, rise))
        return effect._replace(cost=effect.cost._replace(workspace=rise - returned))

    def _rise_of(self, region: Region, returned: int) -> int:
        rerun = self.rerun_of(region)
        saved = sum(self.costs.counted.of(each.layout) for each in rerun.saved)
        if self.at_most:
            in_backward = saved + GRADIENTS_AT_ONCE * rerun.largest
            return max(rerun.peak + rerun.largest, in_backward) + returned
        return max(saved, returned)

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
