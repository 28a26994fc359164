"""A loss that forward hooks collect from inside the model: here, a penalty on activations."""

import torch
import torch.nn.functional as F
from torch import nn

import memfit


def build():
    return memfit.models.DenseNet(28)


def train(model, budget=0.4):
    if budget:
        memfit.optimize(model, budget=budget)

    penalties = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda _, __, y: penalties.append(y.square().mean()))

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = F.cross_entropy(model(torch.randn(8, 3, 32, 32)), torch.randint(10, (8,)))
        (loss + 0.01 * sum(penalties)).backward()
        penalties.clear()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(build())
