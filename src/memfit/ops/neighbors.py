"""Which rows of an image an op reads for one row of its result.

Such an op can't be cut along the rows as `cuts.py` has it, but it can run on bands that overlap.
A 3x3 convolution with stride 2 and padding 1 has `ReceptiveField(stride=2, before=1, extent=3)`:
row 5 of its result reads the rows 9, 10 and 11.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from memfit.ops.cuts import Shape

ROWS = 2
"""Their dimension in what a convolution takes."""
_BLUR = {"nearest": 0, "nearest_exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}
"""How many rows to each side an upsampling reads."""


class ReceptiveField(NamedTuple):
    """Output row `o` reads the input rows from `(o * stride - before) / scale` on, `extent` long.

    With a scale, the input is thought of as having each row so many times.
    """

    stride: int = 1
    before: int = 0
    extent: int = 1
    scale: int = 1

    def margins(self, top: int, bottom: int, rows: int, result_rows: int) -> tuple[int, int]:
        """How many rows of the result are invalid, if so many of the input's are."""
        last = ((rows - bottom) * self.scale + self.before - self.extent) // self.stride
        first = -(-(top * self.scale + self.before) // self.stride)
        return max(first, 0), max(result_rows - 1 - last, 0)


def receptive_field(
    name: str, named: dict[str, Any], shapes: list[Shape], result: Shape
) -> ReceptiveField | None:
    """For an op of an exported graph. None unless it is known to mix neighbouring rows alone."""
    match, shape = re.fullmatch(r"(_?[a-z_]+?)([123])d|pad", name), shapes[0]
    if not match or len(shape) <= ROWS or 0 in shape:
        return None
    if match[2] and len(shape) != ROWS + int(match[2]):
        return None

    def first(argument: str, default: int = 1) -> Any:
        given = named.get(argument) or default
        return given[0] if isinstance(given, list | tuple) else given

    kind = match[1] or "pad"
    if kind in ("conv", "conv_transpose", "max_pool", "avg_pool"):
        size = shapes[1][ROWS] if "conv" in kind else first("kernel_size")
        extent, padding = first("dilation") * (size - 1) + 1, first("padding", 0)
        padding = {"valid": 0, "same": (extent - 1) // 2}.get(padding, padding)
        if kind == "conv_transpose":
            return ReceptiveField(1, extent - 1 - padding, extent, first("stride"))
        return ReceptiveField(first("stride", size), padding, extent)
    if kind == "pad" and named["mode"] != "circular":
        above, below = [*named["pad"], *[0] * 6][2 * (len(shape) - 1 - ROWS) :][:2]
        # A reflection brings rows from further in.
        return (
            ReceptiveField(1, above + 2 * below, 2 * (above + below) + 1)
            if min(above, below) >= 0
            else None
        )
    blur = _BLUR.get(kind.partition("upsample_")[2])
    if blur is None or "scale_factors" not in named or named.get("align_corners"):
        return None
    scales = [new / old for new, old in zip(result[ROWS:], shape[ROWS:], strict=True)]
    # Only a power of two puts rows in the same places, whichever row a band starts at.
    if any(math.log2(scale) % 1 or scale < 1 for scale in scales):
        return None
    if list(named["scale_factors"] or scales) != scales:
        return None
    scale = int(scales[0])
    return ReceptiveField(1, blur * scale, 2 * blur * scale + 1, scale)
