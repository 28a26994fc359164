"""The experiments that other projects have published, each as their ratio beside memfit's.

pip install backpack-for-pytorch
python benchmarks/published.py [EXPERIMENT...]

It needs 20 GiB, and nothing else running. docs/published.md says where the baselines differ.
"""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import per_sample
import torch
import typer
import workloads
from meter import MIB, peak_bytes, steady_heap, time_ratios
from torch import nn
from workloads import Workload

import memfit
from memfit.models import CifarResNet, DenseNet, RevNet

BATCH, INFERENCE_BATCH, ROOM = 64, 128, 2**30
NAMES = {
    "alexnet": "AlexNet",
    "vgg11": "VGG-A",
    "googlenet": "GoogLeNet",
    "resnet110": "ResNet-110",
}


class Figure(NamedTuple):
    before: float
    after: float
    time: float | None = None

    def __str__(self) -> str:
        at = "" if self.time is None else f" at {self.time:.2f}"
        return f"{self.before:,.0f} → {self.after:,.0f}: {self.after / self.before:.3f}{at}"


class Row(NamedTuple):
    experiment: str
    theirs: Figure | str
    method: str
    ours: Figure | str


Rows = Iterator[Row]


@dataclass
class Bench:
    device: str
    rounds: int

    def runs(self, runs: dict[str, Callable[[], object]]) -> dict[str, Figure]:
        """MiB and time of each, beside the first."""
        peaks = {}
        for name, run in runs.items():
            run()
            peaks[name] = peak_bytes(run, self.device) / MIB
        times, (first, *others) = time_ratios(runs, self.rounds, self.device, warm=True), runs
        return {name: Figure(peaks[first], peaks[name], times[name]) for name in others}

    def steps(self, plain: Workload, others: dict[str, Workload]) -> dict[str, Figure]:
        every = {"plain": plain} | others
        return self.runs({name: partial(step, work) for name, work in every.items()})

    def training(self, experiment: str, theirs: Any, plain: Workload, *settings: Any) -> Rows:
        others = {label(each): optimized(plain, **each) for each in settings}
        for method, figure in self.steps(plain, others).items():
            yield Row(experiment, theirs, method, figure)


def step(work: Workload) -> None:
    work.step()
    work.clear()


def optimized(work: Workload, **settings: Any) -> Workload:
    return replace(work, model=memfit.optimize(copy.deepcopy(work.model), **settings))


def label(settings: dict[str, Any]) -> str:
    return ", ".join(f"`{key}={value!r}`" for key, value in settings.items()) or "the default"


def cifar(model: nn.Module) -> Workload:
    return workloads.classifier(model, BATCH, 32, classes=10)


def classic(name: str, batch: int) -> Workload:
    import torchvision

    if name == "resnet110":
        return workloads.classifier(CifarResNet(110), batch, 32, classes=10)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    return workloads.classifier(torchvision.models.get_model(name, **options), batch, 224)


def memsave_frozen(bench: Bench) -> Rows:
    title, work = (
        "MemSave: ResNet-101, frozen convolutions",
        workloads.resnet101_frozen_convs(BATCH),
    )
    yield from bench.training(title, Figure(7996, 5341), work, {"recompute": False})


def memsave_trainable(bench: Bench) -> Rows:
    title, work = "MemSave: ResNet-101, all trainable", workloads.vision("resnet101", BATCH)
    yield from bench.training(title, Figure(7996, 8728, 1.34), work, {"recompute": False}, {})


def backpack(bench: Bench) -> Rows:
    model, x, y = per_sample.backpack_example(BATCH)
    makers = {"BackPACK": per_sample.with_backpack, "`per_sample`": per_sample.ours("grad")}
    steps = {name: make(copy.deepcopy(model), x, y) for name, make in makers.items()}
    for method, figure in bench.runs(steps).items():
        yield Row("BackPACK: per-sample gradients", Figure(2039, 695), method, figure)


def memcnn(bench: Bench) -> Rows:
    plain = cifar(CifarResNet(110))
    others = {"`RevNet(110)`": cifar(RevNet(110)), "`budget='min'`": optimized(plain, budget="min")}
    for method, figure in bench.steps(plain, others).items():
        yield Row("MemCNN: ResNet-110 to RevNet-110", Figure(811, 86), method, figure)


def all_outputs_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """What Lua Torch held: the output of every layer that does not work in place."""
    model, outputs = copy.deepcopy(model), set()
    for module in model.modules():
        module.register_forward_hook(lambda *call: outputs.add(call[-1].untyped_storage()))
    model(x[:1])
    return len(x) * sum(storage.nbytes() for storage in outputs)


