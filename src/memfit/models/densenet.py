"""DenseNet, after Huang et al., "Densely Connected Convolutional Networks" (2017).

It is written the plain way, so its activations grow with the square of its depth.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from memfit.models.parts import initialize, unit


class DenseNet(nn.Module):
    """The defaults give DenseNet-BC with 100 layers, for 32x32 images.

    Args:
        depth: The number of layers, shared evenly among three blocks.
        block_sizes: In place of `depth`, the number of dense layers in each block.
        growth_rate: The channels that each dense layer adds.
        bottleneck: Whether a dense layer first narrows its input to four times the growth rate.
        compression: The share of the channels that go on from one block to the next.
        dropout: The rate after each convolution of a dense layer.
        small_inputs: False starts with the strided stem that is used on ImageNet.
    """

    def __init__(
        self,
        depth: int | None = None,
        *,
        block_sizes: Sequence[int] | None = None,
        growth_rate: int = 12,
        bottleneck: bool = True,
        compression: float = 0.5,
        dropout: float = 0.0,
        small_inputs: bool = True,
        num_classes: int = 10,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        if block_sizes is None:
            block_sizes = _blocks_for(100 if depth is None else depth, bottleneck)
        elif depth is not None:
            raise ValueError("Give either depth or block_sizes, not both.")
        if not block_sizes or min(*block_sizes, growth_rate, num_classes, in_channels) < 1:
            raise ValueError(
                "Block sizes, growth_rate, num_classes and in_channels must be at least 1, as in "
                "DenseNet(block_sizes=(6, 12, 24, 16), growth_rate=32)."
            )
        if not 0 < compression <= 1:
            raise ValueError(f"compression={compression} must be above 0 and at most 1.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout={dropout} must be at least 0 and below 1.")

        width = 2 * growth_rate if bottleneck or not small_inputs else 16
        layers = _stem(in_channels, width, small_inputs)
        for number, size in enumerate(block_sizes):
            if number:
                narrow = max(int(width * compression), 1)
                layers.append(nn.Sequential(*_unit(width, narrow, 1), nn.AvgPool2d(2)))
                width = narrow
            layers.append(DenseBlock(size, width, growth_rate, bottleneck, dropout))
            width += size * growth_rate
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(width, num_classes)
        initialize(self)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images).flatten(1))
        return logits


class DenseBlock(nn.Module):
    def __init__(
        self, size: int, width: int, growth: int, bottleneck: bool, dropout: float
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for inputs in range(width, width + size * growth, growth):
            narrowing = _unit(inputs, 4 * growth, 1, dropout) if bottleneck else []
            growing = _unit(4 * growth if bottleneck else inputs, growth, 3, dropout)
            self.layers.append(nn.Sequential(*narrowing, *growing))

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, dim=1)))
        return torch.cat(features, dim=1)


def _blocks_for(depth: int, bottleneck: bool) -> list[int]:
    step = 6 if bottleneck else 3
    size, rest = divmod(depth - 4, step)
    if rest or size < 1:
        near = 4 + step * max(size, 1)
        raise ValueError(
            f"depth={depth} does not fill three equal blocks. "
            f"It must be 4 plus a multiple of {step}, such as {near} or {near + step}."
        )
    return [size] * 3


def _unit(inputs: int, outputs: int, kernel: int, dropout: float = 0.0) -> list[nn.Module]:
    layers = unit(inputs, outputs, kernel)
    return [*layers, nn.Dropout(dropout)] if dropout else layers


def _stem(channels: int, width: int, small_inputs: bool) -> list[nn.Module]:
    if small_inputs:
        return [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
    return [
        nn.Conv2d(channels, width, 7, stride=2, padding=3, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
    ]
