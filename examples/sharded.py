"""FSDP2, in as many processes as you like.

torchrun --nproc-per-node 2 examples/sharded.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import memfit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build():
    layers = (nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(8))
    model = nn.Sequential(*layers)
    mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, budget=0.4):
    if budget:
        memfit.optimize(model, budget=budget)  # before `fully_shard` works too

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        x = torch.randn(8, 64, 32, device=DEVICE)
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    train(build())
    dist.destroy_process_group()
