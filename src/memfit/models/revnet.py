"""RevNet, after Gomez et al., "The Reversible Residual Network" (2017), for 32x32 images."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from memfit.models.parts import check_counts, classifier, initialize, residual_branch, shortcut
from memfit.nn import AdditiveCoupling, ReversibleSequential

_STEM = 32
_SHAPES = {38: (3, (32, 64, 112)), 110: (9, (32, 64, 128)), 164: (9, (128, 256, 512))}
"""By depth, the units in each stage and the stages' channels. The deepest has bottlenecks."""


class RevNet(nn.Module):
    """Only the unit that starts a narrower or wider stage stores activations.

    Args:
        depth: 38, 110 or 164.
        exact: As for `memfit.nn.ReversibleSequential`.
    """

    def __init__(
        self, depth: int = 38, *, num_classes: int = 10, in_channels: int = 3, exact: bool = True
    ) -> None:
        super().__init__()
        if depth not in _SHAPES:
            raise ValueError(f"depth={depth} is none of RevNet's: 38, 110 and 164.")
        check_counts(num_classes, in_channels)
        (units, widths), bottleneck = _SHAPES[depth], depth == 164
        layers: list[nn.Module] = [nn.Conv2d(in_channels, _STEM, 3, padding=1, bias=False)]
        for stage, (before, width) in enumerate(zip((_STEM, *widths), widths, strict=False)):
            half = width // 2
            if before != width:
                layers.append(_Transition(before // 2, half, 2 if stage else 1, bottleneck))
            branch = partial(residual_branch, half, half, 1, bottleneck)
            couplings = (
                AdditiveCoupling(branch(), branch()) for _ in range(units - (before != width))
            )
            layers.append(ReversibleSequential(*couplings, exact=exact))
        self.features = nn.Sequential(*layers)
        self.classifier = classifier(widths[-1], num_classes)
        initialize(self)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images))
        return logits


class _Transition(nn.Module):
    """A coupling that pools and widens its halves, and so has no inverse."""

    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.f = residual_branch(inputs, outputs, stride, bottleneck)
        self.g = residual_branch(outputs, outputs, 1, bottleneck)
        self.first, self.second = (shortcut(inputs, outputs, stride, bottleneck) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x1, x2 = x.chunk(2, 1)
        y1 = self.first(x1) + self.f(x2)
        return torch.cat([y1, self.second(x2) + self.g(y1)], 1)
