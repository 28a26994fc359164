"""What the image models share. Their units normalize and activate before each convolution."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution]


def residual_branch(inputs: int, outputs: int, stride: int, bottleneck: bool) -> nn.Sequential:
    if not bottleneck:
        return nn.Sequential(*unit(inputs, outputs, 3, stride), *unit(outputs, outputs, 3))
    narrow = outputs // 4
    return nn.Sequential(
        *unit(inputs, narrow, 1), *unit(narrow, narrow, 3, stride), *unit(narrow, outputs, 1)
    )


def widened(x: Tensor, stride: int, width: int) -> Tensor:
    """A shortcut with no weights: pooled, and with zeros for the new channels."""
    pooled = F.avg_pool2d(x, stride, ceil_mode=True) if stride > 1 else x
    return F.pad(pooled, (0, 0, 0, 0, 0, width - x.shape[1])) if width > x.shape[1] else pooled


def classifier(width: int, classes: int) -> nn.Sequential:
    pooling = nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*pooling, nn.Linear(width, classes))


def initialize(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def check_counts(num_classes: int, in_channels: int) -> None:
    if min(num_classes, in_channels) < 1:
        raise ValueError("num_classes and in_channels must be at least 1.")
