"""Autocast with a `GradScaler`, in fp16 or bf16."""

import torch
import torch.nn.functional as F
from torch import nn

import memfit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build():
    layers = (m for _ in range(12) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))
    return nn.Sequential(*layers, nn.Linear(64, 4)).to(DEVICE)


def train(model, budget=0.5, dtype=torch.float16):
    if budget:
        memfit.optimize(model, budget=budget)

    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(DEVICE)
    for _ in range(4):
        x, labels = torch.randn(1024, 64, device=DEVICE), torch.randint(4, (1024,), device=DEVICE)
        with torch.autocast(DEVICE, dtype):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(build())
