"""A small normalizing flow learns two moons, in memory that does not grow with its depth.

python examples/flow.py
"""

from __future__ import annotations

import math

import torch
import typer
from torch import Tensor, nn

from memfit.nn import AffineAdapter, AffineCoupling, ReversibleSequential


def moons(count: int) -> Tensor:
    angle, side = math.pi * torch.rand(count), torch.randint(2, (count, 1)) * 2 - 1
    points = side * torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], 1)
    return points + 0.05 * torch.randn(count, 2)


def branch() -> nn.Module:
    last = nn.Linear(64, 2)
    for parameter in last.parameters():  # so that the flow starts as the identity
        nn.init.zeros_(parameter)
    return AffineAdapter(nn.Sequential(nn.Linear(1, 64), nn.SiLU(), last))


def build(depth: int) -> ReversibleSequential:
    return ReversibleSequential(*(AffineCoupling(branch(), branch()) for _ in range(depth)))


def negative_log_likelihood(flow: ReversibleSequential, x: Tensor) -> Tensor:
    z, log_det = flow.forward_with_log_det(x)
    return (z.square().sum(1) / 2 + math.log(2 * math.pi) - log_det).mean()


def main(depth: int = 6, steps: int = 500) -> None:
    torch.manual_seed(0)
    flow = build(depth)
    optimizer = torch.optim.Adam(flow.parameters(), lr=2e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss = negative_log_likelihood(flow, moons(256))
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step:3}  loss {loss.item():.3f}  drift {flow.drift:.0e}")
    with torch.no_grad():
        samples = flow.inverse(torch.randn(1000, 2))
    print(f"mean distance of a sample from the data: {distance(samples, moons(2000)):.3f}")


def distance(samples: Tensor, data: Tensor) -> float:
    return torch.cdist(samples, data).amin(1).mean().item()


if __name__ == "__main__":
    typer.run(main)
