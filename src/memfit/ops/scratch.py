"""Made-up inputs for measuring a kernel, whose real ones have been dropped by then.

Most kernels take the same memory whatever the data. A few do not, and for those the inputs must be
as demanding as real ones can be:

    x[mask]          # turns the mask into 8 bytes for each dimension of each True
    x.prod(1)        # its backward takes a far larger route once x has a zero

How many elements a mask selects is told from shapes, since counting them would make the host wait.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from memfit.device import HOST
from memfit.layout import Layout
from memfit.ops.kinds import MASK_DTYPES

Size = tuple[int, ...]
UPLOADED_NOISE = 127
"""Elements. They fit the allocator's smallest block."""
_ACCEPTS_ZEROS = re.compile(
    r"(to_)?copy|clone|cat|stack|where|masked_fill|fill|zero|tri[lu]|repeat|roll|flip|constant_pad_nd"
    r"|sum|mean|a?m(ax|in)|arg(max|min)|any|all|sort|topk|cumsum|eq|ne|[lg][te]|(logical|bitwise)_\w+"
    r"|add|r?sub|mul|neg|abs|clamp\w*|m(ax|in)imum|local_scalar_dense|nonzero|masked_select"
    r"|index(_select|_add|_fill|_put|_put_impl)?|gather|take|scatter(_add)?|embedding"
    r"|tiled|(adaptive_)?max_pool\w+|nll_loss\w*|native_dropout\w*|cudnn_batch_norm|scaled_dot_product\w+"
)
_ACCEPTS_ANY_FLOAT = re.compile(
    rf"{_ACCEPTS_ZEROS.pattern}|b?mm|addmm|baddbmm|(log_|safe_)?softmax\w*|logsumexp|div|pow|exp|log"
    r"|tanh\w*|sigmoid\w*|silu\w*|gelu\w*|relu|threshold\w*|mse_loss\w*|slice\w*|select\w*"
    r"|log_sigmoid\w*|binary_cross_entropy_with_logits|linalg_vector_norm|var|std"
)


class Contents(NamedTuple):
    """What scratch tensors hold, apart from zeros for integers and noise for the rest."""

    trues: int | None = None
    """In each mask."""
    has_zero: bool = False
    is_constant: bool = False
    has_pivots: bool = False
    """LAPACK counts rows from one."""
    takes_any_float: bool = False
    """Whether real data from elsewhere will do. `multinomial`, for one, asserts on its input."""

    def applies_to(self, layout: Layout) -> bool:
        if layout.dtype in MASK_DTYPES:
            return self.trues is not None
        if is_floating(layout):
            return self.has_zero or self.is_constant
        return self.has_pivots and layout.dtype == torch.int32

    def fill(self, tensor: Tensor) -> None:
        if not tensor.numel() or not self.applies_to(Layout.of(tensor)):
            return
        # An expanded tensor can be written to only where its elements are distinct.
        distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
        if self.trues is not None:
            mask = tensor.new_zeros(distinct.numel())
            mask[: self.trues * distinct.numel() // tensor.numel()] = 1
            distinct.copy_(mask.view(distinct.shape))
        elif self.has_zero:
            distinct[(0,) * distinct.dim()] = 0
        else:
            distinct.fill_(1)


def contents_to_try(
    name: str, read: Sequence[Layout], inputs: Sequence[Size | None], results: Sequence[Size]
) -> list[Contents]:
    """For an op or its backward node, which reads these layouts. The first that it takes counts.

    `inputs` and `results` are those of the forward op, as far as they are known.
    """
    name = name.strip("_")
    takes_any_float = bool(_ACCEPTS_ANY_FLOAT.fullmatch(name))
    if name in ("prod", "cumprod"):
        return [Contents(has_zero=True)]
    if name.startswith("unique"):  # the smaller its result, the more of its peak is workspace
        return [Contents(is_constant=True)]
    if name.startswith(("linalg_", "lu_")):
        return [Contents(has_pivots=True)]
    masks = [layout.size for layout in read if layout.dtype in MASK_DTYPES]
    counts = _true_counts(name, masks[-1], inputs, results) if masks and results else []
    if not counts:
        return [Contents(takes_any_float=takes_any_float)]
    return [Contents(count, takes_any_float=takes_any_float) for count in counts]


def is_surely_accepted(name: str, made_up: Sequence[Layout]) -> bool:
    """Whether an op or its node is known to take these inputs, so that there is no need to try.

    A float between 0 and 1 suits every kernel that asserts. But whole numbers may be counts,
    offsets or divisors, which have to agree with something else.
    """
    if all(is_floating(layout) for layout in made_up):
        return True
    return bool(_ACCEPTS_ZEROS.fullmatch(name.strip("_")))


def is_floating(layout: Layout) -> bool:
    return layout.dtype.is_floating_point or layout.dtype.is_complex


def _true_counts(
    name: str, mask: Size, inputs: Sequence[Size | None], results: Sequence[Size]
) -> list[int]:
    everything, result = math.prod(mask), math.prod(results[0])
    if name in ("index", "nonzero"):
        return sorted({length for length in results[0] if length <= everything})
    if name in ("index_put", "index_put_impl"):
        # Values that are broadcast suit any mask, and the next call's may be fuller.
        lengths = {everything, *(length for size in inputs for length in size or ())}
        return sorted((length for length in lengths if length <= everything), reverse=True)
    # These two never get too many, since an accelerator would not survive the error.
    if name == "masked_select" and inputs[0] is not None:
        return [everything * result // max(math.prod(np.broadcast_shapes(inputs[0], mask)), 1)]
    if name == "masked_scatter" and inputs[-1] is not None:
        return [min(everything * math.prod(inputs[-1]) // max(result, 1), everything)]
    return [everything] if name == "masked_fill" else []


def scratch_storage(layout: Layout, nbytes: int) -> UntypedStorage:
    """Zero is a valid index, and nearly every function takes numbers between 0 and 1.

    Those vary, because a kernel that compares is faster on equal elements than on real ones.
    """
    count = -(-nbytes // layout.dtype.itemsize)
    if not is_floating(layout):
        return torch.zeros(count, dtype=layout.dtype, device=layout.device).untyped_storage()
    scratch = torch.empty(count, dtype=layout.dtype, device=layout.device)
    noise = _noise()
    if layout.device != HOST:
        # A copy from the host would first be expanded to its full size there.
        noise = noise[:UPLOADED_NOISE].to(layout.device)
    rows, rest = divmod(count, len(noise))
    scratch[rest:].view(rows, len(noise)).copy_(noise)
    scratch[:rest].copy_(noise[:rest])
    return scratch.untyped_storage()


@cache
def _noise() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(0.1, 0.9, 30_011).astype(np.float32))
