"""`ReversibleSequential` beside MemCNN and revlib: memory, time and gradient error against depth.

pip install --no-deps memcnn revlib
python benchmarks/reversible.py

Run it with nothing else on the machine.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.figure import Figure
from meter import MIB, peak_bytes, steady_heap, time_ratios
from torch import Tensor, nn

from memfit.nn import AdditiveCoupling, ReversibleSequential

SHAPE = (16, 32, 32, 32)
COLOURS = {"plain": "0.5", "memfit": "#0072b2", "MemCNN": "#d55e00", "revlib": "#009e73"}
Figures = dict[str, tuple[float, float, float]]


def branches(depth: int, dropout: float) -> list[nn.Module]:
    half = SHAPE[1] // 2
    return [
        nn.Sequential(
            nn.BatchNorm2d(half),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Conv2d(half, half, 3, padding=1),
        )
        for _ in range(2 * depth)
    ]


def pairs(parts: list[nn.Module]) -> list[tuple[nn.Module, nn.Module]]:
    return list(zip(parts[::2], parts[1::2], strict=True))


class Plain(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        one, other = x.chunk(2, 1)
        for branch in self:
            one, other = other, one + branch(other)
        return torch.cat([one, other], 1)


def ours(parts: list[nn.Module], stored: bool = False) -> nn.Module:
    model = ReversibleSequential(*(AdditiveCoupling(f, g) for f, g in pairs(parts)))
    model.enabled = not stored
    return model


def with_memcnn(parts: list[nn.Module], stored: bool = False) -> nn.Module:
    import memcnn

    wrap = partial(memcnn.InvertibleModuleWrapper, disable=stored)
    couplings = (memcnn.AdditiveCoupling(f, g) for f, g in pairs(parts))
    return nn.Sequential(*(wrap(each, keep_input=not n) for n, each in enumerate(couplings)))


def with_revlib(parts: list[nn.Module], stored: bool = False) -> nn.Module:
    import revlib

    mode = revlib.MemoryModes.no_savings if stored else revlib.MemoryModes.autograd_function
    return revlib.ReversibleSequential(*parts, split_dim=1, memory_mode=mode)


BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "plain": lambda parts, stored=True: Plain(parts),
    "memfit": ours,
    "MemCNN": with_memcnn,
    "revlib": with_revlib,
}


def step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    torch.manual_seed(1)
    model(x.detach().requires_grad_()).square().mean().backward()


def gradient(model: nn.Module) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def measure(depth: int, dropout: float, rounds: int, device: str) -> Figures:
    """MiB less the parameters' gradients, time over plain, and error against stored activations."""
    torch.manual_seed(0)
    parts, x = branches(depth, dropout), torch.randn(SHAPE, device=device)
    models, sizes, errors = {}, {}, {}
    for name, build in BUILDERS.items():
        model = models[name] = build(copy.deepcopy(parts)).to(device)
        peak = peak_bytes(partial(step, model, x), device)
        sizes[name], errors[name] = (peak - gradient(model).nbytes) / MIB, 0.0
        if name != "plain":
            step(twin := build(copy.deepcopy(parts), stored=True).to(device), x)
            errors[name] = float((gradient(model) - gradient(twin)).norm() / gradient(twin).norm())
    steps = {name: partial(step, model, x) for name, model in models.items()}
    times = time_ratios(steps, rounds, device, warm=True)
    return {name: (sizes[name], times[name], errors[name]) for name in models}


def plot(results: dict[int, Figures], path: Path) -> None:
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    titles = "peak less parameter gradients, MiB", "time over plain", "relative gradient error"
    panels = figure.subplots(1, 3, sharex=True)
    for column, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        for name, colour in COLOURS.items():
            values = [figures[name][column] for figures in results.values()]
            panel.plot(list(results), values, "o-", color=colour, label=name, clip_on=False)
        panel.set(title=title, xlabel="couplings", xscale="log")
        panel.set_xticks(list(results), map(str, results))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yscale("log")
    panels[2].set_yscale("symlog", linthresh=1e-8)
    panels[2].set_ylim(0, 1)
    for panel in panels:
        panel.minorticks_off()
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(
    depth: Annotated[list[int] | None, typer.Option(help="Default: 8, 64 and 256.")] = None,
    dropout: float = 0.1,
    rounds: int = 5,
    device: str = "cpu",
    image: Annotated[Path | None, typer.Option(help="Where the plot goes.")] = None,
) -> None:
    torch.set_num_threads(1)
    steady_heap()
    results = {}
    print("| couplings |", " | ".join(BUILDERS), "|")
    for each in depth or (8, 64, 256):
        results[each] = measure(each, dropout, rounds, device)
        cells = (f"{size:.1f} at {time:.2f}, {e:.0e}" for size, time, e in results[each].values())
        print(f"| {each} | {' | '.join(cells)} |".replace("0e+00", "0"), flush=True)
    if image:
        plot(results, image)


if __name__ == "__main__":
    typer.run(main)
