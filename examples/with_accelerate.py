"""Accelerate, with mixed precision and accumulation."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

import memfit


def build():
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 6)


def train(model, budget=0.4):
    if budget:
        memfit.optimize(model, budget=budget)  # after `prepare` works too

    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(4):
        x = torch.randn(8, 64, 32, device=accelerator.device)
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), x))
            optimizer.step()
            optimizer.zero_grad()
    return accelerator.unwrap_model(model, keep_fp32_wrapper=False)


if __name__ == "__main__":
    train(build())
