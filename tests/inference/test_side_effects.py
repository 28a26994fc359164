"""What a model or its caller changes between calls, and arguments that share memory."""

import copy
import logging
import threading
import warnings
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import memfit
from memfit import optimize_inference

pytestmark = pytest.mark.usefixtures("free_calls")


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(4, 4)
        self.register_buffer("buffer", torch.ones(4))
        self.parameter = nn.Parameter(torch.ones(4), requires_grad=False)
        self.tensor, self.lazy, self.calls = torch.ones(4), None, 0
        self.window, self.table = deque([torch.ones(4)], maxlen=2), {"sum": torch.ones(4)}
        self.object, self.array = SimpleNamespace(tensor=torch.ones(4)), np.zeros(2)
        self.eval()

    def forward(self, x, *more):
        return self.step(self, self.layer(x).tanh(), *more)


def state_of(module):
    names = "tensor", "lazy", "calls", "table"
    plain = {name: getattr(module, name) for name in names}
    return module.state_dict(), plain, list(module.window), vars(module.object), [*module.buffers()]


def rows(count=6):
    return torch.randn(count, 4)


def buffer(m, y):
    m.buffer = m.buffer + y.mean(0)
    return y * m.buffer


def swap(m, y):
    m.buffer, m.tensor = m.tensor + y[0], m.buffer
    return y * m.buffer - m.tensor


def in_place(m, y):
    m.tensor += 1
    m.parameter.data.add_(y[0])
    m.table["sum"].mul_(2)
    m.buffer += 1
    return y * m.tensor + m.table["sum"] + m.buffer + m.parameter


def growing(m, y):
    m.lazy = y if m.lazy is None else torch.cat([m.lazy, y])
    return y + m.lazy.sum(0)


def containers(m, y):
    m.window.append(y[0])
    m.table["sum"] = m.table["sum"] + sum(m.window)
    m.object.tensor = m.object.tensor * 2
    return y + m.table["sum"] + m.object.tensor


def new_buffer(m, y):
    if not hasattr(m, "mask"):
        m.register_buffer("mask", torch.arange(4.0), persistent=False)
    m.lazy = y.shape
    return y * m.mask


def cache_by_text(m, y):
    if (key := f"{y.shape[0]} rows") not in m.table:
        m.table[key] = torch.arange(y.shape[0])[:, None]
    return y + m.table[key]


@pytest.mark.parametrize(
    "step", [buffer, swap, in_place, growing, containers, new_buffer, cache_by_text]
)
def test_what_the_model_sets_is_kept(step):
    plain = nn.Sequential(nn.Identity(), Stateful(step)).eval()
    model = copy.deepcopy(plain)
    lean = optimize_inference(model, rows(), budget="min")
    for count in (6, 6, 3):
        memfit.report(lean)
        assert_close(state_of(model[1]), state_of(plain[1]))
        with torch.no_grad():
            assert_close(lean(x := rows(count)), plain(x))
    assert_close(state_of(model[1]), state_of(plain[1]))


def test_a_counter_is_kept_and_its_cost_is_named():
    def count(m, y):
        m.calls += 1
        return y * m.calls

    model, x = Stateful(count), rows()
    model.lock = threading.Lock()  # so that it can't be copied deeply
    lean = optimize_inference(model, x)
    with pytest.warns(UserWarning, match="changes model.calls at each call"):
        results = [lean(x) for _ in range(4)]
    assert_close(results, [model.layer(x).tanh() * n for n in (1, 2, 3, 4)])
    assert model.calls == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m, y: setattr(m, "parameter", nn.Parameter(y[0])), "model.parameter"),
        (lambda m, y: setattr(m, "layer", nn.Identity()), "model.layer"),
        (lambda m, y: setattr(m, "lazy", SimpleNamespace(y=y)), "model.lazy"),
        (lambda m, y: m.array.fill(1), "model.array"),
        (lambda m, y: setattr(m.buffer, "data", y[0]), r"line \d+ .*\.data"),
    ],
)
def test_what_can_not_be_kept_is_refused_by_name(change, named):
    model = Stateful(lambda m, y: (change(m, y), y)[1])
    before, model.lock = copy.deepcopy(state_of(model)), threading.Lock()
    with pytest.raises(memfit.MemfitError, match=named):
        optimize_inference(model, rows())
    assert_close(state_of(model), before)
    assert not model.array.any()


def test_tensors_that_the_caller_replaces_are_seen():
    def step(m, y):
        return y * m.buffer + m.tensor / len(m.tensor) + (0 if m.lazy is None else m.lazy)

    model, x = Stateful(step), rows()
    model.buffer = model.tensor
    lean = optimize_inference(model, x)
    for name, value in ("buffer", torch.randn(4)), ("tensor", rows()), ("lazy", rows()):
        setattr(model, name, value)
        assert_close(lean(x), model(x))


