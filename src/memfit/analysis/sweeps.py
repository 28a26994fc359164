"""What a sweep over tiles costs, and how that would change with the tiles' size."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from memfit.analysis.bench import Cost, Kernel
from memfit.analysis.costs import Costs
from memfit.device import allocated_bytes, backend_of
from memfit.layout import Layout
from memfit.ops import kinds
from memfit.ops.work import flops
from memfit.tape.records import OpRecord
from memfit.tiling.boxes import shape_of
from memfit.tiling.expressions import Expression, Leaf, Pad, Reduction, Reshape, Slice, Step
from memfit.tiling.indexing import Join
from memfit.tiling.program import TILED, Arguments, arguments_for, sweep_of
from memfit.tiling.sweep import Sweep, allocate, sum_dtype

PER_STEP = 8
"""The Python for one step of one tile, in the units of `overheads.py`."""
FLOPS_PER_BYTE = 32
"""About so many operations in a product take as long as writing one byte."""
MOST_FIXED = 0.7
"""The share of a sweep's time that larger tiles are ever taken to save."""


class Tiled(NamedTuple):
    """What tiles mean for one op or node."""

    region: str
    workspace: int = 0
    """It grows with the tiles."""
    whole_bytes: int = 0
    """Of the widest tensor that they stand for."""
    round_seconds: float = 0.0
    """For the work that each tile repeats, whatever its size."""
    other_seconds: float = 0.0
    """For the Python around the sweep."""
    repeated_seconds: float = 0.0
    """For computing again what plain PyTorch would have stored."""
    duplicate_seconds: float = 0.0
    """The part of those for what another sweep of the backward pass has computed too."""
    cast_bytes: int = 0
    """Of the results that are made from wider sums. The tiles are gone by then."""
    scratch_bytes: int = 0
    """Of the tiles that take the results while it is measured. They grow with the others."""

    def extra_bytes(self, growth: float = 1) -> int:
        """What tiles of so many times the size take beyond the sweep's results."""
        return max(int(growth * self.workspace) - self.cast_bytes, 0)

    @property
    def added_seconds(self) -> float:
        return self.round_seconds + self.other_seconds + self.repeated_seconds


def tiled_op(op: OpRecord, cost: Cost, costs: Costs) -> Tiled | None:
    """For a sweep in the forward pass, which has been measured as any op is."""
    if op.func is not TILED or op.args is None:
        return None
    arguments = Arguments(*op.args[1:])
    sweep = sweep_of(tuple(ref.layout for ref in op.args[0]), arguments)[1]
    fixed = _round_seconds(sweep, cost, costs)
    return Tiled(arguments.region, cost.workspace, sweep.widest.nbytes, fixed)


def measured_sweep(
    sweep: Sweep,
    tensors: Mapping[Leaf, Tensor],
    region: str,
    known: Collection[Expression],
    swept: Collection[Expression],
    costs: Costs,
) -> tuple[float, Tiled]:
    """From its first and its last round. `known` steps have run before, `swept` in backward."""
    device, rounds = sweep.widest.device, sorted({0, sweep.rounds - 1})

    def prepare() -> Kernel:
        totals = {root: allocate(root) for root in sweep.roots if isinstance(root, Reduction)}
        results = {
            index: [
                totals[root] if root in totals else _tile_for(root, boxes[index % len(boxes)])
                for root, boxes in zip(sweep.roots, sweep.boxes, strict=True)
            ]
            for index in rounds
        }

        run = partial(sweep.run_rounds, rounds, tensors, results)
        return Kernel(run, sum(total.nbytes for total in totals.values()))

    leaves, arguments = arguments_for(sweep.roots, region, 0)
    key = arguments, sweep.share, tuple(Layout.of(tensors[leaf]) for leaf in leaves)
    tile = sweep.tile_bytes
    if cost := costs.bench.cost(key, prepare, device):
        cost = cost._replace(seconds=cost.seconds * sweep.rounds / len(rounds))
    else:
        each = costs.copy_seconds(sweep.widest.nbytes, device)
        cost = Cost(len(sweep.steps) * each, (len(sweep.steps) + 1) * tile)
    # A tile in the middle may lie across two sequences, and be put together from padded pieces.
    merges = any(isinstance(step, Reshape) and step.merges for step in sweep.steps)
    pieces = merges * (1 + any(isinstance(step, Pad | Join) for step in sweep.steps))
    # It may also lie across cells. Each grid then holds one beside the tile that is put together.
    is_shifted = merges or any(isinstance(step, Pad | Slice) for step in sweep.steps)
    pieces += is_shifted * len(sweep.grids)
    fixed, work = _round_seconds(sweep, cost, costs), {step: _work(step) for step in sweep.steps}
    pace = (cost.seconds - fixed) / max(sum(work.values()), 1)
    repeated, duplicate = (
        pace * sum(work[s] for s in work if s in steps) for steps in (known, swept)
    )
    workspace = _counted_as_tiles(cost.workspace, sweep, costs) + pieces * costs.counted(
        tile, device
    )
    sums = [root.layout for root in sweep.roots if isinstance(root, Reduction)]
    cast = sum(layout.nbytes for layout in sums if layout.dtype != sum_dtype(layout.dtype))
    seconds = fixed, 0.0, repeated, duplicate
    scratch = len(rounds) * sum(
        math.prod(shape_of(boxes[0])) * root.layout.dtype.itemsize
        for root, boxes in zip(sweep.roots, sweep.boxes, strict=True)
        if not isinstance(root, Reduction)
    )
    return cost.seconds, Tiled(region, workspace, sweep.widest.nbytes, *seconds, cast, scratch)


def _counted_as_tiles(nbytes: int, sweep: Sweep, costs: Costs) -> int:
    """A workspace of small blocks has none that the allocator could leave unsplit."""
    sums = [step.layout.nbytes for step in sweep.steps if isinstance(step, Reduction)]
    device, largest = sweep.widest.device, max([sweep.tile_bytes, *sums])
    is_small = 2 * largest <= backend_of(device).unsplit_bytes  # a tile may be cast to float32
    return allocated_bytes(nbytes, device) if is_small else costs.counted(nbytes, device)


def _tile_for(root: Step, box: tuple[range, ...]) -> Tensor:
    return torch.empty(shape_of(box), dtype=root.layout.dtype, device=root.layout.device)


def _round_seconds(sweep: Sweep, cost: Cost, costs: Costs) -> float:
    """Each round takes some Python, and goes through all of each weight and each sum."""
    products = [step for step in sweep.steps if step.call.info.name in kinds.MATRIX_PRODUCTS]
    passed = [step if isinstance(step, Reduction) else step.operands[-1] for step in products]
    nbytes = sum(each.layout.nbytes for each in passed if len(each.size) == 2)
    reading = costs.copy_seconds(nbytes, sweep.widest.device) / 2 if nbytes else 0.0
    python = PER_STEP * len(sweep.steps) * costs.bench.view_seconds()
    return min((sweep.rounds - 1) * (python + reading), MOST_FIXED * cost.seconds)


def _work(step: Step) -> float:
    if step.call.info.is_view or isinstance(step, Reshape):
        return 0.0
    if step.call.info.name in kinds.MATRIX_PRODUCTS:
        arithmetic = flops("mm", [each.size for each in step.operands], step.size)
        return step.layout.nbytes + arithmetic / FLOPS_PER_BYTE
    return max(each.layout.nbytes for each in (step, *step.operands) if isinstance(each, Step))
