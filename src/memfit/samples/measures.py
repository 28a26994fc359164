"""From one parameter's shares to the quantities, a slice of the samples at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from memfit.samples import outers
from memfit.samples.shares import Shares


def measure(
    shares: Shares, wanted: frozenset[str], scale: float, places: list[int] | None
) -> dict[str, Tensor]:
    """A sample's own gradient is `scale` times its share. "squares" has the squared norms."""
    if wanted <= {"norm"}:
        return {"squares": squared_norms(shares, places).mul_(scale**2)} if wanted else {}
    count = shares.batch.count if places is None else len(places)
    results = blanks(shares, wanted - {"grad"}, count)
    if "grad" in wanted:
        results["grad"] = torch.empty(
            count, *shares.shape, dtype=shares.dtype, device=shares.device
        )
    moments = _Moments(results)
    extra = shares.nbytes * (
        0 if wanted <= {"grad", "norm"} else 2 * max(4 // shares.dtype.itemsize, 1)
    )
    for part, pick in shares.batch.slices(shares.bytes_each() + extra, shares.device, places):
        if wanted == {"grad"}:
            shares.write(pick, scale, results["grad"][part])
            continue
        piece = shares.of(pick)
        if "grad" in wanted:
            torch.mul(piece, scale, out=results["grad"][part])
        if "norm" in wanted:
            results["squares"][part] = _squares(piece) * scale**2
        moments.add(piece)
        del piece
    for name in wanted & {"second_moment", "variance"}:
        results[name] = results[name].mul_(scale**2 / max(count, 1)).to(shares.dtype.to_real())
    return results


def blanks(like: Tensor | Shares, wanted: frozenset[str], count: int) -> dict[str, Tensor]:
    """The results for a gradient of zero."""
    wide = torch.promote_types(like.dtype.to_real(), torch.float32)
    forms = {
        "grad": ("grad", (count, *like.shape), like.dtype),
        "norm": ("squares", (count,), wide),
        "second_moment": ("second_moment", like.shape, wide),
        "variance": ("variance", like.shape, wide),
    }
    return {
        key: torch.zeros(shape, dtype=dtype, device=like.device)
        for key, shape, dtype in map(forms.__getitem__, wanted)
    }


def squared_norms(
    shares: Shares, places: list[int] | None = None, is_bound: bool = False
) -> Tensor:
    """To clip by, they must be a bound: see `outers.squared_norms`."""
    batch = shares.batch
    count = batch.count if places is None else len(places)
    total = blanks(shares, frozenset(["norm"]), count)["squares"]
    for each in shares.parts():
        found, nbytes = each.outers(), each.bytes_each()
        if found and _prefers_gram(found, each):
            for part, pick in batch.slices(outers.gram_bytes(found), shares.device, places):
                total[part] += outers.squared_norms(found, pick, is_bound)
        else:
            for part, pick in batch.slices(nbytes, shares.device, places):
                total[part] += _squares(each.of(pick))
    return total


def _prefers_gram(found: list[outers.Outer], shares: Shares) -> bool:
    is_quicker = outers.gram_is_quicker(found)
    gram, whole = outers.gram_bytes(found), shares.bytes_each()
    return is_quicker if shares.batch.fits(gram if is_quicker else whole) else gram < whole


def _squares(piece: Tensor) -> Tensor:
    wide = torch.promote_types(piece.dtype, torch.float32)
    dims = list(range(1, piece.dim() + 1))
    norms: Tensor = torch.linalg.vector_norm(piece[..., None], dim=dims, dtype=wide)
    return norms.square_()


class _Moments:
    """Adds up squares. Those for the variance are about a running mean, so that none cancel."""

    def __init__(self, results: dict[str, Tensor]) -> None:
        self._second, self._spread = results.get("second_moment"), results.get("variance")
        self._count = 0
        self._mean: Tensor | None = None

    def add(self, piece: Tensor) -> None:
        if self._second is None and self._spread is None:
            return
        piece = outers.widened(piece)
        if self._second is not None:
            self._second += _sum_of_squares(piece)
        if self._spread is None:
            return
        mean, total = piece.mean(0), self._count + len(piece)
        if len(piece) > 1:
            self._spread += _sum_of_squares(piece - mean)
        if self._mean is None:
            self._mean = mean
        else:
            shift = mean.sub_(self._mean)
            self._mean.add_(shift, alpha=len(piece) / total)
            size = shift.abs() if shift.is_complex() else shift
            self._spread.addcmul_(size, size, value=self._count * len(piece) / total)
        self._count = total


def _sum_of_squares(piece: Tensor) -> Tensor:
    return (piece.abs() if piece.is_complex() else piece).square().sum(0)
