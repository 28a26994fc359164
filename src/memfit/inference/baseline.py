"""What the model takes under `no_grad`, without running it.

Its Python holds some tensors past their last use, which no graph shows. So it runs once more on
fake tensors, while their storages are counted.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from memfit.device.counter import StorageCounter
from memfit.inference.capture import Capture
from memfit.inference.costs import CostModel
from memfit.inference.lifetimes import Lifetimes
from memfit.inference.program import Program
from memfit.ops import op_info


class OpMemory(NamedTuple):
    op: str
    activations: int
    workspace: int


def plain_memory(
    capture: Capture,
    program: Program,
    costs: CostModel,
) -> list[OpMemory]:
    workspaces: dict[Hashable, float] = {}
    for op in filter(lambda op: op.reads, program.ops):
        shapes = program.shape(op.reads[0]), program.shape(op.results[0])
        # Of several ops with the same shapes the least, since a share must hold.
        key = _key(op.name, *shapes)
        workspaces[key] = min(costs.plain_workspace(op), workspaces.get(key, math.inf))
    workspaces[None] = 0
    levels = []

    def note(func: Any, given: list[Tensor], made: list[Tensor]) -> None:
        name = op_info(func).name
        key = _key(name, tuple(given[0].shape), tuple(made[0].shape)) if given and made else None
        levels.append(OpMemory(name, counter.live, int(workspaces.get(key, 0))))

    counter = StorageCounter({layout.device for layout in program.layouts if layout}, note)
    try:
        capture.run_on_fakes(program.layouts[program.weights : program.inputs], counter)
    except Exception:  # sizes depend on the data, or the model knows only of export's fakes
        lifetimes = Lifetimes(program.ops, program.outputs)
        during = lifetimes.levels(np.array([program.nbytes(v) for v in lifetimes.values]))[0]
        pairs = zip(program.ops, during, strict=True)
        return [
            OpMemory(op.name, int(level), int(costs.plain_workspace(op))) for op, level in pairs
        ]
    return levels


def _key(op: str, read: tuple[int, ...], made: tuple[int, ...]) -> Hashable:
    """The counter sees inside other ops, so only these have a workspace that it misses."""
    family = re.search("conv|fused|scaled_dot_product", op)
    return family and (family[0], read, made)
