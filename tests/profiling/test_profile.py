import copy
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerators import DWARFED, skip_if_real, skip_if_simulated
from meter import peak_bytes
from oracle import (
    ACTIVATION,
    allocated,
    assert_identical,
    device_type,
    fingerprint_bytes,
    random_state,
    rows,
    snapshot,
    step_peak,
    tower,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit

KINDS = ["parameters", "buffers", "gradients", "activations", "activation_gradients", "workspace"]


def convnet():
    def block():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.1)

    return nn.Sequential(*block(), *block(), *block(), nn.MaxPool2d(2), nn.Flatten())


def images():
    return torch.randn(8, 8, 16, 16)


@pytest.fixture
def free(monkeypatch):
    def feign(nbytes):
        for module in ("profiling.profiler", "runner.limits"):
            monkeypatch.setattr(f"memfit.{module}.available_bytes", lambda device: nbytes)

    return feign


@pytest.mark.parametrize(("build", "batch"), [(tower, rows), (convnet, images)])
def test_the_peak_is_the_meters(build, batch):
    model, x = build(), batch()
    plain, measured = memfit.profile(model, x), step_peak(model, x)
    assert (plain.peak_bytes, plain.predicted, plain.is_optimized) == (measured, False, False)
    assert list(plain.breakdown) == KINDS
    assert sum(plain.breakdown[kind] for kind in KINDS[2:]) == measured
    assert plain.breakdown["parameters"] == sum(p.nbytes for p in model.parameters())
    assert plain.breakdown["buffers"] == sum(b.nbytes for b in model.buffers())
    gradients = sum(allocated(p.nbytes) for p in model.parameters())
    assert plain.timeline[-1].breakdown["gradients"] == gradients

    lean = memfit.profile(memfit.optimize(model, budget=0.7), x)
    assert abs(lean.peak_bytes - step_peak(model, x)) <= fingerprint_bytes()
    assert lean.peak_bytes <= 0.71 * measured
    assert (lean.is_optimized, lean.predicted, lean.plain.predicted) == (True, False, True)
    assert lean.plain.peak_bytes == pytest.approx(measured, rel=0.02)
    assert lean.modules[0].kept_bytes < 0.7 * lean.modules[0].saved_bytes
    assert memfit.profile(memfit.restore(model), x).peak_bytes == measured


def test_what_is_advised_is_what_comes():
    model, x = tower(), rows()
    found = memfit.profile(model, x)
    eval(found.advised, {"memfit": memfit, "model": model})
    peak = [step_peak(model, x) for _ in range(2)][-1]
    assert peak == pytest.approx(found.optimized.peak_bytes, abs=ACTIVATION)
    assert peak < 0.76 * found.peak_bytes


def test_each_byte_has_its_kind():
    model = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(64, 64), nn.Tanh())))
    breakdown = memfit.profile(model, rows(), loss=lambda y: y.sum()).breakdown
    assert breakdown["activations"] // ACTIVATION == 5
    assert breakdown["activation_gradients"] // ACTIVATION == 2
    found = memfit.profile(nn.Conv2d(8, 8, 3), images())
    assert max(entry.breakdown["workspace"] for entry in found.timeline) > 0


@pytest.mark.parametrize("how", ["memfit", "checkpoint", "reentrant"])
def test_recomputed_tensors_are_activations(how):
    model, x = tower(), rows().requires_grad_()

    def checkpointed(x):
        return checkpoint(model, x, use_reentrant=how == "reentrant")

    found = memfit.profile(
        memfit.optimize(model, budget="min") if how == "memfit" else checkpointed, x
    )
    assert any(entry.phase == "recompute" for entry in found.timeline)
    assert max(m.breakdown["activation_gradients"] for m in found.timeline) < 4.1 * ACTIVATION
    assert all(p.grad is None for p in (x, *model.parameters()))


