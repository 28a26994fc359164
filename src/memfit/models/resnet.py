"""ResNet for 32x32 images, after He et al., "Identity Mappings in Deep Residual Networks"."""

from __future__ import annotations

from torch import Tensor, nn

from memfit.models.parts import check_counts, classifier, initialize, residual_branch, shortcut

_WIDTHS = 16, 32, 64


class CifarResNet(nn.Module):
    """Three stages of equal depth.

    Args:
        depth: 2 plus a multiple of 6, such as 32 or 110; with bottlenecks, of 9.
        bottleneck: By default only at depth 164 and 1001, as published.
    """

    def __init__(
        self,
        depth: int = 32,
        *,
        num_classes: int = 10,
        in_channels: int = 3,
        bottleneck: bool | None = None,
    ) -> None:
        super().__init__()
        bottleneck = depth in (164, 1001) if bottleneck is None else bottleneck
        step = 9 if bottleneck else 6
        units, rest = divmod(depth - 2, step)
        if rest or units < 1:
            raise ValueError(
                f"depth={depth} does not fill three equal stages. It must be 2 plus a multiple of "
                f"{step}, such as {2 + step * max(units, 1)}."
            )
        check_counts(num_classes, in_channels)
        width = _WIDTHS[0]
        layers: list[nn.Module] = [nn.Conv2d(in_channels, width, 3, padding=1, bias=False)]
        for stage, narrow in enumerate(_WIDTHS):
            for place in range(units):
                before, width = width, 4 * narrow if bottleneck else narrow
                layers.append(_Unit(before, width, 2 if stage and not place else 1, bottleneck))
        self.features = nn.Sequential(*layers)
        self.classifier = classifier(width, num_classes)
        initialize(self)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images))
        return logits


class _Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.branch = residual_branch(inputs, outputs, stride, bottleneck)
        self.shortcut = shortcut(inputs, outputs, stride, bottleneck)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.shortcut(x) + self.branch(x)
        return result
