"""What the image models share. Their units normalize and activate before each convolution."""

from __future__ import annotations

from torch import nn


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


def shortcut(inputs: int, outputs: int, stride: int, bottleneck: bool) -> nn.Module:
    """As published, only networks with bottlenecks spend weights on it."""
    if (inputs, stride) == (outputs, 1):
        return nn.Identity()
    if bottleneck:
        return nn.Conv2d(inputs, outputs, 1, stride, bias=False)
    zeros = nn.ZeroPad3d((0, 0, 0, 0, 0, outputs - inputs))
    return nn.Sequential(nn.AvgPool2d(stride, ceil_mode=True), zeros)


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
