"""Invertible layers. Alone, each is an ordinary module."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memfit.nn import branches


class Coupling(nn.Module):
    """Changes the first half along `dim` by `f` of the second, and then the second by `g`."""

    def __init__(self, f: nn.Module, g: nn.Module, dim: int = 1) -> None:
        super().__init__()
        if not callable(f) or not callable(g) or isinstance(f, type) or isinstance(g, type):
            raise TypeError(f"The branches of {type(self).__name__} must be modules.")
        self.f, self.g, self.dim = f, g, dim

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self._through(x, kwargs, [])

    def forward_with_log_det(self, x: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Also the logarithm of the Jacobian's determinant, for each sample."""
        log_scales: list[Tensor] = []
        y = self._through(x, kwargs, log_scales)
        return y, sum(map(branches.per_sample_sum, log_scales), x.new_zeros(len(x)))

    def inverse(self, y: Tensor, **kwargs: Any) -> Tensor:
        y1, y2 = self._halves(y, kwargs)
        x2 = self.undo(y2, self._branch("g", y1, kwargs))
        return torch.cat([self.undo(y1, self._branch("f", x2, kwargs)), x2], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    @staticmethod
    def terms(result: Any, half: Tensor, name: str) -> tuple[Tensor, ...]:
        """A branch's result, checked: any log-scale, and then the shift."""
        raise NotImplementedError

    @staticmethod
    def change(half: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
        *log_scale, shift = terms
        return (half * log_scale[0].exp() if log_scale else half) + shift

    @staticmethod
    def undo(half: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
        *log_scale, shift = terms
        return (half - shift) / log_scale[0].exp() if log_scale else half - shift

    def _through(self, x: Tensor, kwargs: dict[str, Any], log_scales: list[Tensor]) -> Tensor:
        halves = list(self._halves(x, kwargs))
        for target, which in enumerate("fg"):
            terms = self._branch(which, halves[1 - target], kwargs)
            halves[target] = self.change(halves[target], terms)
            log_scales += terms[:-1]
        return torch.cat(halves, self.dim)

    def _halves(self, x: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        branches.check_keywords((self.f, self.g), kwargs)
        return branches.halves_of(x, self.dim, type(self).__name__)

    def _branch(self, which: str, half: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        branch = getattr(self, which)
        # A copy, since a branch may start with an op in place.
        result = branch(half.clone(), **branches.keywords_for(branch, kwargs))
        return self.terms(result, half, f"Branch {which} of {type(self).__name__}")


class AdditiveCoupling(Coupling):
    """`y1 = x1 + f(x2)` and `y2 = x2 + g(y1)`, on the halves along `dim`."""

    @staticmethod
    def terms(result: Any, half: Tensor, name: str) -> tuple[Tensor, ...]:
        return (branches.checked_shift(result, half, name),)


class AffineCoupling(Coupling):
    """`y1 = x1 * exp(s) + t` with `s, t = f(x2)`, and likewise `y2` by `g(y1)`."""

    @staticmethod
    def terms(result: Any, half: Tensor, name: str) -> tuple[Tensor, ...]:
        return branches.checked_pair(result, half, name)


class AffineAdapter(nn.Module):
    """Makes `(log_scale, shift)` from a branch that returns one tensor.

    If that is twice as long as the input along `dim`, its halves are the two. Otherwise it serves
    as both. The log-scale is squashed to within `limit`, which keeps the inverse well conditioned.
    """

    def __init__(self, branch: nn.Module, dim: int = 1, limit: float = 2.0) -> None:
        super().__init__()
        if not limit > 0:
            raise ValueError(f"limit={limit} must be above 0.")
        self.branch, self.dim, self.limit = branch, dim, limit

    def forward(self, x: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raw = shift = self.branch(x, **branches.keywords_for(self.branch, kwargs))
        if raw.shape[self.dim] == 2 * x.shape[self.dim]:
            raw, shift = raw.chunk(2, self.dim)
        return self.limit * torch.tanh(raw / self.limit), shift


class SpaceToChannel(nn.Module):
    """Downsamples `(N, C, H, W)` to `(N, C * factor**2, H / factor, W / factor)` losslessly."""

    def __init__(self, factor: int = 2) -> None:
        super().__init__()
        if not isinstance(factor, int) or factor < 1:
            raise ValueError(f"factor={factor!r} must be a whole number of at least 1.")
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4 or x.shape[2] % self.factor or x.shape[3] % self.factor:
            raise ValueError(
                "SpaceToChannel takes a batch of 2-D images whose sides are multiples of "
                f"{self.factor}, not of size {tuple(x.shape[2:])}."
            )
        return F.pixel_unshuffle(x, self.factor)

    def forward_with_log_det(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self(x), x.new_zeros(len(x))

    def inverse(self, y: Tensor) -> Tensor:
        return F.pixel_shuffle(y, self.factor)

    def extra_repr(self) -> str:
        return f"factor={self.factor}"
