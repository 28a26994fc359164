"""A `BudgetError` names the true cause, and gives only advice that helps."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from meter import MIB, peak_bytes
from oracle import outside_view, rows, tower
from stepping import already_held
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import memfit
from memfit.utils.units import parse_bytes


def refusal_of(model, *inputs, **options):
    options = options if {"budget", "memory"} & options.keys() else {"budget": 2048, **options}
    with pytest.raises(memfit.BudgetError) as caught:
        memfit.optimize(model, **options)(*inputs)
    return caught.value.with_traceback(None)


def promised(error, words):
    found = re.search(rf"{words}[^;.]* would need ([\d.]+ \w+)", str(error))
    return found and parse_bytes(found[1])


def test_it_names_a_frozen_module_that_runs_at_the_peak():
    frozen = nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 8))
    model = nn.Sequential(frozen.requires_grad_(False), nn.Linear(8, 8))
    assert next(iter(refusal_of(model, rows()).modules)).startswith("0.")


def test_it_names_a_module_whose_backward_is_the_peak():
    class Sorts(nn.Module):
        def forward(self, x):
            return x[:, :, None].expand(-1, -1, 40)[:, :, :1].sum(2)

    model = nn.Sequential(nn.Linear(64, 64), Sorts(), nn.Linear(64, 4))
    assert next(iter(refusal_of(model, rows()).modules)) == "1"


def test_it_names_the_kernel_that_pins():
    class InNumPy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := torch.empty_like(x))
            outside_view(y)[:] = outside_view(x)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    class Layer(nn.Module):
        def forward(self, x):
            return InNumPy.apply(x)

    assert re.search("can't be recomputed.*InNumPy", str(refusal_of(tower(Layer), rows())))


def test_half_of_the_batch_reaches_its_size():
    model = tower()
    size = promised(refusal_of(model, rows()), "a smaller batch")
    assert 0.8 * size <= refusal_of(model, rows()[:512]).minimum_bytes <= 1.03 * size


def test_a_batch_of_one_is_not_to_be_halved():
    message = str(refusal_of(tower(), rows()[None]))
    assert "smaller batch" not in message
    assert "smaller input" in message


def test_more_time_is_advised_only_with_the_size_that_it_reaches():
    assert "max_slowdown" not in str(refusal_of(nn.Linear(64, 64), rows()))
    model = tower(depth=24)
    error = refusal_of(model, rows(), max_slowdown=1.15)
    slowdown = int(re.search(r"max_slowdown=(\d+)", str(error))[1])
    reached = refusal_of(model, rows(), max_slowdown=slowdown).minimum_bytes
    assert reached <= 1.03 * promised(error, "max_slowdown") < error.minimum_bytes


def test_tiles_are_not_advised_for_a_checkpoint_region_that_stays():
    wide, x = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 64)), rows()
    assert promised(refusal_of(lambda: wide(x)), "exact=False")
    assert promised(refusal_of(lambda: checkpoint(wide, x, use_reentrant=False)), "exact=False")
    contexts = partial(create_selective_checkpoint_contexts, [])
    inside = refusal_of(lambda: checkpoint(wide, x, use_reentrant=False, context_fn=contexts))
    assert not promised(inside, "exact=False")


def test_it_says_when_the_weights_alone_are_too_large():
    assert "weights alone take 4.0 MiB" in str(
        refusal_of(nn.Linear(1024, 1024, bias=False), torch.ones(1, 1024), memory="3MiB")
    )


@pytest.mark.cpu_only("these libraries have no kernels for other devices here")
def test_a_quantized_weight_counts_at_its_real_size():
    quantization = pytest.importorskip("torchao.quantization")
    frozen = nn.Sequential(nn.Linear(1024, 1024, bias=False)).requires_grad_(False)
    quantization.quantize_(frozen, quantization.Int8WeightOnlyConfig())
    error = refusal_of(frozen.append(nn.Linear(1024, 1)), torch.ones(4, 1024), memory="64KiB")
    assert MIB <= error.parts["parameters"] <= 1.05 * MIB


@pytest.mark.cpu_only("these libraries have no kernels for other devices here")
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@pytest.mark.parametrize("shape", [(64, 96), (640, 1280), (8, 16)])
def test_quantized_state_counts_at_its_real_size(library, shape):
    model = nn.Linear(*shape, bias=False)
    optimizer = pytest.importorskip(f"{library}.optim").AdamW8bit(model.parameters())
    x = torch.ones(2, shape[0])
    foreseen = refusal_of(model, x, memory=1024).parts["optimizer_state"]
    with torch.compiler.set_stance("force_eager"):
        memfit.restore(model)(x).sum().backward()
        optimizer.step()
    there = refusal_of(model, x, memory=1024).parts["optimizer_state"]
    assert 0.98 * there <= foreseen <= 1.1 * there
    assert shape == (8, 16) or there < 2.5 * model.weight.numel()


@pytest.mark.cpu_only("the simulated device's kernels ask to write, which copies the head early")
def test_the_least_memory_has_room_for_the_head_that_held_logits_keep():
    class Head(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(logits := super().forward(x), labels), logits

    def train(memory):
        model = memfit.optimize(Head(96, 6000), memory=memory + already_held(), exact=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)
        for _ in range(3):
            both = model(torch.randn(256, 96), torch.randint(6000, (256,)))
            both[0].backward()
            optimizer.step()
            optimizer.zero_grad()

    memory, peak = MIB, None
    for _ in range(4):
        held = already_held()
        try:
            peak = peak_bytes(lambda: train(memory))  # noqa: B023
            break
        except memfit.BudgetError as error:
            memory = int(1.002 * error.minimum_bytes) - held
    assert peak is not None
    assert peak <= memory
