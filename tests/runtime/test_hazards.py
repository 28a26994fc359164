"""Ordinary things that users do, and that are known to break memory savers.

Each case runs under three settings: the least memory, a budget in between, and no recomputation.
Unless it says otherwise, it must match plain PyTorch bit for bit and also save memory.
"""

import contextlib
import copy
import inspect
import io
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerators import fixed_order
from meter import settle
from oracle import (
    ACTIVATION,
    IN_PLACE,
    NO_LARGER,
    ROWS,
    SETTINGS,
    WIDTH,
    Block,
    assert_bytes,
    assert_identical,
    backprop,
    device_type,
    held_bytes,
    images,
    loss_of,
    measured,
    outside_view,
    rows,
    same_as_plain,
    snapshot,
    tower,
    train,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import memfit


@pytest.fixture(params=["min", pytest.param("mid", marks=pytest.mark.slow), "lossless"])
def setting(request):
    return request.param


def convnet():
    def stage():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())

    stages = [stage() for _ in range(16)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


# Leaks


def test_forward_without_backward_frees_everything(setting):
    """Users compute a metric, forget `no_grad`, and never call backward."""

    def step(model, x):
        return loss_of(model(x)).item(), backprop(model, x)

    same_as_plain(setting, tower, step)

    model, x = memfit.optimize(tower(), **SETTINGS[setting]), rows()
    backprop(model, x)
    held = held_bytes(lambda: [model(x).sum().item() for _ in range(3)])
    assert_bytes(held, ACTIVATION / 2, "what three forgotten calls hold")


def test_exception_in_forward_leaves_nothing_behind(setting):
    """Users catch an error from a bad batch, skip the batch, and train on."""

    class Checked(nn.Module):
        broken = False

        def forward(self, x):
            if self.broken:
                raise FloatingPointError("bad batch")
            return x

    def build():
        return tower().insert(8, Checked())

    def skip_bad_batch(model, x):
        model[8].broken = True
        with pytest.raises(FloatingPointError, match="bad batch"):
            model(x)
        model[8].broken = False

    def step(model, x):
        skip_bad_batch(model, x)
        torch.func.grad(torch.sin)(torch.ones(()))  # raises if saved-tensor hooks are still on
        return backprop(model, x)

    same_as_plain(setting, build, step)

    model, x = memfit.optimize(build(), **SETTINGS[setting]), rows()
    backprop(model, x)
    assert_bytes(held_bytes(lambda: skip_bad_batch(model, x)), ACTIVATION / 2, "what it holds")


# Side effects happen once


def test_batch_norm_statistics_update_once(setting):
    """Users train with batch norm, and later evaluate with its running statistics."""
    same_as_plain(setting, convnet, batch=images)


def test_key_value_cache_grows_once(setting):
    """Users leave a decoder's cache on while training, so each layer appends to it."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(WIDTH, 2 * WIDTH)
            self.block = Block(nn.GELU())

        def forward(self, x, cache):
            query, entry = self.project(x).view(16, 1, -1, 2 * WIDTH).chunk(2, dim=-1)
            cache.append(entry.clone())
            past = torch.cat(cache, dim=2)
            return self.block(x + F.scaled_dot_product_attention(query, past, past).view_as(x))

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Attention() for _ in range(6))

        def forward(self, x, caches):
            for layer, cache in zip(self.layers, caches, strict=True):
                x = layer(x, cache)
            return x.mean(dim=1)

    def step(model, x):
        caches = [[torch.randn(16, 1, 4, WIDTH)] for _ in model.layers]
        loss_of(model(x, caches)).backward()
        return caches

    with fixed_order():
        same_as_plain(setting, Decoder, step, saves=["min"])  # the caller holds the caches


# Frozen weights


def test_adapters_on_a_frozen_model(setting):
    """Users train low-rank adapters alone; no input and no embedding requires a gradient."""

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
            self.down, self.up = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

        def forward(self, x):
            return x + F.gelu(self.base(x) + self.up(self.down(x)))

    def build():
        embedding = nn.Embedding(100, WIDTH).requires_grad_(False)
        head = nn.Linear(WIDTH, 4).requires_grad_(False)
        return nn.Sequential(embedding, *(Adapted() for _ in range(14)), head)

    same_as_plain(setting, build, batch=lambda: torch.randint(100, (ROWS,)))


def test_input_gradients_of_a_frozen_network(setting):
    """Users want a saliency map. Backward needs little here, so even `recompute=False` saves."""
    same_as_plain(
        setting,
        lambda: convnet().eval().requires_grad_(False),
        batch=lambda: images().requires_grad_(),
        saves=SETTINGS,
    )


# Routing


def test_top_k_routing(setting):
    """Users train a mixture of experts, whose shares of the batch differ at every step."""

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 3)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
            self.register_buffer("load", torch.zeros(3))

        def forward(self, x):
            # Busy experts are made less attractive, so routing again would route differently.
            weights, choices = (self.router(x) - self.load / ROWS).softmax(-1).topk(2)
            output = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                token, rank = torch.where(choices == number)
                self.load[number] += len(token)
                output.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
            return output

    same_as_plain(setting, lambda: tower(Experts, depth=6))


# Distributed training


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    backend = dist.get_default_backend_for_device(device_type())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_with_a_block_used_twice(setting):
    """Users share a block between layers under DDP, which must see each gradient just once."""

    def build():
        model = tower()
        model[7] = model[2]
        model[0].unused = nn.Parameter(torch.zeros(3))
        return model

    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    same_as_plain(setting, build, wrap=wrap)


# Budgets


def test_tighter_budget_never_raises_the_peak():
    """Users who run out of memory lower the budget, and expect that to help."""
    expected, plain = train(lambda: tower(depth=16))
    peaks = {}
    for budget in (0.9, 0.7, 0.5, 0.35, "min"):
        actual, peaks[budget] = train(lambda b=budget: memfit.optimize(tower(depth=16), budget=b))
        assert_identical(actual, expected)
    least = peaks.pop("min")
    for share, peak in peaks.items():
        assert_bytes(peak, NO_LARGER * share * plain, f"the peak at budget={share}")
        assert_bytes(least, NO_LARGER * peak, f"the least peak, beside that of budget={share},")


def test_budget_holds_from_the_first_step():
    """Users have a model that does not fit, so it cannot be run plainly even once."""
    model, x = tower(depth=16), rows()
    twin = copy.deepcopy(model)
    expected, plain = measured(backprop, twin, x)
    actual, peak = measured(backprop, memfit.optimize(model, budget=plain // 2), x)
    assert_identical(snapshot(actual), snapshot(expected))
    assert_bytes(peak, NO_LARGER * plain / 2, "the first peak")  # the loss is outside the budget


# Mixed precision


def test_autocast_with_a_shared_weight(setting):
    """Users reuse a layer under autocast, which casts its weight once and caches the cast."""

    def build():
        shared = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        return tower(lambda: shared)

    def step(model, x):
        with torch.autocast(device_type(), torch.bfloat16):
            output = model(x)
        loss_of(output).backward()
        return output

    same_as_plain(setting, build, step)


# Randomness


def test_dropout(setting):
    """Users rely on dropout's masks, and on the random numbers that come after them."""

    def step(model, x):
        output = model(x)
        loss_of(output + torch.randn_like(output)).backward()
        return output, torch.rand(3)

    def build():
        return tower(lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.3)))

    same_as_plain(setting, build, step, saves=SETTINGS)


