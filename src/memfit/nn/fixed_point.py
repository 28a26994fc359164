"""Addition that can be undone bit for bit.

In floating point `(x + s) - s` is not `x`, and over many blocks the error grows. So the halves of
additive couplings are carried in fixed point: their elements are whole multiples of one power of
two, the *grid*, and each shift is rounded to the grid before it is added. With a grid of 1/4:

    add         1.25 + 0.6   ->   1.25 + 0.5 = 1.75
    subtract    1.75 - 0.6   ->   1.75 - 0.5 = 1.25

The numbers are stored in float64, which adds them exactly up to 2**53 grid steps, and carries NaN
and infinity as it should. A tensor that outgrows its grid or shrinks too far gets a new one. That
loses bits, so `add` tells its caller to keep the input. It does the same where no one grid suits
all the elements, and then adds in floating point.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.nn import fused

BITS = 42
"""A new grid is so many bits below the largest element. float32 has 24."""
FEWEST_BITS, MOST_BITS = 32, 52
"""A grid is replaced once it is fewer or more bits than this below the largest element."""
COARSE_BITS, COARSE_SHARE = 16, 1e-3
"""A grid does not suit if it leaves so few bits to such a share of the elements."""


class FixedPoint(NamedTuple):
    data: Tensor
    grid: float
    dtype: torch.dtype
    """The dtype in which branches see it."""
    is_finite: bool = True
    view: Tensor | None = None
    """A copy in that dtype. In the forward pass it is part of the autograd graph."""


Activation = Tensor | FixedPoint


def value_of(part: Activation) -> Tensor:
    if isinstance(part, Tensor):
        return part
    return part.data.to(part.dtype) if part.view is None else part.view


def detached(part: Activation) -> Activation:
    return part.detach() if isinstance(part, Tensor) else part._replace(view=None)


def for_subtraction(part: Activation) -> Activation:
    """A copy of what `subtract` would overwrite."""
    return part if isinstance(part, Tensor) else part._replace(data=part.data.clone())


def detached_with_view(part: Activation) -> Activation:
    """Unlike `detached`, it holds on to the view."""
    if isinstance(part, FixedPoint) and part.view is not None:
        return part._replace(view=part.view.detach())
    return detached(part)


@torch.no_grad()
def error(found: Activation, true: Activation) -> float:
    """The largest difference over the largest magnitude, where the truth is finite."""
    if not (expected := true.data).numel():
        return 0.0
    gap = 0.0
    # In pieces, since this comes at the backward pass's peak.
    pieces = (torch.atleast_1d(each).chunk(8) for each in (found.data, expected))
    for one, other in zip(*pieces, strict=True):
        gaps = (one - other).abs_()
        if not math.isfinite(largest := gaps.max().item()):
            # A fixed-point sum that turns non-finite is never undone: its input is kept instead.
            counts = (one if isinstance(found, FixedPoint) else other).isfinite()
            largest = gaps.nan_to_num_(math.inf, math.inf).where(counts, 0).max().item()
        gap = max(gap, largest)
    if gap <= (found.grid / 2 if isinstance(found, FixedPoint) else 0):
        return 0.0
    return gap / max(_largest(expected, expected)[0], 1e-30)


def add(part: Activation, shift: Tensor) -> tuple[Activation, bool]:
    """The sum, and whether `subtract` can undo it. Gradients pass straight through the rounding."""
    before, term = value_of(part), shift.detach()
    dtype = torch.promote_types(before.dtype, shift.dtype)
    same_grid = _on_the_same_grid(part, term, dtype) if isinstance(part, FixedPoint) else None
    total = same_grid or _on_a_new_grid(part, term, dtype)
    if total is None:
        return before + shift, False
    carrier = _StraightThrough.apply(before, shift, [total.view])
    return total._replace(view=carrier), bool(same_grid) and dtype == before.dtype


def _on_the_same_grid(old: FixedPoint, term: Tensor, dtype: torch.dtype) -> FixedPoint | None:
    if fused.applies(old.data, term, dtype):
        data, view, top = fused.plus(old.data, term, old.grid)
    else:
        data = torch.empty_like(old.data)
        view, top = _plus(old.data, term, old.grid, 1, dtype, out=data), math.nan
    top, is_finite = (top, True) if 0 < top < math.inf else _largest(view, data)
    suits = old.grid * 2**FEWEST_BITS <= top <= old.grid * 2**MOST_BITS
    if not is_finite or not top:  # nothing is lost if those NaNs, infs or zeros were there before
        is_same = torch.equal(_specials(old.data), _specials(data))
        suits = is_same and (suits or not (old.data + term).nan_to_num_(0, 0, 0).any())
    return FixedPoint(data, old.grid, dtype, is_finite, view) if suits else None


def _on_a_new_grid(old: Activation, term: Tensor, dtype: torch.dtype) -> FixedPoint | None:
    sizes = (value_of(old).detach().to(torch.promote_types(dtype, torch.float32)) + term).abs_()
    top, is_finite = _largest(sizes, sizes)
    grid = 2.0 ** max(math.frexp(top)[1] - BITS, -1000)
    coarse, most = sizes < grid * 2**COARSE_BITS, COARSE_SHARE * sizes.numel()
    if coarse.count_nonzero() > most and sizes[coarse].count_nonzero() > most:
        return None
    del sizes, coarse
    data = old.data.to(torch.float64, copy=True).div_(grid).round_().mul_(grid)
    return FixedPoint(data, grid, dtype, is_finite, _plus(data, term, grid, 1, dtype, out=data))


def subtract(total: FixedPoint, shift: Tensor) -> FixedPoint:
    """In place."""
    term = shift.detach()
    # Where the shift is not finite, neither was the input, and it stays as it is.
    term = term if total.is_finite else term.nan_to_num(0, 0, 0)
    view = _plus(total.data, term, total.grid, -1, total.dtype, out=total.data)
    return total._replace(view=view)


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
    """0 where it is finite, and 1, 2 and 3 for NaN, inf and -inf, so that they can be compared."""
    return torch.where(data.isfinite(), 0, data).nan_to_num_(1, 2, 3)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, before: Tensor, shift: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient, None
