"""Applies the corrections of `counts` in the backward pass.

A gradient that has owners is multiplied by their factors. That of a total is one for all samples,
so its correction is carried from node to node, down to where the total was added up:

    total / count    # its gradient goes on as it is, with the correction beside it
    losses.sum()     # row `i` of the gradient for `losses` is multiplied by factor `i`
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from memfit import _torch
from memfit.ownership.owners import NOBODY
from memfit.samples.backward import is_nonzero
from memfit.samples.errors import COUNT_ADVICE, SampleError

Gradients = tuple[Tensor | None, ...]


@dataclass
class Rescaling:
    """Of one node. The dictionaries go by the place of its result."""

    corrections: dict[int, Tensor] = field(default_factory=dict)
    """From the forward pass."""
    arrivals: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """Gradients with their corrections, in whose place autograd has got zeros."""
    carried: Tensor | None = None
    """While the node runs: the correction that its own results need."""

    def enter(self, gradients: Gradients, owners: list[Tensor | None]) -> Gradients:
        """`owners` has None for a total."""
        found, carried = list(gradients), []
        for place, gradient in enumerate(gradients):
            if gradient is None:
                continue
            gradient, correction = _gathered(gradient, self.arrivals.pop(place, []))
            if (own := self.corrections.get(place)) is not None:
                correction = own if correction is None else correction * own.to(correction.device)
            if correction is not None and (numbers := owners[place]) is not None:
                gradient, correction = corrected(gradient, numbers, correction), None
            found[place] = gradient
            if len(gradients) == 1 or is_nonzero(gradient):
                carried.append(correction)
        self.carried = _only(carried)
        return tuple(found)


def corrected(gradient: Tensor, owners: Tensor, correction: Tensor) -> Tensor:
    owners = owners.to(gradient.device)
    factors = correction.to(gradient.device)[owners].masked_fill_(owners == NOBODY, 1)
    scaled = torch.mul(gradient, factors, out=torch.empty_like(gradient))
    return scaled.masked_fill_(factors == 0, 0)  # a count of 0 has made it infinite


def _gathered(plain: Tensor, arrivals: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor | None]:
    """A gradient and a correction whose product is the sum of those of a total's uses."""
    if not arrivals:
        return plain, None
    if len(arrivals) > 1 or is_nonzero(plain):
        if plain.numel() == 1:
            terms = [(x.flatten() * c.to(x.device)).where(c != 0, 0) for x, c in arrivals]
            return torch.ones_like(plain), sum(terms, plain.flatten())
        if is_nonzero(plain):
            raise _differing()
    return sum((x for x, _ in arrivals), plain), _only([c for _, c in arrivals])


def _only(corrections: list[Tensor | None]) -> Tensor | None:
    known = [each for each in corrections if each is not None]
    if not known:
        return None
    if len(known) < len(corrections) or not all(torch.equal(known[0], x) for x in known[1:]):
        raise _differing()
    return known[0]


def _differing() -> SampleError:
    return SampleError(
        f"{_torch.running_node().name()} gives several sums over the batch, which are divided by "
        f"different counts. {COUNT_ADVICE}"
    )