def test_noise_from_a_private_generator(setting):
    """Users draw noise from a `torch.Generator` of their own."""

    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator(device_type()).manual_seed(7)

        def forward(self, x):
            return F.gelu(x * torch.rand(x.shape, generator=self.generator))

    def step(model, x):
        return backprop(model, x), [block.middle.generator.get_state() for block in model[:-1]]

    same_as_plain(setting, lambda: tower(Noise), step)


# Python state


def test_adapter_switched_before_backward(setting):
    """Users run one input per adapter, and backpropagate the sum of the losses."""

    class Adapters(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.ParameterDict({name: torch.rand(WIDTH) for name in "ab"})
            self.active = "a"

        def forward(self, x):
            return F.gelu(x * self.scales[self.active])

    def step(model, x):
        losses = []
        for name in "ab":
            for block in model[:-1]:
                block.middle.active = name
            losses.append(loss_of(model(x)))
        sum(losses).backward()
        return losses

    same_as_plain(setting, lambda: tower(Adapters), step)


# Writes in place


def test_writes_in_place(setting):
    """Users write `+=`, assign to slices, and pass `inplace=True`."""

    class Thrifty(Block):
        def forward(self, x):
            hidden = self.first(x)
            before = hidden + 1  # reads what the next lines overwrite
            hidden[:, ::2] *= 0.5
            hidden[:8] = 0
            output = self.second(self.middle(hidden) * before.sigmoid())
            output += x
            return output

    def build():
        return nn.Sequential(*(Thrifty(nn.ReLU(inplace=True)) for _ in range(8)), tower(depth=0))

    same_as_plain(setting, build)


def test_rrelu(setting):
    """Users pick RReLU, whose noise is saved for backward before the kernel has filled it."""

    def build():
        return tower().insert(3, nn.RReLU()).insert(7, Block(nn.RReLU(inplace=True)))

    same_as_plain(setting, build)


def test_overwriting_a_saved_activation_raises(setting):
    """Users overwrite a result that backward needs, and count on PyTorch to tell them."""

    class Careless(nn.Module):
        overwrite = False

        def forward(self, x):
            gate = x.sigmoid()
            return gate.mul_(2) if self.overwrite else gate * 2

    def step(model, x):
        model[4].middle.overwrite = True
        with pytest.raises(RuntimeError, match=IN_PLACE):
            backprop(model, x)
        settle(x.device)
        model[4].middle.overwrite = False
        model.zero_grad()
        return backprop(model, x)

    same_as_plain(setting, lambda: tower(Careless), step)


def test_changing_a_weight_before_backward_raises(setting):
    """Users of GANs step an optimizer too early, and count on PyTorch to tell them."""

    def step_too_early(model, x):
        loss = loss_of(model(x))
        with torch.no_grad():
            model[4].second.weight.mul_(0.9)
        loss.backward()

    def step(model, x):
        with pytest.raises(RuntimeError, match=IN_PLACE):
            step_too_early(model, x)
        settle(x.device)
        model.zero_grad()
        return backprop(model, x)

    same_as_plain(setting, tower, step)


def test_input_refilled_before_backward(setting):
    """Users prefetch the next batch into the input's buffer, which plain PyTorch did not save.

    A replay needs the old input. An error about the in-place write is allowed; a wrong gradient
    is not.
    """

    class Normalize(nn.Module):
        def forward(self, x):
            return (x - 0.5) / 2

    def step(model, x):
        loss = loss_of(model(x))
        x.normal_()
        loss.backward()
        return loss

    try:
        same_as_plain(setting, lambda: tower().insert(0, Normalize()), step)
    except (memfit.MemfitError, RuntimeError) as error:
        if setting == "lossless" or not re.search(IN_PLACE, str(error)):
            raise


# Views and addresses


def test_views_of_one_tensor(setting):
    """Users multiply transposed, shifted and expanded views, some with one address and shape."""

    class Views(nn.Module):
        def forward(self, x):
            squares = x.view(-1, WIDTH, WIDTH)
            mixed = (squares * squares.mT).view_as(x)
            shifted = F.pad(x[1:] * x[:-1], (0, 0, 0, 1))
            return torch.tanh(mixed + shifted + x * x[:, 3:4].expand_as(x))

    same_as_plain(setting, lambda: tower(Views, depth=12))


def test_freed_addresses_are_reused(setting):
    """Users make same-sized temporaries in a loop, so new tensors land where old ones were."""

    class Series(nn.Module):
        def forward(self, x):
            total = 0
            for frequency in (1, 2, 3):
                total = total + torch.sin(x * frequency) / frequency
            return total

    same_as_plain(setting, lambda: tower(Series, depth=6))


# More than one backward pass


def test_two_backward_passes_with_retain_graph(setting):
    """Users backpropagate two losses in turn, and get the usual error if they try a third."""

    def step(model, x):
        output = model(x)
        loss_of(output[:, :2]).backward(retain_graph=True)
        loss_of(output[:, 2:]).backward()
        with pytest.raises(RuntimeError, match="second time"):
            output.sum().backward()
        return output

    same_as_plain(setting, lambda: tower(depth=12), step, saves=["min"])


def test_hessian_vector_product(setting):
    """Users differentiate a gradient. The second graph is theirs, so only values are checked."""

    def step(model, x):
        gradients = torch.autograd.grad(loss_of(model(x)), model.parameters(), create_graph=True)
        sum((gradient * torch.randn_like(gradient)).sum() for gradient in gradients).backward()
        return gradients

    same_as_plain(setting, lambda: tower(depth=4), step, saves=[], otherwise=None)


def test_torch_func(setting):
    """Users take gradients with `torch.func`, which forbids saved-tensor hooks."""

    def step(model, x):
        def loss(parameters, sample):
            return loss_of(torch.func.functional_call(model, parameters, sample))

        parameters = {name: p.detach() for name, p in model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x[:2])
        return per_sample, backprop(model, x)

    same_as_plain(setting, lambda: tower(depth=12), step)


# Code that the library cannot see into


def test_function_with_an_outside_kernel(setting):
    """Users wrap a kernel that fills an empty tensor without going through PyTorch."""

    class OutsideTanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            output = torch.empty_like(x)
            np.tanh(outside_view(x), out=outside_view(output))
            ctx.save_for_backward(output)
            return output

        @staticmethod
        def backward(ctx, gradient):
            (output,) = ctx.saved_tensors
            return gradient * (1 - output * output)

    def build():
        model = tower(depth=12)
        model[3] = Block(OutsideTanh.apply)
        model[8] = Block(OutsideTanh.apply)
        return model

    same_as_plain(setting, build)


def test_fused_lstm(setting):
    """Users call `nn.LSTM`, whose kernel returns its workspace only while gradients are on."""

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x.view(8, -1, WIDTH))[0].view_as(x)

    same_as_plain(setting, lambda: tower(lambda: Recurrent(WIDTH, WIDTH), depth=3), saves=[])