def test_a_module_says_what_it_saves_and_for_which_gradient():
    model = convnet()
    model[8].requires_grad_(False)
    labels = torch.zeros(8, dtype=torch.long)
    found = memfit.profile(model, images(), loss=lambda y: F.cross_entropy(y, labels))
    modules = {row.name: row for row in found.modules}
    assert list(modules) == ["", *map(str, range(14)), "(loss)"]

    def first(name):
        return modules[name].saved[0].slot, modules[name].saved[0].gradients

    assert first("4") == ("input", ("4.weight",))
    assert first("5") == ("input", ("input", "5.weight"))
    assert first("6") == ("result", ("input",))
    assert first("8") == ("input", ())
    assert (modules["8"].saved_bytes, modules["8"].kept_bytes) == (images().nbytes, 0)
    assert "input for no gradient" in str(found)
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()


def test_inference():
    model, x = nn.TransformerEncoderLayer(32, 2, batch_first=True).eval(), torch.randn(4, 64, 32)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = memfit.profile(model, x)
            assert found.peak_bytes == peak_bytes(lambda: model(x))
        assert (found.optimized, found.frontier, found.breakdown["gradients"]) == (None, [], 0)
        assert "Memory against time" not in found._repr_html_()
    assert memfit.profile(model.requires_grad_(False), x).peak_bytes == found.peak_bytes


def test_functions_and_optimized_parts():
    model, x = tower(), rows()
    found = memfit.profile(lambda x, scale: {"loss": scale * model(x).sum()}, x, {"scale": 2})
    assert found.peak_bytes == pytest.approx(step_peak(model, x), abs=64)
    assert found.modules[0].parameter_bytes == sum(p.nbytes for p in model.parameters())
    assert "Sequential.3.first" in [row.name for row in found.modules]
    whole = nn.Sequential(memfit.optimize(model, budget=0.4), nn.Tanh())
    found = memfit.profile(whole, x)
    assert found.is_optimized
    assert found.peak_bytes == step_peak(whole, x) < 0.45 * found.plain.peak_bytes


def test_a_step_that_does_not_fit_is_predicted(free):
    model, x = tower(), rows()
    labels = torch.zeros(len(x), dtype=torch.long)

    def loss(y):
        return F.cross_entropy(y, labels)

    measured = memfit.profile(model, x, loss=loss)
    free(measured.peak_bytes // 2)
    model[0].register_full_backward_pre_hook(lambda *_: pytest.fail("backward ran"))
    found = memfit.profile(model, x, loss=loss)
    assert found.to_dict()["predicted"]
    assert "(predicted)" in repr(found)
    assert found.breakdown == pytest.approx(measured.breakdown, abs=0.01 * measured.peak_bytes)
    assert found.optimized.peak_bytes <= measured.peak_bytes // 2
    assert 'budget="auto"' in str(found)


def test_a_large_loss_is_predicted_too(free):
    skip_if_real(DWARFED)
    model, x = nn.Sequential(tower(depth=2), nn.Linear(4, 1024)), rows()
    labels = torch.zeros(len(x), dtype=torch.long)
    peaks = []
    for nbytes in (2**40, 2**20):
        free(nbytes)
        peaks.append(memfit.profile(model, x, loss=lambda y: F.cross_entropy(y, labels)).peak)
    assert peaks[1].bytes == pytest.approx(peaks[0].bytes, rel=0.02)
    assert peaks[0].module == peaks[1].module == "(loss)"


@pytest.mark.cpu_only("only on the CPU is the meter a profiler")
def test_a_running_profiler_keeps_its_trace():
    model, x = tower(), rows()
    found = []
    peak = peak_bytes(lambda: found.append(memfit.profile(model, x)))
    assert found[0].predicted
    assert 0 < peak < 0.3 * found[0].peak_bytes


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4, max_norm=0.1)
        self.layer = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("history", torch.zeros(1))
        self.loose, self.generator = torch.zeros(1), torch.Generator(device_type())
        self.calls, self.fails = 0, False

    def forward(self, tokens, x):
        self.calls += 1
        self.history = torch.cat([self.history, self.loose.add_(1)])
        noise = torch.rand(4, generator=self.generator) + random.random() + np.random.rand()
        y = F.dropout(self.norm(self.layer(self.table(tokens) + x.relu_() + noise)))
        self.eval()
        if self.fails:
            raise KeyError("the model's own")
        return y


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("tool", ["profile", "graph", "frontier"])
def test_no_trace_is_left(tool, fails):
    model, source = Restless(), torch.randn(8, 4, requires_grad=True)
    model.fails, model.norm.weight.grad = fails, torch.ones(4)
    model.norm.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "data", bias + 1))
    args = torch.arange(8), source.exp() - 1

    def state():
        gradients = [t.grad for t in (source, *model.parameters())]
        draws = random_state(), model.generator.get_state(), random.getstate()
        modes = [module.training for module in model.modules()]
        rest = model.loose, model.calls, np.random.get_state()[1].tolist(), args
        return snapshot([model.state_dict(), gradients, draws, modes, rest])

    before, buffer = state(), model.norm.running_mean
    if fails:
        with pytest.raises(KeyError, match="the model's own"):
            getattr(memfit, tool)(model, args)
    else:
        getattr(memfit, tool)(model, args)
    assert_identical(state(), before)
    assert model.norm.running_mean is buffer
    assert not nn.modules.module._global_forward_pre_hooks
    args[1].sum().backward()
    model.norm.bias.sum().backward()
    assert model.norm.bias.tolist() == [1] * 4


