"""An optimized model is covered however it is entered."""

import copy
import inspect
import io
import pickle
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from oracle import assert_identical, device_type, rows, snapshot, tower
from outside import staying
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit

pytestmark = pytest.mark.filterwarnings("error:memfit")


def undecorated(method):
    return lambda self, *args: method(self, *args)


class Autoencoder(nn.Module):
    def __init__(self, depth=10):
        super().__init__()
        self.encoder, self.decoder = tower(depth=depth)[:-1], tower(depth=depth)
        self.before_decoder = nn.Linear(64, 64)

    def forward(self, x):
        return self.decode(self.encoder(x))

    @undecorated
    def decode(self, z):
        return self._decode(z)

    def _decode(self, z):
        return self.decoder(self.before_decoder(z))

    def encode_twice(self, x, scale: float = 1.0):
        return self.encoder(self.encoder(x)) * scale

    def fit(self, x):
        for _ in range(2):
            self.decoder(x).sum().backward()


def replaced(model, x):
    model.forward = types.MethodType(lambda self, x: self.encoder(self.encoder(x)), model)
    return model(x)


def wrapped(model, x):
    inner = vars(model).setdefault("inner", model.forward)
    model.forward = lambda x: inner(x).repeat(1, 16).sin().sin().sin().sin()
    return model(x)


WAYS = {
    "replaced": replaced,
    "wrapped": wrapped,
    "decorated method": lambda model, x: model.decode(x),
    "method": lambda model, x: model.encode_twice(x, scale=2.0),
    "submodule": lambda model, x: model.decoder(x),
}


def step(model, way, x):
    model.zero_grad()
    peak = peak_bytes(lambda: WAYS[way](model, x).sum().backward())
    return peak, snapshot([p.grad for p in model.parameters()])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("passage", ["none", "deepcopy", "pickle"])
def test_the_budget_holds_from_the_first_step(way, passage):
    model, x = Autoencoder(), rows()
    plain, expected = step(copy.deepcopy(model), way, x)
    memfit.optimize(model, budget=plain // 2)
    model = copy.deepcopy(model) if passage == "deepcopy" else model
    model = pickle.loads(pickle.dumps(model)) if passage == "pickle" else model
    for _ in range(3):
        peak, actual = step(model, way, x)
        assert peak <= plain // 2 + 2048
        assert_identical(actual, expected)
    assert memfit.report(model).plain_bytes == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_out_of_reach_is_refused(way):
    with pytest.raises(memfit.BudgetError):
        WAYS[way](memfit.optimize(Autoencoder(2), budget="8KiB"), rows())


def test_the_model_looks_the_same_and_is_restored():
    model = Autoencoder(2)
    before = [set(vars(each)) for each in model.modules()]
    keys, signature = list(model.state_dict()), inspect.signature(model.encode_twice)
    memfit.optimize(model, budget="min")
    assert (type(model), list(model.state_dict())) == (Autoencoder, keys)
    assert inspect.signature(model.encode_twice) == signature
    assert model.encode_twice.__name__ == "encode_twice"
    memfit.restore(model)
    assert [set(vars(each)) for each in model.modules()] == before
    assert not any(p._backward_hooks for p in model.parameters())


def test_a_part_that_is_copied_alone_is_plain_and_runs_itself():
    model, x = memfit.optimize(Autoencoder(2), budget="8KiB"), rows()
    assert b"memfit" not in pickle.dumps(model.decoder)
    by_hand = object.__new__(nn.Sequential)
    vars(by_hand).update(vars(model.decoder))
    replica = model.decoder._replicate_for_data_parallel()
    for twin in copy.copy(model.decoder), copy.deepcopy(model.decoder), replica, by_hand:
        twin._modules = {"0": nn.Linear(64, 7)}
        assert twin(x).shape[1] == 7


def test_a_shallow_copy_runs_its_own_methods():
    twin = copy.copy(memfit.optimize(Autoencoder(2), budget="min"))
    twin._modules = twin._modules | {"decoder": nn.Linear(64, 7)}
    assert twin.decode(rows()).shape[1] == 7


def test_a_method_that_trains_is_no_call_but_its_parts_are():
    model = Autoencoder()
    plain = peak_bytes(lambda: model.fit(rows()))
    memfit.optimize(model, budget=0.4).zero_grad()
    assert inspect.ismethod(model.fit)
    assert peak_bytes(lambda: model.fit(rows())) <= 0.55 * plain


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_part_that_a_checkpoint_runs_again_is_no_call(reentrant):
    class Checkpointed(Autoencoder):
        def forward(self, x):
            return checkpoint(staying(self.decoder), self.encoder(x), use_reentrant=reentrant)

    model = memfit.optimize(Checkpointed(3), budget="min")
    model(rows()).sum().backward()
    assert {row.module.split(".")[0] for row in memfit.report(model).rows} <= {"encoder", ""}


def test_a_method_can_have_settings_of_its_own():
    model = memfit.optimize(Autoencoder(3), budget="8KiB")
    model.encode_twice = memfit.optimize(model.encode_twice, budget="min")
    model.encode_twice(rows()).sum().backward()
    assert memfit.report(model.encode_twice).rows


def test_a_pass_through_parameters_with_no_call_warns_once():
    model = memfit.optimize(Autoencoder(2), budget="min")
    with pytest.warns(UserWarning, match="no call of it was seen"):
        F.linear(rows(), model.before_decoder.weight).sum().backward()
    F.linear(rows(), model.before_decoder.weight).sum().backward()


def test_a_model_pickled_in_format_2_has_its_parts_covered():
    data = (Path(__file__).parents[1] / "fixtures/optimized_v2.pt").read_bytes()
    model = torch.load(io.BytesIO(data), weights_only=False).to(device_type())
    model[0](torch.randn(64, 2)).sum().backward()
    assert memfit.report(model).plans_made == 1


def test_generating_and_frozen_parts_are_not_recorded(monkeypatch):
    class Delegates(Autoencoder):
        def complete(self, x):
            return self.decoder.complete(x)

    model = memfit.optimize(Delegates(2), budget="8KiB")
    assert inspect.ismethod(model.complete)
    monkeypatch.setattr("memfit.tape.tape.MAX_OPS", 1)
    model.requires_grad_(False)
    assert model.decoder(rows()).shape == model.decode(rows()).shape
