"""Updates in backward give the plain loop's weights, or an error that says why they can't."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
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


FORWARDS = {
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
    "GradScaler": scaled,
    "'lr' was changed": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5),
    "'state' was changed": lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "with no step": lambda _, optimizer: optimizer.zero_grad(),
    "cleared or replaced": lambda model, _: model.zero_grad(set_to_none=False),
    "would have skipped": lambda model, _: (model.zero_grad(), batch_loss(model).backward()),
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
    """Its forward pass may have read weights that are updated already."""
    model = layers()
    optimizer = lean(model)
    batch_loss(model[0]).backward()
    with pytest.raises(memfit.MemfitError, match="accumulated"):
        model[1](model[0](torch.randn(2, 12)).detach()).sum().backward()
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
