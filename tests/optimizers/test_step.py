"""`optimize_step` gives the plain loop's weights and state, whatever the optimizer."""

import copy
import gc
import io
import warnings
import weakref
from functools import partial

import pytest
import timm.optim
import torch
from accelerators import skip_if_simulated
from meter import peak_bytes
from oracle import assert_identical
from stepping import batch_loss, layers, on_host, same_as_plain_step, steps, weight_bytes
from torch import nn, optim

import memfit
from memfit.device import allocated_bytes
from memfit.optimizers.footprint import Footprint


class Counting(optim.Optimizer):
    """It counts steps in each place where optimizers do, and replaces its state's tensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})
        self.count, self.tensor_count = 0, torch.zeros(())

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.tensor_count += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            scale = self.count + self.tensor_count + self.state["count"] + group["count"]
            for p in filter(lambda p: p.grad is not None, group["params"]):
                last = self.state[p].get("recent", [p.grad * 0])[-1]
                self.state[p]["recent"] = [last, p.grad.clone()]
                p -= group["lr"] * (p.grad + last) / scale


class Noisy(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p -= 0.1 * (p.grad + 0.01 * torch.randn_like(p))


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adamw": optim.AdamW,
    "foreach": partial(optim.Adam, foreach=True, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "tensor lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    **{name: getattr(optim, name) for name in ("Adagrad", "Adafactor", "ASGD", "NAdam", "Rprop")},
    "muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "lion": timm.optim.Lion,
    "adan": timm.optim.Adan,
    "counting": Counting,
}


@pytest.fixture(params=["chunks", "in backward", "host", "files", "in backward, files"])
def options(request, tmp_path):
    offload = tmp_path if "files" in request.param else request.param == "host"
    return {"in_backward": "backward" in request.param, "offload": offload}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_per_parameter_optimizer(name, options):
    if name == "fused":
        skip_if_simulated("fused optimizers")

    def loop(change):
        model = layers()
        return steps(model, change(OPTIMIZERS[name](model.parameters())))

    same_as_plain_step(loop, per_parameter=name == "counting", **options)


@pytest.mark.parametrize("scheduler_is_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_schedulers_groups_and_step_hooks(scheduler_is_first, options):
    def loop(change):
        model, heard = layers(), []
        named = list(model.named_parameters())
        optimizer = optim.AdamW([{"params": named[:2], "weight_decay": 0.5}, {"params": named[2:]}])
        optimizer.register_step_pre_hook(lambda *_: heard.append("before"))
        optimizer.register_step_post_hook(lambda *_: heard.append("after"))
        if not scheduler_is_first:
            change(optimizer)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        if scheduler_is_first:
            change(optimizer)
        for number in range(4):
            if number == 3:
                memfit.restore(optimizer)
            seen = steps(model, optimizer, 1)
            scheduler.step()
        return seen, heard

    same_as_plain_step(loop, **options)


def test_tied_unused_and_unfrozen_parameters_and_zeroed_gradients(options):
    def loop(change):
        model = layers(depth=4)
        model[1][0].weight = model[0][0].weight
        model[2].requires_grad_(False)
        optimizer = change(optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.3))
        for number, depth in enumerate([3, 4, 3, 4, 3]):
            model[2].requires_grad_(number > 1)
            optimizer.step(lambda: batch_loss(model[:depth]).backward())  # noqa: B023
            (model if number % 2 else optimizer).zero_grad(set_to_none=False)
        return steps(model, optimizer)

    same_as_plain_step(loop, **options)


def test_checkpoints_go_to_and_from_a_plain_optimizer(options):
    def saved(optimizer):
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    def loop(change):
        model = layers()
        steps(model, first := change(optim.Adam(model.parameters())))
        second = optim.Adam((model := copy.deepcopy(model)).parameters())
        second.load_state_dict(saved(first))
        steps(model, second)
        steps(model, third := change(optim.Adam(model.parameters(), lr=0.3)))
        held = third.state_dict()  # it is no copy, and loading must not write to it
        third.load_state_dict(saved(second))
        return steps(model, third), on_host(held)

    same_as_plain_step(loop, **options)


def test_sparse_gradients_and_other_memory_formats(options):
    skip_if_simulated("sparse tensors")

    def loop(change):
        table, conv = nn.Embedding(9, 4, sparse=True), nn.Conv2d(3, 5, 2)
        model = nn.ModuleList([table, conv.to(memory_format=torch.channels_last)])
        sparse, dense = optim.SparseAdam(table.parameters()), optim.Adam(conv.parameters())
        for _ in range(3):
            change(sparse), change(dense)
            conv(table(torch.randint(9, (2, 3, 4)))).sum().backward()
            for optimizer in sparse, dense:
                optimizer.step()
                optimizer.zero_grad()
        return on_host([model.state_dict(), sparse.state_dict(), dense.state_dict()])

    same_as_plain_step(loop, **options)


@pytest.mark.cpu_only("the simulated accelerator has no kernel to unscale with")
@pytest.mark.parametrize("fused", [False, True])
def test_clipping_accumulation_and_a_scaler_work_without_in_backward(fused, tmp_path):
    def loop(change):
        model, scaler = layers(), torch.amp.GradScaler("cpu")
        optimizer = change(optim.AdamW(model.parameters(), fused=fused))
        for factor in 1, torch.inf, 1:
            for _ in range(2):
                scaler.scale(factor * batch_loss(model)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return steps(model, optimizer, 0)

    same_as_plain_step(loop, offload=tmp_path)


def test_temporaries_stay_small():
    def peak(change):
        model = layers(256, 16)
        optimizer = change(optim.AdamW(model.parameters(), foreach=True))
        steps(model, optimizer, 1, partial(batch_loss, width=256))
        batch_loss(model, width=256).backward()
        return peak_bytes(optimizer.step) / weight_bytes(model)

    assert peak(memfit.optimize_step) < 0.15 < 0.95 < peak(lambda optimizer: optimizer)


FOOTPRINTS = {
    **{
        name: OPTIMIZERS[name]
        for name in ("sgd", "adamw", "foreach", "Adagrad", "Adafactor", "adan")
    },
    "with a kernel's workspace": OPTIMIZERS["muon"],
    "factored if large": timm.optim.Adafactor,
    "changed at the sixth step": optim.RAdam,
}


@pytest.mark.parametrize("name", FOOTPRINTS)
def test_the_footprint_is_known_before_the_first_step(name):
    device = torch.get_default_device()
    if "workspace" in name and device.type != "cpu":
        pytest.skip("an optimizer's workspaces are measured on the CPU only")
    model = nn.Sequential(nn.Linear(256, 384), nn.Linear(384, 384), nn.Linear(384, 128))
    optimizer = FOOTPRINTS[name](model.parameters())
    parameters = optimizer.param_groups[0]["params"]
    footprint, before = Footprint(optimizer), on_host([model.state_dict(), torch.get_rng_state()])
    state, temporaries = (
        sum(map(footprint.state_bytes, parameters)),
        footprint.step_bytes(parameters),
    )
    assert_identical(on_host([model.state_dict(), torch.get_rng_state()]), before)

    steps(model, optimizer, 5, partial(batch_loss, width=256))
    batch_loss(model, width=256).backward()
    tensors = [
        t for entry in optimizer.state.values() for t in entry.values() if torch.is_tensor(t)
    ]
    assert state == pytest.approx(sum(t.nbytes for t in tensors), rel=0.01, abs=8192)
    temporaries += allocated_bytes(4, device)  # a scalar, which the loop's slack covers
    assert 0.98 <= (temporaries + 4096) / (peak_bytes(optimizer.step) + 4096) <= 1.6


@pytest.mark.parametrize(
    ("make", "options", "text"),
    [
        (optim.LBFGS, {"offload": True}, "L-BFGS.*per_parameter"),
        (timm.optim.Lamb, {"in_backward": True}, "global gradient norm"),
        (timm.optim.Lamb, {"per_parameter": True}, "global gradient norm"),
        (Noisy, {"in_backward": True}, "in_backward.*Noisy.*per_parameter=True"),
        (Counting, {"offload": True}, "offload.*Counting.*per_parameter=True"),
        (Noisy, {"in_backward": True, "per_parameter": True}, "random numbers"),
        (partial(optim.SGD, differentiable=True), {"in_backward": True}, "differentiable"),
    ],
)
def test_an_optimizer_that_would_give_other_weights_is_refused(make, options, text):
    optimizer = make(layers().parameters())
    before = set(vars(optimizer))
    with pytest.raises(memfit.MemfitError, match=text):
        memfit.optimize_step(optimizer, **options)
    assert set(vars(optimizer)) == before


def test_a_compiled_update_is_compiled_for_the_real_parameters_only():
    shapes = []

    def backend(graph, inputs):
        shapes.append(inputs[0].shape)
        return graph

    update = torch.compile(lambda weight, gradient: weight.sub_(0.1 * gradient), backend=backend)

    class Compiled(optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                update(parameter, parameter.grad)

    model = nn.Linear(64, 64, bias=False)
    optimizer = memfit.optimize_step(Compiled(model.parameters()))
    assert Footprint(optimizer).step_bytes([model.weight]) >= model.weight.nbytes
    steps(model, optimizer, loss=partial(batch_loss, width=64))
    assert shapes == [(64, 64)]


def test_random_draws_keep_their_order():
    def loop(change):
        return steps(model := layers(), change(Noisy(model.parameters())))

    same_as_plain_step(loop, per_parameter=True)


def test_bad_input(tmp_path):
    optimizer = optim.Adam((model := layers()).parameters())
    (tmp_path / "file").touch()
    for error, text, given, options in [
        (TypeError, "an instance such as", optim.Adam, {}),
        (TypeError, "an instance such as", model, {}),
        (TypeError, "True or False", optimizer, {"in_backward": "yes"}),
        (TypeError, "True or False", optimizer, {"per_parameter": 1}),
        (TypeError, "or a folder", optimizer, {"offload": 1}),
        (ValueError, "True for host memory", optimizer, {"offload": "CPU"}),
        (memfit.MemfitError, "No files can be made", optimizer, {"offload": tmp_path / "file/x"}),
    ]:
        with pytest.raises(error, match=text):
            memfit.optimize_step(given, **options)
    with pytest.raises(TypeError, match="optimize_step"):
        memfit.optimize(optimizer)
    assert "step" not in vars(optimizer)


def test_restore_leaves_a_plain_optimizer_and_it_dies_with_its_last_reference(options):
    optimizer = optim.Adam((model := layers()).parameters())
    names = set(vars(optimizer))
    steps(model, memfit.optimize_step(optimizer, **options))
    assert memfit.restore(optimizer) is optimizer
    assert set(vars(optimizer)) == names
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert all(entry["exp_avg"].device == p.device for p, entry in optimizer.state.items())

    steps(model, memfit.optimize_step(optimizer, **options))
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()
    with warnings.catch_warnings(action="error"):
        batch_loss(model).backward()
    assert all(type(p.grad) is torch.Tensor for p in model.parameters())
