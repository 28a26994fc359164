"""Addition that can be undone bit for bit.

A stream's elements are whole multiples of one power of two, its grid. They are held in float64,
which adds such numbers exactly up to 2**53 grid steps, and which carries NaN and infinity as it
should. When a stream outgrows its grid or shrinks too far, it gets a new one. That loses bits, so
the stream from before is then kept. So it is where no one grid suits all the elements; those are
added in floating point.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.nn import fused

BITS = 42
"""A new grid is so many bits below the largest element. float32 has 24."""
FEWEST, MOST = 32, 52
COARSE_BITS, COARSE_SHARE = 16, 1e-3
"""A grid does not suit if it leaves so few bits to such a share of the elements."""


class Stream(NamedTuple):
    data: Tensor
    grid: float
    dtype: torch.dtype
    """That in which branches see it."""
    is_finite: bool = True
    view: Tensor | None = None
    """In that dtype. On the way forward it is part of the graph."""


Part = Tensor | Stream


def value_of(part: Part) -> Tensor:
    if isinstance(part, Tensor):
        return part
    return part.data.to(part.dtype) if part.view is None else part.view


def detached(part: Part) -> Part:
    return part.detach() if isinstance(part, Tensor) else part._replace(view=None)


def for_subtraction(part: Part) -> Part:
    """A copy of what `subtract` would overwrite."""
    return part if isinstance(part, Tensor) else part._replace(data=part.data.clone())


def off_the_graph(part: Part) -> Part:
    """Unlike `detached`, it holds on to the view."""
    if isinstance(part, Stream) and part.view is not None:
        return part._replace(view=part.view.detach())
    return detached(part)


@torch.no_grad()
def error(found: Part, true: Part) -> float:
    """The largest difference over the largest magnitude, where the truth is finite."""
    if not (expected := true.data).numel():
        return 0.0
    gap = 0.0
    # In pieces, since this comes at the backward pass's peak.
    pieces = (torch.atleast_1d(each).chunk(8) for each in (found.data, expected))
    for one, other in zip(*pieces, strict=True):
        gaps = (one - other).abs_()
        if not math.isfinite(largest := gaps.max().item()):
            # A stream's sum with what is not finite is never taken back: the one before is kept.
            counts = (one if isinstance(found, Stream) else other).isfinite()
            largest = gaps.nan_to_num_(math.inf, math.inf).where(counts, 0).max().item()
        gap = max(gap, largest)
    if gap <= (found.grid / 2 if isinstance(found, Stream) else 0):
        return 0.0
    return gap / max(_largest(expected, expected)[0], 1e-30)


def add(part: Part, shift: Tensor) -> tuple[Part, bool]:
    """The sum, and whether `subtract` can undo it. Gradients pass straight through the rounding."""
    before, term = value_of(part), shift.detach()
    dtype = torch.promote_types(before.dtype, shift.dtype)
    same_grid = _on_the_same_grid(part, term, dtype) if isinstance(part, Stream) else None
    total = same_grid or _on_a_new_grid(part, term, dtype)
    if total is None:
        return before + shift, False
    carrier = _StraightThrough.apply(before, shift, [total.view])
    return total._replace(view=carrier), bool(same_grid) and dtype == before.dtype


def _on_the_same_grid(old: Stream, term: Tensor, dtype: torch.dtype) -> Stream | None:
    if fused.applies(old.data, term, dtype):
        data, view, top = fused.plus(old.data, term, old.grid)
    else:
        data = torch.empty_like(old.data)
        view, top = _plus(old.data, term, old.grid, 1, dtype, out=data), math.nan
    top, is_finite = (top, True) if 0 < top < math.inf else _largest(view, data)
    suits = old.grid * 2**FEWEST <= top <= old.grid * 2**MOST
    if not is_finite or not top:  # nothing is lost if it was just as void before
        is_same = torch.equal(_specials(old.data), _specials(data))
        suits = is_same and (suits or not (old.data + term).nan_to_num_(0, 0, 0).any())
    return Stream(data, old.grid, dtype, is_finite, view) if suits else None


def _on_a_new_grid(old: Part, term: Tensor, dtype: torch.dtype) -> Stream | None:
    sizes = (value_of(old).detach().to(torch.promote_types(dtype, torch.float32)) + term).abs_()
    top, is_finite = _largest(sizes, sizes)
    grid = 2.0 ** max(math.frexp(top)[1] - BITS, -1000)
    coarse, most = sizes < grid * 2**COARSE_BITS, COARSE_SHARE * sizes.numel()
    if coarse.count_nonzero() > most and sizes[coarse].count_nonzero() > most:
        return None
    del sizes, coarse
    data = old.data.to(torch.float64, copy=True).div_(grid).round_().mul_(grid)
    return Stream(data, grid, dtype, is_finite, _plus(data, term, grid, 1, dtype, out=data))


def subtract(stream: Stream, shift: Tensor) -> Stream:
    """In place."""
    term = shift.detach()
    # Where the shift is not finite, neither was the stream, and it stays as it is.
    term = term if stream.is_finite else term.nan_to_num(0, 0, 0)
    view = _plus(stream.data, term, stream.grid, -1, stream.dtype, out=stream.data)
    return stream._replace(view=view)


def _plus(
    data: Tensor, term: Tensor, grid: float, sign: int, dtype: torch.dtype, out: Tensor
) -> Tensor:
    """Writes the sum to `out`, and returns a copy in `dtype`."""
    if out is data and fused.applies(data, term, dtype):
        return fused.add_in_place(data, term, grid, sign)
    is_narrow = term.dtype != torch.float64 and 2.0**-100 < grid < 2.0**100
    # Scaling by a power of two is exact, so float32 rounds to the same points in half the time.
    steps = term.to(torch.float32 if is_narrow else torch.float64).mul(1 / grid).round_().double()
    torch.add(data, steps, alpha=sign * grid, out=out)
    del steps
    return out.to(dtype, copy=True)


def _largest(view: Tensor, data: Tensor) -> tuple[float, bool]:
    """The largest finite magnitude, and whether all are finite. `view` is quicker to read."""
    if not view.numel():
        return 0.0, True
    low, high = view.aminmax()
    top = torch.maximum(high, -low).item()
    if math.isfinite(top) and top:
        return top, True
    return data.nan_to_num(0, 0, 0).abs_().max().item(), bool(data.isfinite().all())


def _specials(data: Tensor) -> Tensor:
    return torch.where(data.isfinite(), 0, data).nan_to_num_(1, 2, 3)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, before: Tensor, shift: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient, None
