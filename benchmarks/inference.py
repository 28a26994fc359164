"""`optimize_inference` beside `no_grad`: peak, time and the largest difference.

python benchmarks/inference.py [MODEL...]

Run it with nothing else on the machine.
"""

from __future__ import annotations

from typing import Annotated

import torch
import torchvision
import typer
from meter import MIB, peak_bytes, steady_heap, time_ratios
from workloads import UNet

import memfit

MODELS = ("alexnet", "vgg11", "googlenet", "resnet50", "unet")


def build(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    if name == "unet":
        return UNet().eval(), torch.randn(1, 3, 512, 512)
    options = {"init_weights": False} if name == "googlenet" else {}
    return torchvision.models.get_model(name, **options).eval(), torch.randn(batch, 3, 224, 224)


@torch.no_grad()
def row(name: str, batch: int, rounds: int, device: str) -> str:
    model, x = (each.to(device) for each in build(name, batch))
    lean, outputs = memfit.optimize_inference(model, x), []
    plain, peak = (peak_bytes(lambda m=m: outputs.append(m(x)), device) for m in (model, lean))
    ratio = time_ratios({"plain": lambda: model(x), "lean": lambda: lean(x)}, rounds, device)[
        "lean"
    ]
    error = (outputs[1] - outputs[0]).abs().max() / outputs[0].abs().max()
    least = memfit.report(lean).minimum_bytes
    cells = f"{plain / MIB:.0f}", f"{peak / plain:.3f} at {ratio:.2f}", f"{error:.0e}"
    return f"| {name} | {' | '.join(cells)} | {least / plain:.3f} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all five.")] = None,
    batch: int = 64,
    rounds: int = 7,
    device: str = "cpu",
) -> None:
    torch.set_num_threads(1)
    steady_heap()
    for name in names or MODELS:
        print(row(name, batch, rounds, device), flush=True)


if __name__ == "__main__":
    typer.run(main)
