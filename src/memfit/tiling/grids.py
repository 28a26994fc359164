"""Giving a deferred value the same bits in each sweep, where a program can tell the difference.

A product rounds differently for 16 rows than for 17, and each sweep cuts the tiles that suit its
own results. That is mere rounding, unless a value is compared with an element of itself:

    top = logits.amax(-1)       the forward sweep
    logits == top               amax's backward, in other tiles, may then find no maximum at all

So in a sweep that hands out elements or compares them, each step that rounds has a *grid*. It is
computed only in the cells of that, which follow from its own layout, and tiles are cut from cells.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from memfit.ops import kinds
from memfit.ops.cuts import family_of
from memfit.tiling.boxes import Box, tiles_of
from memfit.tiling.expressions import Cut, Reduction, Step, walk

_BLENDS = kinds.names("sum mean prod var std var_mean logsumexp nll_loss_forward argmax argmin")
"""Their results are no elements of the operand, or none that a program would look for again."""
_JUMPS = kinds.names(
    "sign sgn heaviside floor ceil round trunc frac fmod remainder threshold threshold_backward "
    "leaky_relu_backward hardtanh_backward"
)
"""The last bit of an operand can change all of their result, as it can that of a comparison."""
_EXACT = kinds.POINTWISE_COPIES | kinds.names("t transpose permute neg abs relu mul")


class Grid:
    def __init__(self, step: Step, share: float) -> None:
        cells = tiles_of(step.layout, step.cuttable, share)
        self._cells = set(cells)
        self._cuts = [
            sorted({cell[dim] for cell in cells}, key=_start) for dim in range(len(step.size))
        ]

    def cells_under(self, box: Box) -> list[Box]:
        if box in self._cells:
            return [box]
        parts = []
        for cuts, wanted in zip(self._cuts, box, strict=True):
            first = bisect.bisect_right(cuts, wanted.start, key=_start) - 1
            parts.append(cuts[first : bisect.bisect_left(cuts, wanted.stop, key=_start)])
        return list(itertools.product(*parts))


def steps_with_grids(roots: Sequence[Step]) -> list[Step]:
    """Of all that these results are made from."""
    steps = [each for each in walk(*roots) if isinstance(each, Step)]
    if not any(_is_product(step) for step in steps):
        return []  # such a sweep keeps its bits in any tiles
    seen = [operand for step in steps if _compares(step) for operand in step.operands]
    for root in roots:
        if _hands_out_elements(root):
            is_smaller = any(root.numel < each.numel for each in _steps_among(root))
            seen += root.operands if is_smaller else [root]
    return [each for each in walk(*seen) if isinstance(each, Cut) and _rounds(each)]


def _compares(step: Step) -> bool:
    if step.call.info.base_name in _JUMPS:
        return True
    reads_floats = any(each.layout.dtype.is_floating_point for each in _steps_among(step))
    is_test = not step.layout.dtype.is_floating_point and family_of(step.call.info) not in _BLENDS
    return reads_floats and is_test


def _hands_out_elements(root: Step) -> bool:
    if isinstance(root, Reduction) or family_of(root.call.info) in _BLENDS:
        return False
    return not (_is_product(root) and _steps_among(root))


def _rounds(step: Step) -> bool:
    return step.layout.dtype.is_floating_point and step.call.info.base_name not in _EXACT


def _is_product(step: Step) -> bool:
    return step.call.info.name in kinds.MATRIX_PRODUCTS


def _steps_among(step: Step) -> list[Step]:
    return [operand for operand in step.operands if isinstance(operand, Step)]


def _start(part: range) -> int:
    return part.start
