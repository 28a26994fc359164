import itertools

import numpy as np
import pytest
import torch
from couplings import additive, backprop, branch, images
from torch import nn

import memfit
from memfit.nn import (
    AdditiveCoupling,
    AffineCoupling,
    ReversibleSequential,
    SpaceToChannel,
    is_invertible,
)


def after_one(block):
    return ReversibleSequential(*additive(1), block)


CASES = {
    r"block 0 \(AdditiveCoupling\) splits dimension 1": lambda: additive()(images()[:, :7]),
    "AdditiveCoupling splits": lambda: additive()[0](images()[:, :7]),
    r"Branch g of block 1 \(AdditiveCoupling\) turned shape": lambda: after_one(
        AdditiveCoupling(branch(), nn.Conv2d(4, 4, 3))
    )(images()),
    r"block 1 \(ReLU\) has no inverse": lambda: after_one(nn.ReLU()),
    "ReLU has no inverse": lambda: is_invertible(nn.ReLU(), images()),
    "block 1 .*AffineAdapter": lambda: after_one(AffineCoupling(branch(), branch()))(images()),
    "block 1 .* multiples of 3": lambda: after_one(SpaceToChannel(3))(images()),
    "floating-point": lambda: additive()(images().long()),
    "keyword mask": lambda: additive()(images(), mask=None),
    "keep_every": lambda: additive(keep_every=0),
    "must be modules": lambda: AdditiveCoupling(nn.ReLU, nn.ReLU),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message]()
    assert not memfit._torch.saved_tensor_hooks_are_set()
    assert torch.is_autocast_cache_enabled()


class Counts(nn.Conv2d):
    """Its count is out of memfit's sight."""

    def __init__(self, rate):
        super().__init__(4, 4, 1)
        self.rate, self.count = rate, itertools.count().__next__

    def forward(self, x):
        return super().forward(x) * (1 + self.rate * self.count())


BIT_FOR_BIT = pytest.mark.cpu_only("on an accelerator only a large drift is an error")


@BIT_FOR_BIT
@pytest.mark.parametrize("rate", [1, 1e-6])
def test_a_branch_that_does_not_repeat_itself_gives_no_gradient(rate):
    model = additive(4, lambda: Counts(rate))
    with pytest.raises(memfit.MemfitError, match=r"g of block 3 .* another result"):
        backprop(model, images())
    assert all(weight.grad is None for weight in model.parameters())


def test_a_large_drift_is_an_error_on_any_device():
    with pytest.raises(memfit.MemfitError, match="gave another result"):
        backprop(additive(4, lambda: Counts(1)), images())


@BIT_FOR_BIT
def test_one_element_that_does_not_repeat_gives_no_gradient():
    class Flickers(Counts):
        def forward(self, x):
            y = nn.Conv2d.forward(self, x)
            y.view(-1)[1] += self.rate * self.count()
            return y

    model = additive(4, lambda: Flickers(1e-5))
    with pytest.raises(memfit.MemfitError, match="another result"):
        backprop(model, images())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("options", [{}, {"keep_every": 1}], ids=str)
def test_in_floating_point_it_is_an_error_too(options):
    with pytest.raises(memfit.MemfitError, match="another result"):
        backprop(additive(4, lambda: Counts(1e-2), exact=False, **options), images())


class Reads(nn.Module):
    """With a last layer of zeros, its result doesn't show what it has read."""

    def __init__(self, table, last_is_zero):
        super().__init__()
        self.table, self.first, self.last = table, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        if last_is_zero:
            nn.init.zeros_(self.last.weight)

    def forward(self, x):
        return self.last((self.first(x) + float(self.table[0])).tanh())


@pytest.mark.parametrize("last_is_zero", [False, True])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("depth", [1, 4])
def test_state_that_cannot_be_put_back_gives_no_gradient(depth, exact, last_is_zero):
    table = np.zeros(1)
    model = additive(depth, lambda: Reads(table, last_is_zero), exact=exact)
    loss = model(images()).square().mean()
    table += 0.5
    with pytest.raises(memfit.MemfitError, match="another result"):
        loss.backward()
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("exact", [True, False])
def test_two_buffers_on_one_storage(exact):
    class Aliased(nn.Conv2d):
        def __init__(self):
            super().__init__(4, 4, 1)
            self.register_buffer("written", torch.zeros(8))
            self.register_buffer("read", self.written.view(1, 8))

        def forward(self, x):
            self.written += 1
            return super().forward(x + self.read)

    with pytest.raises(memfit.MemfitError, match="another result"):
        backprop(additive(2, Aliased, exact=exact), images())