def test_tensor_subclass_as_input(setting):
    """Users pass a tensor subclass that carries meaning, and expect it back."""

    class Scan(torch.Tensor):
        pass

    def step(model, x):
        output = model(x.as_subclass(Scan))
        loss_of(output).backward()
        return isinstance(output, Scan), output.as_subclass(torch.Tensor)

    same_as_plain(setting, tower, step)


# Threads


def test_one_model_in_two_threads(setting):
    """Users take gradients for several requests at once, from a pool of threads."""

    def take_turns(x):
        time.sleep(0.001)
        return F.gelu(x)

    def step(model, x):
        def gradients(request):
            return torch.autograd.grad(loss_of(model(request)), model.parameters())

        with ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(gradients, [x, x.flip(0) * 2]))
        return answers, backprop(model, x)  # the meter sees this thread only

    same_as_plain(setting, lambda: tower(lambda: take_turns), step)


# Together with other memory savers


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_model_that_already_checkpoints(setting, use_reentrant):
    """Users optimize a model whose author checkpointed some of its blocks."""

    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=use_reentrant)

    def build():
        return tower(depth=12).insert(3, Checkpointed(nn.Dropout())).insert(9, Checkpointed(F.silu))

    same_as_plain(setting, build)


def test_inside_save_on_cpu(setting):
    """Users already offload saved tensors with hooks of their own. Either party may win."""

    def step(model, x):
        with torch.autograd.graph.save_on_cpu():
            loss = loss_of(model(x))
        loss.backward()
        return loss

    same_as_plain(setting, tower, step, saves=[])


