"""Contrastive learning: two calls before one backward pass. Each call has the budget to itself."""

import torch
import torch.nn.functional as F

import memfit


def build():
    return memfit.models.DenseNet(28)


def train(model, budget=0.4):
    if budget:
        memfit.optimize(model, budget=budget)

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        images = torch.randn(8, 3, 32, 32)
        one, other = F.normalize(model(images)), F.normalize(model(images.flip(-1)))
        F.cross_entropy(one @ other.T / 0.1, torch.arange(len(images))).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(build())
