"""Fine-tune a pretrained ResNet-18 on Fashion-MNIST under a memory budget.

    python examples/finetune.py --budget 75%

A plain copy of the model trains alongside, to show that every loss is the same bit for bit. Leave
it out with --no-plain if only the optimized model fits. This needs timm.

--data names a folder with the IDX files. Without it, Debian's dataset-fashion-mnist is used if that
is installed, and the data is downloaded otherwise.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, 2017), under the MIT licence.
"""

from __future__ import annotations

import copy
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import memfit

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def read_idx(folder: Path, name: str) -> Tensor:
    """One file of the data set, gzipped or not, from anywhere under the folder."""
    path = next((p for p in sorted(folder.rglob(f"{name}*")) if p.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name}.gz. Leave --data out to download the data set.")
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape))
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise SystemExit(f"{path} is damaged ({error}). Fetch it again.") from error


def find_data() -> Path:
    if DEBIAN_FOLDER.is_dir():
        return DEBIAN_FOLDER
    from torchvision.datasets import FashionMNIST

    return Path(FashionMNIST("data", download=True).raw_folder)


def batches(folder: Path, size: int, side: int) -> Iterator[tuple[Tensor, Tensor]]:
    images, labels = read_idx(folder, IMAGES), read_idx(folder, LABELS).long()
    while True:
        for chosen in torch.randperm(len(images)).split(size):
            grey = F.interpolate(images[chosen, None] / 255, size=side, mode="bilinear")
            yield ((grey - 0.286) / 0.353).repeat(1, 3, 1, 1), labels[chosen]


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> float:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def main(
    data: Annotated[Path | None, typer.Option(help="A folder with the IDX files.")] = None,
    budget: str = "75%",
    steps: Annotated[int, typer.Option(min=1)] = 40,
    batch_size: Annotated[int, typer.Option(min=2)] = 32,
    side: Annotated[int, typer.Option(min=32, help="Images are scaled to this size.")] = 128,
    plain: Annotated[bool, typer.Option(help="Train a plain copy alongside.")] = True,
) -> None:
    try:
        import timm
    except ImportError:
        raise SystemExit("This example needs timm. Install it with: pip install timm") from None
    try:
        optimize = memfit.optimize(budget=budget)
    except ValueError as error:
        raise SystemExit(str(error)) from None

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # so that the plain run repeats itself
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(device)
    models = [model, copy.deepcopy(model)] if plain else [model]
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-3) for each in models]

    optimize(model)  # all that memfit needs: the loop below is an ordinary one

    stream = batches(data or find_data(), batch_size, side)
    for step, (x, y) in zip(range(1, steps + 1), stream, strict=False):
        x, y = x.to(device), y.to(device)
        try:
            losses = [train_step(*pair, x, y) for pair in zip(models, optimizers, strict=True)]
        except memfit.BudgetError as error:
            raise SystemExit(str(error)) from None
        beside = f"  plain {losses[1]:.6f}" if plain else ""
        print(f"step {step:3}  loss {losses[0]:.6f}{beside}", flush=True)
        if losses[0] != losses[-1]:
            raise SystemExit("The losses differ.")
    print(repr(memfit.report(model)))


if __name__ == "__main__":
    typer.run(main)