def test_weights_that_torch_derives_are_not_state():
    class Derived(nn.Module):
        def __init__(self):
            super().__init__()
            with warnings.catch_warnings(action="ignore"):
                self.normed = nn.utils.weight_norm(nn.Linear(4, 4))
            self.pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
            self.recurrent = nn.GRU(4, 4)

        def forward(self, x):
            return self.recurrent(self.pruned(self.normed(x)))[0]

    model, x = Derived().eval(), rows(2)
    lean = optimize_inference(model, x)
    assert_close([lean(x), lean(x)], [model(x), model(x)])
    assert memfit.report(lean).plans_made == 1


def test_an_object_that_the_caller_changes():
    class Options:
        scale = 1.0

        def __init__(self):
            self.shifts, self.bias, self.lock = [0.0], torch.zeros(4), threading.Lock()

    def step(m, y, options, function):
        return function(y * options.scale + sum(options.shifts) + options.bias)

    model, x, options, power = Stateful(step), rows(), Options(), [1]
    arguments = x, options, lambda y: y ** power[0]
    lean = optimize_inference(model, arguments)
    for change in (
        lambda: setattr(Options, "scale", 2.0),
        lambda: options.shifts.append(1.0),
        lambda: setattr(options, "bias", torch.ones(4)),
        lambda: power.insert(0, 2),
        lambda: options.bias.add_(1),
        lambda: None,
    ):
        change()
        assert_close(lean(*arguments), model(*arguments))
    assert memfit.report(lean).plans_made == 5


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_lists_and_dicts_that_the_model_changes(kind):
    def step(m, y, cache, same_list):
        cache["total"] += y[0]
        cache["last"] = y * cache.pop("scale", 1)
        cache["seen"].append(y.sum(0))
        return y + cache["total"] + same_list.pop(0)

    def made():
        seen = [torch.ones(4)]
        return kind(total=torch.zeros(4), scale=2, seen=seen), seen

    model, ours, theirs = Stateful(step), made(), made()
    lean = optimize_inference(model, (rows(), *ours))
    for _ in range(3):
        assert_close(ours, theirs)
        with torch.no_grad():
            assert_close(lean(x := rows(), *ours), model(x, *theirs))
    assert_close(ours, theirs)
    assert ours[0]["seen"] is ours[1]


def test_an_object_that_the_model_changes_is_refused_and_left():
    class Cache:
        def __init__(self):
            self.keys = []

    cache = Cache()
    with pytest.raises(memfit.MemfitError, match=r"changes args\[1\]\.keys"):
        optimize_inference(Stateful(lambda m, y, c: (c.keys.append(y), y)[1]), (rows(), cache))
    assert cache.keys == []


PAIRS = {
    "one tensor": lambda base: (same := base[:6, :4], same),
    "interleaved": lambda base: (base[:6, :4], base[:6, 4:]),
    "apart": lambda base: (base[:6, :4], base.clone()[:6, :4]),
    "overlapping": lambda base: (base[:6, :4], base[1:, :4]),
    "equal views": lambda base: (base[:6, :4], base[:6, :4]),
}


@pytest.mark.parametrize("example", ["one tensor", "interleaved", "apart"])
@pytest.mark.parametrize("writes", [False, True])
def test_arguments_that_share_memory(example, writes):
    model = Stateful(lambda m, y, a, b: (a.mul_(2) if writes else a * 2) + b * y)
    x, base = rows(), torch.randn(7, 8)
    lean = optimize_inference(model, (x, *PAIRS[example](base)), budget="min")
    for name, pair in PAIRS.items():
        if writes and name in ("overlapping", "equal views"):
            with pytest.raises(ValueError, match=r"args\[1\], which shares memory with args\[2\]"):
                lean(x, *pair(base))
        else:
            plain = base.clone()
            assert_close((lean(x, *pair(base)), base), (model(x, *pair(plain)), plain))


def test_an_argument_that_is_a_buffer_which_the_model_writes_to():
    model, x = Stateful(lambda m, y, a: y * m.buffer.add_(1) + a), rows()
    lean = optimize_inference(model, (x, torch.ones(4)))
    with pytest.raises(memfit.MemfitError, match=r"model\.buffer, which shares memory with args"):
        lean(x, model.buffer)
    assert model.buffer.tolist() == [1, 1, 1, 1]


def test_a_fake_op_that_fails_logs_nothing(capfd):
    def step(m, y):
        return y @ y

    records, logger = [], logging.getLogger("torch._subclasses.fake_tensor")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        with pytest.raises(memfit.MemfitError, match="reduction dim"):
            optimize_inference(Stateful(step), rows())
    finally:
        logger.removeHandler(handler)
    assert (records, *capfd.readouterr()) == ([], "", "")
