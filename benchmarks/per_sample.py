"""`per_sample` beside BackPACK, Opacus and `torch.func.vmap`, on BackPACK's example network.

pip install backpack-for-pytorch opacus
python benchmarks/per_sample.py

Run it with nothing else on the machine.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import typer
from meter import MIB, peak_bytes, steady_heap, time_ratios
from torch import Tensor, nn

import memfit

Step = Callable[[], object]


def backpack_example(batch: int = 64) -> tuple[nn.Module, Tensor, Tensor]:
    layers: list[nn.Module] = []
    for place, (narrow, wide) in enumerate([(1, 128), (128, 256), (256, 64), (64, 32)]):
        pooling = nn.MaxPool2d(3, stride=2, padding=int(place == 1))
        layers += [nn.Conv2d(narrow, wide, 3, padding=1), nn.ReLU(), pooling]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
    return model, torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,))


def plain(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    def step() -> None:
        F.cross_entropy(model(x), y).backward()
        model.zero_grad(set_to_none=True)

    return step


def ours(*wanted: str, **options: Any) -> Callable[..., Step]:
    def step(model: nn.Module, x: Tensor, y: Tensor) -> None:
        with memfit.per_sample(model, *wanted, **options):
            F.cross_entropy(model(x), y).backward()
        model.zero_grad()

    return lambda *given: partial(step, *given)


def with_backpack(model: nn.Module, x: Tensor, y: Tensor, lean: bool = False) -> Step:
    from backpack import backpack, extend, extensions
    from backpack.core.derivatives.convnd import weight_jac_t_save_memory

    model, loss = extend(model), extend(nn.CrossEntropyLoss())

    def step() -> None:
        with backpack(extensions.BatchGrad()), weight_jac_t_save_memory(lean):
            loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad_batch = None

    return step


def with_opacus(model: nn.Module, x: Tensor, y: Tensor, mode: str) -> Step:
    from opacus.grad_sample import wrap_model

    return plain(wrap_model(model, grad_sample_mode=mode), x, y)


def with_ghost_clipping(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    model = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0)
    settings = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "expected_batch_size": len(x)}
    optimizer = DPOptimizerFastGradientClipping(torch.optim.SGD(model.parameters()), **settings)
    loss = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())

    def step() -> None:
        loss(model(x), y).backward()
        optimizer.zero_grad(set_to_none=True)

    return step


def with_vmap(model: nn.Module, x: Tensor, y: Tensor, chunk: int | None = None) -> Step:
    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return partial(torch.vmap(torch.func.grad(loss), (None, 0, 0), chunk_size=chunk), weights, x, y)


METHODS: dict[str, Callable[..., Step]] = {
    "a plain step": plain,
    'memfit, `"grad"`': ours("grad"),
    'memfit, `"grad"`, `method="fast"`': ours("grad", method="fast"),
    'memfit, `"grad"`, `method="lean"`': ours("grad", method="lean"),
    "BackPACK": with_backpack,
    "BackPACK, `save_memory`": partial(with_backpack, lean=True),
    "Opacus, hooks": partial(with_opacus, mode="hooks"),
    "Opacus, expanded weights": partial(with_opacus, mode="ew"),
    "`vmap`": with_vmap,
    "`vmap`, chunks of 8": partial(with_vmap, chunk=8),
    'memfit, `"norm"`': ours("norm"),
    'memfit, `"variance"`': ours("variance"),
    "memfit, `clip=1`": ours(clip=1.0),
    "Opacus, ghost clipping": with_ghost_clipping,
}


def main(rounds: int = 9, device: str = "cpu", only: str = "") -> None:
    """ONLY keeps the methods that have it in their name."""
    torch.set_num_threads(1)
    steady_heap()
    warnings.simplefilter("ignore")
    model, x, y = (each.to(device) for each in backpack_example())
    steps = {
        name: make(copy.deepcopy(model), x, y)
        for name, make in METHODS.items()
        if only in name or make is plain
    }
    times = time_ratios(steps, rounds, device)
    print("| method | MiB | time over a plain step |")
    for name, step in steps.items():
        print(f"| {name} | {peak_bytes(step, device) / MIB:.0f} | {times[name]:.2f} |")


if __name__ == "__main__":
    typer.run(main)