@torch.no_grad()
def optnet_inference(bench: Bench) -> Rows:
    published = (397, 97), (4386, 1960), (4390, 1993), (1036, 32)
    for (name, title), theirs in zip(NAMES.items(), published, strict=True):
        work = classic(name, INFERENCE_BATCH)
        model, (x,) = work.model.eval(), work.args
        lean = memfit.optimize_inference(model, x)
        ours = bench.runs({"no_grad": partial(model, x), "lean": partial(lean, x)})["lean"]
        method = f"`optimize_inference`; `no_grad` takes {ours.before:,.0f}"
        ours = ours._replace(before=all_outputs_bytes(model, x) / MIB)
        yield Row(f"OptNet: {title}, inference", Figure(*theirs), method, ours)


def optnet_training(bench: Bench) -> Rows:
    published = (963, 816), (5433, 4228), (6092, 4844), (664, 428)
    for (name, title), theirs in zip(NAMES.items(), published, strict=True):
        work = classic(name, BATCH)
        there = sum(each.nbytes for each in (*work.model.parameters(), *work.args)) / MIB
        for row in bench.training(f"OptNet: {title}, training", Figure(*theirs), work, {}):
            before, after, time = row.ours
            yield row._replace(ours=Figure(before + there, after + there, time))


def memonger(title: str, name: str, theirs: Figure | str, bench: Bench) -> Rows:
    work = workloads.lstm(BATCH) if name == "lstm" else workloads.vision(name, BATCH)
    settings = [{"max_slowdown": 1.3}, *[{"budget": 0.2}] * (name == "lstm")]
    yield from bench.training(f"memonger: {title}", theirs, work, *settings)


def densenet(bench: Bench) -> Rows:
    plain, pytorch = workloads.densenet_bc100(BATCH), Figure(2863, 1605, 1.25)
    published = {
        "`budget=0.4`": ("Lua DenseNet-BC-100, shared concatenations", Figure(5453, 2188, 1.01)),
        "`budget=0.3`": ("Lua DenseNet-BC-100, batch norm recomputed", Figure(5453, 1655, 1.14)),
    }
    others = {label({"budget": share}): optimized(plain, budget=share) for share in (0.4, 0.3, 0.2)}
    others["torchvision's `memory_efficient`"] = workloads.densenet_bc100(BATCH, True)
    for method, figure in bench.steps(plain, others).items():
        yield Row(*published.get(method, ("PyTorch DenseNet-BC-100", pytorch)), method, figure)


def largest_batch(bench: Bench) -> Rows:
    plain, sizes = workloads.densenet_bc100(1), []
    for model in plain.model, optimized(plain, budget="min").model:
        sizes.append(memfit.max_batch_size(model, lambda n: torch.randn(n, 3, 32, 32), ROOM))
        work = workloads.classifier(model, sizes[-1], 32, classes=10)
        if (peak := peak_bytes(partial(step, work), bench.device)) > ROOM:
            raise SystemExit(f"A batch of {sizes[-1]} takes {peak} bytes, and does not fit.")
    method = f"`budget='min'`, BC-100 in {ROOM // MIB} MiB"
    yield Row("TensorFlow DenseNet: largest batch", Figure(3750, 6000), method, Figure(*sizes))


def growth(bench: Bench) -> Rows:
    for depth in 22, 40, 76:
        work = cifar(DenseNet(depth, bottleneck=False, compression=1.0))
        title = f"Caffe DenseNet, depth {depth}"
        yield from bench.training(title, "linear in depth", work, {"budget": "min"})


EXPERIMENTS: dict[str, Callable[[Bench], Rows]] = {
    "memsave-frozen": memsave_frozen,
    "memsave-trainable": memsave_trainable,
    "backpack": backpack,
    "memcnn": memcnn,
    "optnet-inference": optnet_inference,
    "optnet-training": optnet_training,
    "resnet50": partial(memonger, "ResNet-50", "resnet50", Figure(30537, 14466)),
    "densenet201": partial(memonger, "DenseNet-201", "densenet201", Figure(125202, 35470)),
    "mobilenet-v2": partial(memonger, "MobileNet-v2", "mobilenet_v2", "no figure"),
    "lstm": partial(memonger, "LSTM", "lstm", "no figure"),
    "densenet": densenet,
    "largest-batch": largest_batch,
    "growth": growth,
}


def run(name: str, bench: Bench) -> None:
    torch.set_num_threads(1)
    torch.set_default_device(bench.device if bench.device != "cpu" else None)
    torch.manual_seed(0)
    steady_heap()
    for row in EXPERIMENTS[name](bench):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(EXPERIMENTS))] = None,
    rounds: int = 3,
    device: str = "cpu",
) -> None:
    if unknown := set(names or ()) - set(EXPERIMENTS):
        raise SystemExit(f"{', '.join(unknown)} is none of {', '.join(EXPERIMENTS)}.")
    print("| experiment | published | here | measured |\n| --- | --- | --- | --- |", flush=True)
    for name in names or EXPERIMENTS:
        # A heap that is kept steady never shrinks, so each gets a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(run, name, Bench(device, rounds)).result()


if __name__ == "__main__":
    typer.run(main)
