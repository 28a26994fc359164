"""The small models that are checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memfit.models import UnrolledLSTM
from memfit.models.parts import classifier, unit

CLASSES = 10
_CHANNELS, _FEATURES = 16, 128


class Stack(nn.Module):
    """Blocks in a row, and a head that makes logits."""

    def __init__(self, blocks: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.blocks, self.head = nn.ModuleList(blocks), head
        self.checkpoints_blocks = False

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints_blocks else block(x)
        logits: Tensor = self.head(x)
        return logits.float()


@dataclass(frozen=True)
class Network:
    build: Callable[[], Stack]
    shape: tuple[int, ...]
    """That of a batch."""


class _Recurrent(nn.Module):
    """cuDNN's LSTM is never replayed, but its dropout must not notice that the next one is."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_FEATURES, _FEATURES, num_layers=2, dropout=0.2, batch_first=True)
        wide = 4 * _FEATURES
        self.mix = nn.Sequential(
            nn.Linear(_FEATURES, wide), nn.Tanh(), nn.Dropout(0.2), nn.Linear(wide, _FEATURES)
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.mix(self.lstm(x)[0])
        return result


class _WordLoss(nn.Module):
    """A language model's head with its loss, which scales what stands for the logits."""

    def __init__(self, words: int = 8191) -> None:
        super().__init__()
        self.words = nn.Linear(_FEATURES, words)

    def forward(self, x: Tensor) -> Tensor:
        labels = x.flatten(0, 1).argmax(1)
        loss = nn.functional.cross_entropy(self.words(x).flatten(0, 1), labels)
        return loss * x[:, 0, :CLASSES]


def _conv_net() -> Stack:
    def block(*pooling: nn.Module) -> nn.Module:
        return nn.Sequential(
            *unit(_CHANNELS, _CHANNELS, 3), *unit(_CHANNELS, _CHANNELS, 3), *pooling
        )

    blocks = [block(), block(), block(), block(nn.MaxPool2d(2)), block(nn.AvgPool2d(2))]
    return Stack(blocks, classifier(_CHANNELS, CLASSES))


def _transformer() -> Stack:
    blocks: list[nn.Module] = [
        nn.TransformerEncoderLayer(
            _FEATURES, 2, 4 * _FEATURES, dropout=0.1, activation="gelu", batch_first=True
        )
        for _ in range(4)
    ]
    return Stack(blocks, nn.Sequential(nn.Flatten(), nn.Linear(128 * _FEATURES, CLASSES)))


def _recurrent() -> Stack:
    return Stack([_Recurrent(), _Recurrent()], UnrolledLSTM(_FEATURES, _FEATURES, 1))


def _frozen() -> Stack:
    """Each block has a frozen weight that is large enough to offload, and trains a norm."""
    width = 8 * _FEATURES
    blocks: list[nn.Module] = [
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width).requires_grad_(False), nn.GELU())
        for _ in range(6)
    ]
    return Stack(blocks, nn.Linear(width, CLASSES))


def _tower(*layers: nn.Module) -> Network:
    """For seeing one kind of layer alone. These have no state, so all blocks can share them."""

    def build() -> Stack:
        blocks: list[nn.Module] = [
            nn.Sequential(nn.Conv2d(_CHANNELS, _CHANNELS, 1), *layers) for _ in range(6)
        ]
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return Stack(blocks, nn.Sequential(*pooling, nn.Linear(_CHANNELS, CLASSES)))

    return Network(build, _IMAGES)


# Activations are over 1 MiB, since an accelerator's allocator treats smaller blocks differently.
_IMAGES = (32, _CHANNELS, 32, 32)
NETWORKS = {
    "conv net": Network(_conv_net, _IMAGES),
    "transformer": Network(_transformer, (8, 128, _FEATURES)),
    "recurrent": Network(_recurrent, (48, 16, _FEATURES)),
    "frozen": Network(_frozen, (64, 8 * _FEATURES)),
    "loss": Network(
        lambda: Stack([nn.Linear(_FEATURES, _FEATURES)], _WordLoss()), (3, 171, _FEATURES)
    ),
    # Two in a row, so that masks of one byte an element weigh more than the allocator's rounding.
    "dropout": _tower(nn.Dropout(0.2), nn.Dropout(0.1)),
    # The padding copies the ReLU's result, which the next convolution would otherwise save whole.
    "ReLU": _tower(nn.ReLU(), nn.ZeroPad2d((1, -1, 0, 0))),
    "max pool": _tower(nn.MaxPool2d(2, stride=1)),
}
