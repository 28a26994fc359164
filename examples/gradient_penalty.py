"""A Wasserstein critic's loss, with its gradient penalty inside the optimized call."""

import torch
from torch import nn

import memfit


def build():
    layers = (m for _ in range(10) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU(0.2)))
    return nn.Sequential(nn.Conv2d(3, 8, 1), *layers, nn.Flatten(), nn.Linear(8 * 32 * 32, 1))


def train(critic, budget=0.6):
    def loss_of(real, fake):
        distance = critic(fake).mean() - critic(real).mean()
        between = real.lerp(fake, torch.rand(len(real), 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return distance + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()

    if budget:
        loss_of = memfit.optimize(loss_of, budget=budget)

    optimizer = torch.optim.Adam(critic.parameters())
    for _ in range(4):
        loss_of(*torch.randn(2, 8, 3, 32, 32)).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(build())
