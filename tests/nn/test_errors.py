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


@pytest.mark.parametrize("what", ["input", "weight"])
def test_writes_between_forward_and_backward(what):
    model, x = additive(), images()
    loss = model(x).sum()
    with torch.no_grad():
        (x if what == "input" else model[2].f[3].weight).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


class Counts(nn.Conv2d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Barely(Counts):
    def forward(self, x):
        self.calls += 1
        return nn.Conv2d.forward(self, x) * (1 + 1e-5 * self.calls)


def test_a_branch_that_does_not_repeat_itself():
    with pytest.raises(memfit.MemfitError, match="another result"):
        backprop(additive(4, lambda: Counts(4, 4, 1)), images())


def test_a_branch_that_nearly_repeats_itself_shows_in_the_drift():
    backprop(model := additive(4, lambda: Barely(4, 4, 1)), images())
    assert 0 < model.drift < 1e-3
