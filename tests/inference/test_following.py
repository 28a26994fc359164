"""A lean module follows its model: submodules, attributes, globals, and the state of torch."""

import contextvars
import copy
import functools
import gc
import os
import random
import sys
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from switches import assigned
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import memfit
from memfit import optimize_inference

SCALE, CALLS, SEEN = 1.0, 0, {}
SHIFT = None
THIS = sys.modules[__name__]


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    for name, value in {"SCALE": 1.0, "CALLS": 0, "SEEN": {}, "SHIFT": torch.ones(())}.items():
        monkeypatch.setitem(globals(), name, value)


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def nested(depth):
    return SimpleNamespace(inner=nested(depth - 1) if depth else None, gain=1.0)


def innermost(config):
    return innermost(config.inner) if config.inner else config


class Net(nn.Module):
    temperature = 1.0

    def __init__(self, step=lambda m, y: y):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU()), nn.Linear(4, 3)
        self.step, self.gain, self.gain_1 = step, 1.0, 1.0
        self.config, self.slotted, self.array = nested(12), Slotted(), np.ones(2)
        self.shifts, self.table, self.active = [0.0], {"bias": torch.zeros(3)}, {"a"}
        self.eval()

    def forward(self, x):
        return self.step(self, self.head(self.body(x)))


def rows():
    return torch.randn(6, 4)


def plans(lean):
    return memfit.report(lean).plans_made


def reads_everything(m, y):
    y = y * m.gain * innermost(m.config).gain * m.slotted.gain * float(m.array[0]) / m.temperature
    return (y + sum(m.shifts) + m.table["bias"] + len(m.active)) * SCALE + SHIFT


def wrap_forward(m, patch):
    forward = m.head.forward
    m.head.forward = lambda x: forward(x) * 2


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


CHANGES = {
    "head": lambda m, patch: setattr(m, "head", nn.Linear(4, 3).eval()),
    "activation": lambda m, patch: m.body.__setitem__(1, nn.Tanh().eval()),
    "appended": lambda m, patch: m.body.append(nn.Tanh().eval()),
    "no bias": lambda m, patch: setattr(m.head, "bias", None),
    "slope": lambda m, patch: setattr(m.body[1], "negative_slope", 0.5),
    "attribute": lambda m, patch: setattr(m, "gain", 2.0),
    "config": lambda m, patch: setattr(innermost(m.config), "gain", 2.0),
    "slot": lambda m, patch: setattr(m.slotted, "gain", 2.0),
    "array": lambda m, patch: m.array.fill(2),
    "list": lambda m, patch: m.shifts.append(1.0),
    "dict": lambda m, patch: m.table.update(bias=torch.ones(3)),
    "set": lambda m, patch: m.active.add("b"),
    "class attribute": lambda m, patch: patch.setattr(Net, "temperature", 2.0),
    "shadowed": lambda m, patch: setattr(m, "temperature", 2.0),
    "global": lambda m, patch: patch.setitem(globals(), "SCALE", 2.0),
    "global tensor": lambda m, patch: patch.setitem(globals(), "SHIFT", torch.zeros(3)),
    "global function": lambda m, patch: patch.setitem(globals(), "innermost", lambda c: Slotted(3)),
    "forward": wrap_forward,
    "class": lambda m, patch: setattr(m.head, "__class__", Doubled),
    "method": lambda m, patch: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x),
    "functional": lambda m, patch: patch.setattr(F, "leaky_relu", lambda x, *_: x),
    "parametrized": lambda m, patch: parametrize.register_parametrization(
        m.head, "weight", nn.Tanh()
    ).eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, monkeypatch):
    model, x = Net(reads_everything), rows()
    lean = optimize_inference(model, x, split=False)
    before = lean(x)
    CHANGES[change](model, monkeypatch)
    assert not torch.equal(model(x), before)
    assert_close([lean(x), lean(x)], [model(x), model(x)], rtol=0, atol=0)
    assert plans(lean) == 2


