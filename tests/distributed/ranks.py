"""What each rank runs under torchrun. It writes every case's outcome to a file of its own."""

import gc
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import sharded
import torch
import torch.distributed as dist
from one_by_one import close, gradients_of, run, wavy_loss
from oracle import WIDTH, assert_identical, loss_of, measured, snapshot, tower
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import memfit


def layer():
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Dropout(), nn.Linear(128, WIDTH))


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def fsdp(model, units=None, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*(units(model) if units else dict.fromkeys(model[:-1])), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def with_a_shared_block(model):
    model[7] = model[2]
    return fsdp(model)


def prefetching(model):
    fsdp(model)
    for place in range(7):
        model[place].set_modules_to_forward_prefetch([model[place + 1], model[place + 2]])
    return model


class Summed(nn.Module):
    """Collectives in the forward pass, which write in place and count no version."""

    def forward(self, x):
        mean, copies = x.detach().mean(0), [torch.zeros_like(x) for _ in range(2)]
        early = x * mean.sin()
        dist.all_reduce(mean)
        dist.all_gather(copies, x.detach().tanh())
        return (early * mean.cos()).sin() * (copies[0] + copies[1])


def with_collectives(model):
    model[3].middle = Summed()
    return ddp(model)


class Checkpointed(nn.Module):
    """As in transformers, the region is around the sharded module."""

    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, x):
        return checkpoint(self.block, x.requires_grad_(), use_reentrant=self.reentrant)


def in_regions(wrap, reentrant, model):
    for place in range(3, 6):
        model[place] = Checkpointed(model[place], reentrant)
    if wrap is ddp:
        return ddp(model)
    return fsdp(model, lambda m: [getattr(each, "block", each) for each in m[:-1]])


HALVED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
WRAPS = {
    "ddp": ddp,
    "ddp, unused parameters": partial(ddp, find_unused_parameters=True),
    "ddp, collectives": with_collectives,
    "ddp, reentrant regions": partial(in_regions, ddp, True),
    "fsdp": fsdp,
    "fsdp, regions": partial(in_regions, fsdp, False),
    "fsdp, reentrant regions": partial(in_regions, fsdp, True),
    "fsdp, no reshard": partial(fsdp, reshard_after_forward=False),
    "fsdp, bf16": partial(fsdp, mp_policy=HALVED),
    "fsdp, shared block": with_a_shared_block,
    "fsdp, prefetching": prefetching,
    "fsdp, grouped": partial(fsdp, units=lambda m: [[m[i], m[i + 1]] for i in range(0, 10, 2)]),
    "fsdp, nested": partial(fsdp, units=lambda m: [u for b in m[:-1] for u in (b.middle, b)]),
}
CASES = [(name, "after") for name in WRAPS]
CASES += [(name, when) for name in ("ddp", "fsdp") for when in ("before", "function")]


def weights(model):
    return snapshot([p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()])


def train(name, when):
    """The ranks differ in their sizes and budgets, and so in their plans."""
    rank = dist.get_rank()
    share = 0.3 if "regions" in name else 0.45  # of a step without them
    optimize = memfit.optimize(budget=(share, "min")[rank], strict=False)
    torch.manual_seed(0)
    model = tower(layer)
    model = WRAPS[name](optimize(model) if when == "before" else model)
    model = optimize(model) if when == "after" else model

    def loss(x):
        return loss_of(model(x))

    loss = optimize(loss) if when == "function" else loss
    optimizer, peaks = torch.optim.SGD(model.parameters(), lr=0.01), []
    torch.manual_seed(rank)
    for _ in range(4):
        x = torch.randn(1024 if "collectives" in name else 1024 + 100 * rank, WIDTH)
        peaks.append(measured(lambda x: loss(x).backward(), x)[1])
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), max(peaks)


def example(budget):
    torch.manual_seed(0)
    model = sharded.build()
    _, peak = measured(sharded.train, model, budget)
    return weights(model), peak


def reversible(enabled):
    torch.manual_seed(0)
    blocks = (memfit.nn.AdditiveCoupling(layer(), layer()) for _ in range(8))
    model = ddp(memfit.nn.ReversibleSequential(*blocks))
    model.module.enabled = enabled
    torch.manual_seed(dist.get_rank())
    _, peak = measured(lambda: loss_of(model(torch.randn(1024, 2 * WIDTH))).backward())
    return snapshot([p.grad for p in model.parameters()]), peak


def clipped():
    """Each rank clips its own samples, and `.grad` is the mean over all of them."""
    torch.manual_seed(0)
    model, x = layer().eval().double(), torch.randn(8, WIDTH).double()
    run(model, [x], clip=0.1)
    expected = gradients_of(model)
    wrapper = ddp(model)
    for watched in (wrapper, model):
        run(
            watched,
            [x.chunk(2)[dist.get_rank()]],
            loss=lambda _, x: wavy_loss(wrapper, x),
            clip=0.1,
        )
        close(gradients_of(model), expected)


def compare(optimized, plain):
    (actual, peak), (expected, plain_peak) = optimized, plain
    try:
        assert_identical(actual, expected)
    except AssertionError:
        return {"fault": traceback.format_exc()}
    return {"fault": None, "share": peak / plain_peak}


def usual_cases(folder):
    all_cases(folder, [("ddp", "after"), ("fsdp", "after")])


def all_cases(folder, cases=CASES):
    plain = {name: train(name, None) for name in dict(cases)}
    outcomes = {f"{name}, {when}": compare(train(name, when), plain[name]) for name, when in cases}
    outcomes["example"] = compare(example(0.4), example(None))
    outcomes["reversible"] = compare(reversible(True), reversible(False))
    clipped()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))


def one_rank_fails(folder):
    """Rank 1 does not fit and ends. Rank 0 then has no partner for its backward pass."""
    model = memfit.optimize(fsdp(tower(layer)), budget=(0.5, 2048)[dist.get_rank()])
    loss_of(model(torch.randn(1024, WIDTH))).backward()
    (folder / "finished").touch()


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    # A thread of gloo's that frees its last work while Python ends would abort the process.
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()
