"""Updates in backward give the plain loop's weights, or an error that says why they can't."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from meter import settle
from oracle import assert_identical, snapshot
from stepping import batch_loss, layers, same_as_plain_step, steps
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import memfit


def lean(model, kind=optim.Adam):
    return memfit.optimize_step(kind(model.parameters(), lr=0.05), in_backward=True)


def still_held(model):
    return [name for name, p in model.named_parameters() if type(p.grad) is torch.Tensor]


def teacher_first(model, x):
    """The last layers are read once more, long before the use that gives them their gradients."""
    for early, late in zip(model[:3], model[3:], strict=True):
        with torch.no_grad():
            gate = late(x)
        x = early(x) * gate
    return model[3:](x)


def gated_region(model, x, is_reentrant, read=lambda layer, x: layer(x)):
    """The region runs again after the last layer has had its gradient, and reads that layer."""

    def region(x):
        with torch.no_grad():
            gate = read(model[5][0], x).sigmoid()
        return model[1](x) * gate

    return model[2:](checkpoint(region, model[0](x), use_reentrant=is_reentrant))


def nested_regions(model, x):
    inner = partial(gated_region, model, is_reentrant=False)
    return checkpoint(inner, x.requires_grad_(), use_reentrant=True)


def tied_around_a_region(model, x):
    for layer in model[:2]:
        x = checkpoint(model[2], layer(model[2](x)), use_reentrant=True)
    return model[2:](x)


def region_that_ends_in_a_bias(model, x):
    """The bias has its gradient before the region runs again."""

    def region(x):
        bias = model[5][0].bias
        return (model[1](x) * bias.detach().cos()).tanh() + bias

    return checkpoint(region, model[0](x), use_reentrant=False)


FORWARDS = {
    "gated region": partial(gated_region, is_reentrant=False),
    "gated reentrant region": partial(gated_region, is_reentrant=True),
    "region reads data": partial(
        gated_region, is_reentrant=False, read=lambda layer, x: x @ layer.weight.data
    ),
    "region reads a list": partial(
        gated_region, is_reentrant=False, read=lambda layer, _: torch.stack([layer.bias]).sum(0)
    ),
    "nested regions": nested_regions,
    "tied around a region": tied_around_a_region,
    "region that ends in a bias": region_that_ends_in_a_bias,
    "teacher": teacher_first,
    "detach": lambda model, x: model[1:](model[0](x) @ model[5][0].weight.detach()),
    "data": lambda model, x: model[1:](model[0](x) @ model[5][0].weight.data),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: model[4:](
        checkpoint(model[1:4], model[0](x), use_reentrant=True)
    ),
    "twice": lambda model, x: model(x) + model(x.flip(0)),
}


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_no_weight_changes_while_backward_still_needs_it(name, optimized):
    def loop(change):
        model = layers(depth=6)
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        call = partial(FORWARDS[name], model)
        if optimized and "step" in vars(optimizer):
            call = memfit.optimize(call, planner=lambda problem: memfit.plan.Plan())
        return steps(model, optimizer, 4, lambda _: batch_loss(call, rows=512))

    same_as_plain_step(loop, in_backward=True)


@pytest.mark.parametrize("budget", [None, "min", 0.7])
def test_each_gradient_is_freed_also_while_a_state_dict_is_held(budget):
    model = layers(depth=6)
    optimizer, held = lean(model), []
    if budget:
        memfit.optimize(model, budget=budget, max_slowdown=50)
    for _ in range(4):
        batch_loss(model, rows=2048).backward()
        assert not still_held(model)
        optimizer.step()
        optimizer.zero_grad()
        held[:] = [model.state_dict()]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_layers_are_updated_in_backward(is_reentrant):
    model = layers(depth=4)
    optimizer = lean(model)
    for _ in range(2):
        x = model[0](torch.randn(6, 12))
        for layer in model[1:]:
            x = checkpoint(layer, x, use_reentrant=is_reentrant)
        x.sum().backward()
        assert not still_held(model)
        optimizer.step()
        optimizer.zero_grad()


def test_a_retained_graph_with_a_reentrant_region():
    def loop(change):
        model = layers()
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        loss = checkpoint(model[1:], model[0](torch.randn(6, 12)), use_reentrant=True).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        return model.state_dict()

    same_as_plain_step(loop, in_backward=True)


def test_autograd_is_left_as_it_was():
    def parts():
        function = torch.utils.checkpoint.CheckpointFunction
        hook = torch.utils.checkpoint._checkpoint_hook
        return torch.autograd._engine_run_backward, function.forward, function.backward, hook

    settle(torch.get_default_device())  # its thread may still hold the last test's optimizer
    gc.collect()
    before, model = parts(), layers()
    first, second = lean(model[0]), lean(model[1])
    memfit.restore(first)
    batch_loss(model).backward()
    settle(torch.get_default_device())
    assert type(model[1][0].weight) is not nn.Parameter
    del second
    assert parts() == before
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@pytest.mark.cpu_only("the recursion is the same on any device")
def test_a_deep_graph_is_freed_on_a_small_stack():
    def train():
        optimizer = lean(layer := nn.Linear(2, 2))
        x = layer(torch.ones(2))
        for _ in range(5000):
            x = x.sin()
        x.sum().backward()
        optimizer.step()

    usual = threading.stack_size(2**18)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train).result()
    finally:
        threading.stack_size(usual)


def test_per_sample_clipping_finishes_the_gradients_first():
    def loop(change):
        model = layers()
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        for _ in range(2):
            with memfit.per_sample(model, clip=0.01):
                batch_loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        return steps(model, optimizer)

    same_as_plain_step(loop, in_backward=True)


def test_a_kernel_that_gets_past_a_freed_gradient_raises():
    optimizer = lean(model := layers())
    batch_loss(model).backward()
    with torch._C._DisableTorchDispatch(), pytest.raises(RuntimeError, match="in_backward"):
        model[0][0].weight.grad.clone()
    optimizer.step()


def test_it_warns_if_most_updates_have_to_wait():
    model = layers()
    optimizer, aliases = lean(model), [p.data for p in model.parameters()]
    batch_loss(model).backward()
    assert len(still_held(model)) == len(aliases)
    with pytest.warns(UserWarning, match="could not be updated in backward"):
        optimizer.step()


def doubled(parameter):
    parameter.grad *= 2


def test_hooks_retained_graphs_and_the_norm():
    def loop(change):
        model, norms = layers(), []
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        model[0][0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        model[1][0].weight.register_post_accumulate_grad_hook(doubled)
        for retains in False, True, False:
            loss = batch_loss(model)
            norms.append(torch.autograd.grad(loss, model[2][0].bias, retain_graph=True))
            if retains:
                loss.backward(retain_graph=True)
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), torch.inf, foreach=False))
            optimizer.step()
            model.zero_grad()
        return model.state_dict(), norms

    same_as_plain_step(loop, in_backward=True)


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler(torch.get_default_device().type)
    optimizer.step()
    optimizer.zero_grad()
    scaler.scale(batch_loss(model)).backward()
    scaler.step(optimizer)


MISTAKES = {
    "too late to clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
    "clip them": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1),
    "accumulated": lambda model, _: batch_loss(model).backward(),
    "be accumulated": lambda model, optimizer: (optimizer.step(), batch_loss(model).backward()),
    "after each backward pass": lambda _, optimizer: optimizer.step(),
    "GradScaler": scaled,
    "'lr' was changed": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5),
    "with no step": lambda _, optimizer: optimizer.zero_grad(),
    "cleared or replaced": lambda model, _: model.zero_grad(set_to_none=False),
    "changed again": lambda model, _: model[0][0].weight.detach().mul_(2),
    "only its 2-norm": lambda model, _: model[0][0].weight.grad.abs(),
    "step with a gradient": lambda model, _: optim.SGD(model.parameters()).step(),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_what_comes_too_late_is_an_error(text):
    model = layers()
    optimizer = lean(model)
    batch_loss(model).backward()
    with pytest.raises(memfit.MemfitError, match=f"{text}.*in_backward"):  # noqa: PT012
        MISTAKES[text](model, optimizer)
        optimizer.step()
    memfit.restore(optimizer).zero_grad()
    steps(model, optimizer)


def test_a_second_backward_pass_is_refused_for_other_parameters_too():
    model = layers()
    optimizer = lean(model)
    batch_loss(model[0]).backward()
    with pytest.raises(memfit.MemfitError, match="accumulated"):
        batch_loss(model[1]).backward()
    optimizer.step()


def test_a_newer_optimizer_takes_the_parameters_over():
    def loop(change):
        model = layers()
        optimizers = [change(optim.SGD(model.parameters(), lr=rate)) for rate in (0.5, 0.1)]
        return steps(model, optimizers[1])

    same_as_plain_step(loop, in_backward=True)


@pytest.mark.cpu_only("gloo")
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_ddp_is_refused_before_any_update(wrapped_first, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        before = snapshot((model := layers()).state_dict())
        optimizer = None if wrapped_first else lean(model)
        wrapper = nn.parallel.DistributedDataParallel(model)
        with pytest.raises(memfit.MemfitError, match="DDP"):
            steps(wrapper, optimizer or lean(model))
        assert_identical(snapshot(model.state_dict()), before)


def test_tools_update_no_weight():
    model = layers(128, 8)
    plain = memfit.profile(model, torch.randn(2, 128), optimizer=optim.Adam(model.parameters()))
    optimizer, before = lean(model), snapshot(model.state_dict())
    found = memfit.profile(model, torch.randn(2, 128), optimizer=optimizer)
    assert_identical(snapshot(model.state_dict()), before)
    assert found.peak_bytes < 0.8 * plain.peak_bytes
    batch_loss(model, width=128).backward()
    assert not still_held(model)
