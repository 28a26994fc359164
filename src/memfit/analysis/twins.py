"""Measuring the backward of an op inside a checkpoint region.

Its own node can't run on scratch, since unpacking would start the region's second run. In a
reentrant region it has no node at all. So the op is run again on scratch with gradients on, and the
node that this makes is measured in its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit.analysis.bench import Kernel
from memfit.analysis.costs import Costs, Effect, flows_of, run_node
from memfit.layout import Layout
from memfit.ops import op_info
from memfit.ops.backward_nodes import expected_by
from memfit.ops.scratch import Contents, contents_to_try, is_floating
from memfit.tape.records import OpRecord
from memfit.tape.replay import replay, replaying


def twin_effect(
    costs: Costs, op: OpRecord, incoming: Sequence[Layout | None], node: Any
) -> Effect | None:
    """`node` is the op's own, if it has one. None if it can't be measured."""
    refs, name = [ref for ref in op.refs if ref.value >= 0], op_info(op.func).name
    if op.written or op.generator or not op.layouts or not (key := costs.key_of(op)):
        return None
    values = costs.state.tape.values
    # Under no_grad only the weights show whether they get a gradient.
    trained = frozenset(
        value
        for value, layout, requires_grad in op.call[2]
        if requires_grad or (node is None and is_floating(layout) and not values[value].is_source)
    )
    sizes = [ref.layout.size for ref in refs]
    choices = contents_to_try(name, [ref.layout for ref in refs], sizes, [op.layouts[0].size])
    if not costs.may_try(name, refs, choices):
        return None

    def prepare(contents: Contents) -> Kernel:
        storages, scratch_bytes = costs.operands.storages(refs, contents)
        leaves = {
            ref: ref.layout.view(storages[ref.value], ref.offset).requires_grad_(
                ref.value in trained
            )
            for ref in refs
        }
        again = replace(op, grad_enabled=True, shortcut=None)
        twin = replaying(replay, again, leaves.__getitem__)[0].grad_fn
        if twin is None or (node is not None and type(twin) is not type(node)):
            raise ValueError("The op has made another node.")
        layouts = [*incoming, *[None] * (_torch.gradient_count(twin) - len(incoming))]
        gradients: list[Tensor | None] = costs.operands.gradients_to_read(
            layouts, storages.values()
        )
        run = partial(run_node, twin, gradients, {}, {}, expected_by(twin))
        return Kernel(run, scratch_bytes, partial(flows_of, gradients))

    needs_grad = tuple(ref.value in trained for ref in refs)
    key = "backward", *key, needs_grad, tuple(incoming)
    if not (cost := costs.first_accepted(key, prepare, choices, op.layouts[0].device)):
        return None
    flows, new_blocks = cost.description
    return Effect(flows, tuple(costs.counted(*block) for block in new_blocks), cost)