def test_what_the_code_reaches_indirectly(monkeypatch):
    gains, local, variable = [1.0], threading.local(), contextvars.ContextVar("gain", default=1.0)
    local.gain, factor, size = 2.0, 1.0, torch.tensor(1.0)

    def step(m, y, power=1):
        y = y * gains[0] * factor * local.gain * variable.get() * getattr(m, f"gain_{power}")
        return y * THIS.SCALE * float(os.getenv("NET_GAIN", "1")) * float(size) * size.tolist()

    def rebind():
        nonlocal factor
        factor = 3.0

    model, x = Net(step), rows()
    lean = optimize_inference(model, x)
    for change in (
        lambda: None,
        lambda: gains.insert(0, 2.0),
        rebind,
        lambda: setattr(local, "gain", 5.0),
        lambda: variable.set(2.0),
        lambda: setattr(model, "gain_1", 2.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: monkeypatch.setenv("NET_GAIN", "2"),
        lambda: size.add_(1),
    ):
        change()
        assert_close(lean(x), model(x))


def test_what_no_code_reads_costs_no_export():
    model, x = Net(reads_everything), rows()
    model.history = []
    lean = optimize_inference(model, x)
    for number in range(3):
        model.history.append(number)
        model.requests_served, model.shifts = number, [0.0]
        model.head.weight = nn.Parameter(torch.randn(3, 4))
        assert_close(lean(x), model(x))
    assert plans(lean) == 1


def test_a_steady_call_takes_no_new_snapshot(monkeypatch):
    def step(m, y):
        m.last = y
        return reads_everything(m, y)

    model, x = Net(step), rows()
    lean = optimize_inference(model, x)
    lean(x), lean(x)
    monkeypatch.setattr("memfit.inference.guard._Readable", None)
    assert_close(lean(x), model(x))


def test_a_replaced_submodule_is_let_go_of():
    model, x = Net(), rows()
    lean, old = optimize_inference(model, x), weakref.ref(model.head.weight)
    model.head = nn.Linear(4, 7).eval()
    assert_close(lean(x), model(x))
    gc.collect()
    assert old() is None


def test_adapters_are_switched_disabled_and_merged():
    peft = pytest.importorskip("peft")
    config = functools.partial(peft.LoraConfig, target_modules=["head"], init_lora_weights=False)
    model, x = Net(), rows()
    del model.config  # peft takes it for that of a Hugging Face model
    model = peft.get_peft_model(model, config())
    model.add_adapter("second", config())
    lean = optimize_inference(model.eval(), x)
    for _ in range(3):
        for name in ("second", "default"):
            model.set_adapter(name)
            assert_close(lean(x), model(x))
        with model.disable_adapter():
            assert_close(lean(x), model(x))
    assert plans(lean) <= 6
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert_close(lean(x), model(x))


def test_variables_that_the_model_sets(monkeypatch):
    last = None

    def step(m, y):
        global CALLS, SHIFT
        nonlocal last
        CALLS, SHIFT, last = 1, SHIFT + y.mean(), y * 2
        SEEN["output"] = Net.temperature = y + SHIFT
        return y + SHIFT

    monkeypatch.setattr(Net, "temperature", 1.0)
    model, shift = Net(step), torch.ones(())
    lean = optimize_inference(model, rows())
    assert (CALLS, SEEN, last, Net.temperature, SHIFT) == (0, {}, None, 1.0, shift)
    for _ in range(3):
        y = model.head(model.body(x := rows()))
        shift = shift + y.mean()
        assert_close([lean(x), SEEN["output"], Net.temperature], [y + shift] * 3)
        assert_close([CALLS, SHIFT, last], [1, shift, y * 2])
    assert plans(lean) == 2


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda m, y: y * random.random(), "random state of random"),
        (lambda m, y: y * np.random.rand(), "random state of numpy.random"),
        (lambda m, y: SEEN.setdefault("y", SimpleNamespace(y=y)).y, "SEEN"),
    ],
)
def test_what_can_not_be_repeated_is_refused_and_undone(step, named):
    model, x, before = Net(step), rows(), (random.getstate(), np.random.get_state()[2])
    with pytest.raises(memfit.MemfitError, match=named):
        optimize_inference(model, x)
    assert (random.getstate(), np.random.get_state()[2]) == before
    assert not SEEN


def test_no_fake_tensor_stays_in_a_cache():
    ramp = functools.cache(lambda size: torch.arange(size))
    model, x = Net(lambda m, y: y + ramp(3)), rows()
    parametrize.register_parametrization(model.head, "weight", nn.Tanh()).eval()
    with parametrize.cached():
        assert_close(optimize_inference(model, x)(x), model(x))
    assert type(ramp(3)) is torch.Tensor


def test_a_precision_for_convolutions_alone():
    """torch.export by itself raises at this, and leaves oneDNN off."""
    model, x, conv = nn.Linear(3, 3).eval(), torch.randn(4, 3), torch.backends.cudnn.conv
    with assigned(conv, "fp32_precision", "ieee"):
        assert_close(optimize_inference(model, x)(x), model(x))
        assert (conv.fp32_precision, torch.backends.mkldnn.enabled) == ("ieee", True)
    assert torch.backends.cudnn.allow_tf32


def test_the_settings_of_torch():
    def step(m, y):
        return y + torch.full((3,), 0.1) + torch.is_inference_mode_enabled()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    model, x = Net(step), rows()
    lean = optimize_inference(model, x)
    with torch.inference_mode():
        assert_close(lean(x), model(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(lean(x), model(x))
    finally:
        torch.set_default_dtype(torch.float32)
    with Watching(), pytest.raises(memfit.MemfitError, match="Watching is a TorchFunctionMode"):
        lean(x)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, total: total.add_(y) * 2,
        lambda y, total: torch.add(total, y, out=total).sum(0),
        lambda y, total: (total[:, 1:].mul_(y[:, 1:]), y)[1],
        lambda y, total: total.data.copy_(y).relu_() + 1,
    ],
)
def test_a_write_to_an_argument_reaches_the_caller(write, free_calls):
    class Accumulating(Net):
        def forward(self, x, total):
            return write(super().forward(x), total)

    model, ours = Accumulating(), torch.randn(6, 3)
    plain = copy.deepcopy(ours)
    lean = optimize_inference(model, (rows(), ours), budget="min")
    for _ in range(2):
        with torch.no_grad():
            assert_close((lean(x := rows(), ours), ours), (model(x, plain), plain))