class Custom(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {}),
        (Custom, {}),
    ],
)
def test_an_optimizer_adds_its_memory_and_changes_no_weight(kind, options):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), torch.randn(2, 256)
    optimizer = kind(model.parameters(), **options)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = snapshot([model.state_dict(), optimizer.state_dict()])
    found = memfit.profile(model, x, optimizer=optimizer)
    assert_identical(snapshot([model.state_dict(), optimizer.state_dict()]), before)
    assert "optimizer's state" in str(found)

    def two_steps():
        twin = kind(model.parameters(), **options)
        for _ in range(2):
            twin.zero_grad()
            model(x).sum().backward()
            twin.step()

    assert found.peak_bytes == pytest.approx(peak_bytes(two_steps), rel=0.02)


def test_the_optimizer_is_not_blamed_for_activations():
    model = tower(depth=2)
    optimizer = torch.optim.Adam(model.parameters())
    model(rows()).sum().backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    found = memfit.profile(model, rows(), optimizer=optimizer)
    assert (found.notes, found.breakdown["optimizer_state"] // found.breakdown["parameters"]) == (
        [],
        2,
    )
    assert_identical(snapshot(optimizer.state_dict()), snapshot(before))


def test_sparse_gradients():
    skip_if_simulated("sparse tensors")
    model = nn.Embedding(1000, 8, sparse=True)
    found = memfit.profile(
        model, torch.arange(4), optimizer=torch.optim.SparseAdam(model.parameters())
    )
    assert found.optimizer.state_bytes == 2 * allocated(model.weight.nbytes)


def test_bad_input():
    model, x = tower(depth=1), rows()
    earlier = model[0](x)
    for error, text, target, options in [
        (TypeError, "module or a function", nn.Linear, {}),
        (TypeError, "kwargs must be a dict", model, {"kwargs": [1]}),
        (TypeError, "loss must be a function", model, {"loss": "mse"}),
        (ValueError, r"one element.*\(1024, 4\)", model, {"loss": torch.relu}),
        (TypeError, "an instance such as", model, {"optimizer": torch.optim.Adam}),
        (
            memfit.MemfitError,
            "LBFGS.*closure",
            model,
            {"optimizer": torch.optim.LBFGS(model.parameters())},
        ),
        (memfit.MemfitError, "Call the model once", nn.LazyLinear(4), {}),
        (memfit.MemfitError, "earlier graph", lambda x: model(x * earlier), {}),
    ]:
        with pytest.raises(error, match=text):
            memfit.profile(target, x, **options)
    earlier.sum().backward()