# Saving and copying


def test_model_looks_the_same_from_outside(setting):
    """Users load old checkpoints, and trainers inspect the class and the signature."""
    plain, model = tower(), tower()
    assert memfit.optimize(model, **SETTINGS[setting]) is model
    backprop(model, rows())
    assert type(model) is type(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(model.state_dict()) == list(plain.state_dict())

    def load_checkpoint(model):
        model.load_state_dict(tower().state_dict(), assign=True)
        return model

    same_as_plain(setting, tower, wrap=load_checkpoint)


def test_deepcopy_uses_its_own_weights(setting):
    """Users copy the model to make a teacher, whose weights then go their own way."""

    def step(student, x):
        teacher = copy.deepcopy(student)
        with torch.no_grad():
            teacher[0].first.weight.mul_(0.5)
            target = teacher(x)
        loss_of(student(x) - target).backward()
        return target

    same_as_plain(setting, lambda: tower(depth=16), step)


def test_whole_model_is_pickled(setting):
    """Users `torch.save` the whole model in mid-training, and go on with what they load."""

    def save_and_load(model):
        backprop(model, rows())
        model.zero_grad()
        with io.BytesIO() as file:
            torch.save(model, file)
            assert_bytes(file.tell(), 2**20, "the file")  # the weights are a third of this
            file.seek(0)
            return torch.load(file, weights_only=False)

    same_as_plain(setting, tower, wrap=save_and_load, saves=[])


# Evaluation


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_validation_between_steps(setting, mode):
    """Users validate in eval mode, on a batch of another size, and then train on."""

    def step(model, x):
        with mode():
            score = model.eval()(x[:6]).detach()
        return score, backprop(model.train(), x)

    same_as_plain(setting, convnet, step, batch=images)


def test_a_dispatch_mode_in_the_model_that_changes_what_ops_compute(setting):
    """It is gone by the time of backward, so replays must be of the ops that really ran."""

    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result.bfloat16().float() if func is torch.ops.aten.gelu.default else result

    class RoundedGelu(nn.Module):
        def forward(self, x):
            with Rounding():
                return F.gelu(x)

    same_as_plain(setting, lambda: tower(RoundedGelu))
