"""A copy of a model runs itself, and a model dies with its last reference."""

import copy
import functools
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from oracle import assert_identical, backprop, device_type, rows, tower
from torch import nn

import memfit
from memfit.training import wrappers


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scale = 1.0

    def forward(self, x):
        return super().forward(x).sin() * self.scale

    def step(self, x):
        return self(x).sum()


def whole(model):
    return memfit.optimize(model)


def method(model):
    model.step = memfit.optimize(model.step)
    return model


def forward_as_a_method(model):
    model.forward = memfit.optimize(model.forward)
    return model


def partial_of_a_method(model):
    model.step = memfit.optimize(functools.partial(Scaled.step, model))
    return model


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def both(model):
    return method(whole(model))


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setattr(Scaled, "__module__", "oracle")
    monkeypatch.setattr(Scaled.step, "__module__", "oracle")
    monkeypatch.setattr(Scaled.forward, "__module__", "oracle")
    monkeypatch.setattr("oracle.Scaled", Scaled, raising=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("wrap", [whole, method, forward_as_a_method, partial_of_a_method, both])
def test_a_deep_copy_trains_itself(wrap, duplicate):
    model = wrap(Scaled())
    twin = duplicate(duplicate(model))
    twin.step(torch.ones(2, 4)).backward()
    assert model.weight.grad is None
    model.step(torch.ones(2, 4)).backward()
    assert_identical(twin.weight.grad, model.weight.grad)


@pytest.mark.parametrize("wrap", [whole, method, forward_as_a_method, both])
def test_a_shallow_copy_reads_its_own_attributes(wrap):
    model, x = wrap(Scaled()), torch.ones(2, 4)
    twin = copy.copy(model)
    twin.scale = 2.0
    assert twin.weight is model.weight
    assert twin.step(x) == 2 * model.step(x)


def test_restoring_a_copy_leaves_the_original_optimized():
    model = whole(Scaled())
    assert vars(memfit.restore(copy.copy(model))).keys() == vars(Scaled()).keys()
    model.step(torch.ones(2, 4)).backward()
    assert memfit.report(model).plans_made == 1


@pytest.mark.parametrize("steps", [0, 3])
def test_a_deleted_model_frees_its_weights_at_once(steps):
    model = memfit.optimize(tower(depth=2), budget="min")
    model.run = memfit.optimize(model.__call__)
    storage = weakref.ref(model[0].first.weight.untyped_storage())
    gc.disable()
    try:
        for _ in range(steps):
            backprop(model, rows())
        del model
        assert storage() is None
    finally:
        gc.enable()


def test_a_wrapper_outlives_its_module_as_a_bound_method_would():
    x = torch.ones(2, 4)
    torch.manual_seed(0)
    expected = Scaled()(x)
    for wrapper in (lambda: whole(Scaled()).forward, lambda: memfit.optimize(Scaled().forward)):
        torch.manual_seed(0)
        assert_identical(wrapper()(x), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickled_method_loads(version):
    path = Path(__file__).parents[1] / f"fixtures/method_v{version}.pt"
    model = torch.load(path, weights_only=False)
    model.to(device_type())
    x = torch.randn(64, 2)
    model.run(x).sum().backward()
    assert memfit.report(model.run).plans_made == 1
    assert memfit.restore(model.run).__self__ is model
    assert_identical(model.run(x), model(x))


def test_a_method_from_a_newer_memfit_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wrappers, "CALLABLE_PICKLE_VERSION", 99)
        data = pickle.dumps(method(Scaled()))
    with pytest.raises(memfit.MemfitError, match="Upgrade memfit"):
        pickle.loads(data)
