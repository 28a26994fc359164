"""A denoising U-Net from diffusers."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

import memfit


def build():
    return UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
        dropout=0.1,
    )


def train(model, budget=0.4):
    if budget:
        memfit.optimize(model, budget=budget)

    scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(model.parameters())
    for _ in range(3):
        images, noise = torch.randn(2, 4, 3, 32, 32)
        times = torch.randint(scheduler.config.num_train_timesteps, (len(images),))
        F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(build())
