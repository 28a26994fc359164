"""DP-SGD: memfit clips each sample's gradient; Opacus draws batches, adds noise and keeps account.

pip install opacus
python examples/private_training.py
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import typer
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import nn
from torch.utils.data import TensorDataset

import memfit

CLIP, DELTA, SAMPLE_RATE = 1.0, 1e-5, 1 / 16


def stripes(count: int) -> TensorDataset:
    """Noisy images whose stripes run across or down."""
    across, labels = (torch.arange(12.0) % 2).expand(12, 12), torch.randint(2, (count,))
    images = torch.stack([across, across.T])[labels, None]
    return TensorDataset(images + torch.randn_like(images), labels)


def build() -> nn.Module:
    features = nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(800, 2))


def train(model: nn.Module, data: TensorDataset, epochs: int, noise: float) -> float:
    """Returns the epsilon that was spent."""
    # This optimizer of Opacus's takes `.grad` to be a sum of gradients that are clipped already.
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters(), lr=0.5),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        expected_batch_size=round(SAMPLE_RATE * len(data)),
    )
    accountant = RDPAccountant()
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(SAMPLE_RATE))
    for _ in range(epochs):
        for images, labels in DPDataLoader(data, sample_rate=SAMPLE_RATE):
            optimizer.zero_grad()
            with memfit.per_sample(model, clip=CLIP, reduction="sum"):
                F.cross_entropy(model(images), labels, reduction="sum").backward()
            optimizer.step()
    return accountant.get_epsilon(DELTA)


def accuracy(model: nn.Module, data: TensorDataset) -> float:
    images, labels = data.tensors
    return (model(images).argmax(1) == labels).float().mean().item()


def main(epochs: int = 3, noise: float = 1.5) -> None:
    model = build()
    epsilon = train(model, stripes(2048), epochs, noise)
    print(f"accuracy {accuracy(model, stripes(512)):.3f}, epsilon {epsilon:.2f}, delta {DELTA}")


if __name__ == "__main__":
    typer.run(main)
