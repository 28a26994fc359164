"""What an accelerator changes for the features beside `optimize`."""

import pytest
import torch
from accelerators import simulation
from couplings import additive, backprop, images
from one_by_one import Net, same_as_loop
from oracle import rows, same_as_no_grad, step_peak, tower
from torch import nn

import memfit

pytestmark = pytest.mark.accelerator_only


@torch.no_grad()
def lean_call(model, x):
    return memfit.optimize_inference(model, x)(x)


class Noisy(nn.Module):
    def forward(self, x):
        return x * torch.rand(x.shape)


@pytest.mark.parametrize(
    "run",
    [
        lambda: backprop(additive(2, lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Noisy())), images()),
        lambda: memfit.profile(tower(Noisy, depth=1), rows()),
        lambda: lean_call(tower(Noisy, depth=1).eval(), rows()),
    ],
    ids=["reversible", "profile", "inference"],
)
def test_the_generator_is_never_set(run):
    """After `set_state`, cuDNN's RNNs seed their dropout again and so draw other numbers."""
    simulation().generator_was_set()
    run()
    assert not simulation().generator_was_set()


def test_a_profile_sees_what_is_freed_between_ops():
    model, x = tower(depth=2), rows()
    assert memfit.profile(model, x).peak_bytes == step_peak(model, x)


def test_a_share_for_inference_holds_whatever_the_workspaces():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.MaxPool2d(15)
    model, x = nn.Sequential(*layers).eval(), torch.randn(16, 3, 32, 32)
    plain, peak = same_as_no_grad(model, memfit.optimize_inference(model, x, budget=0.6), x)
    assert peak <= 0.6 * plain


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_per_sample_gradients_of_one_fused_cell(kind):
    model = Net(lambda net, x: net.rnn(x)[0], rnn=kind(4, 6, batch_first=True))
    same_as_loop(model, torch.randn(3, 1, 4))
