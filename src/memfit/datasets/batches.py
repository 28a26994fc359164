"""From stored bytes to what a model takes: order, augmentation, size and normalization."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from memfit.datasets.splits import Split

SAMPLED = 1024
"""Images, for the mean and the deviation."""


def seed_for(*numbers: int) -> int:
    """A run's random numbers follow from where it is, so that none has to be stored."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


def order(count: int, seed: int, epoch: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(seed_for(seed, epoch)).permutation(count))


def augmented(images: Tensor, may_flip: bool) -> Tensor:
    """Each moves by up to an eighth of its side, and half are mirrored."""
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    padded, shifts = F.pad(images, [margin] * 4), torch.randint(2 * margin + 1, (count, 2))
    moved = torch.stack(
        [
            image[:, top : top + height, left : left + width]
            for image, (top, left) in zip(padded, shifts.tolist(), strict=True)
        ]
    )
    if not may_flip:
        return moved
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, moved.flip(-1), moved)


@dataclass(frozen=True)
class InputFormat:
    shape: tuple[int, ...]
    """Of one image, as the model takes it."""
    mean: list[float]
    std: list[float]
    """For each stored channel, of values from 0 to 1."""

    @classmethod
    def of(cls, split: Split, shape: tuple[int, ...]) -> InputFormat:
        images = split.shuffled().images(torch.arange(min(len(split), SAMPLED))).numpy()
        counts = [np.bincount(each.ravel(), minlength=256) for each in images.swapaxes(0, 1)]
        shares, values = np.array(counts) / counts[0].sum(), np.arange(256) / 255
        mean = (shares * values).sum(1)
        std = np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)).clip(min=1 / 255)
        return cls(shape, mean.tolist(), std.tolist())

    def __call__(self, images: Tensor, device: torch.device) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std], device=device)[..., None, None]
        batch: Tensor = (images.to(device) / 255 - mean) / std
        if batch.shape[2:] != self.shape[1:]:
            batch = F.interpolate(batch, self.shape[1:], mode="bilinear", antialias=True)
        if batch.shape[1] != self.shape[0]:
            batch = batch.mean(1, keepdim=True).expand(-1, *self.shape)
        return batch.contiguous()
