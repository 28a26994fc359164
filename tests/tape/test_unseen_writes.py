"""Memory that is written without an op, or that changes between forward and backward."""

import ctypes

import pytest
import torch
from oracle import ROWS, SETTINGS, WIDTH, backprop, forms, images, loss_of, same_as_plain, tower
from torch import nn

import memfit


def raw_copy(target, source):
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def through_numpy(x):
    x = x + 1
    early = x.exp2().detach()
    x.detach().numpy()[::2] *= 0.5
    return x.sin() * early.tanh()


def kernel_fills_an_empty_tensor(x):
    noise = torch.empty_like(x)
    raw_copy(noise, torch.rand_like(x))
    return x * (noise + 1)


class RawInPlace(torch.autograd.Function):
    """Overwrites an input that no op inside it touches, and does not say so."""

    @staticmethod
    def forward(ctx, x, scratch):
        raw_copy(scratch, x * 3)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


def function_writes_to_its_input(x):
    scratch = x.detach() + 1
    return RawInPlace.apply(x, scratch).sin() * scratch.cos()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "middle", [through_numpy, kernel_fills_an_empty_tensor, function_writes_to_its_input]
)
def test_writes_that_no_op_shows(middle, setting):
    same_as_plain(setting, lambda: tower(lambda: middle, depth=4), saves=[])


def test_the_report_says_why_a_tensor_is_pinned():
    model = memfit.optimize(tower(lambda: function_writes_to_its_input, depth=2), budget="min")
    backprop(model, torch.randn(ROWS, WIDTH))
    assert forms(model)["pinned"]
    assert any("custom Function" in row.reason for row in memfit.report(model).rows)


def test_a_buffer_that_each_forward_pass_overwrites():
    def step(model, x):
        (loss_of(model(x)) + loss_of(model(x.flip(0)))).backward()

    def build():
        return tower(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))

    same_as_plain("min", build, step)


def test_running_statistics_that_change_before_backward():
    def build():
        stages = [[nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh()] for _ in range(8)]
        return nn.Sequential(*(layer for stage in stages for layer in stage))

    def step(model, x):
        loss = loss_of(model.eval()(x))
        with torch.no_grad():
            model.train()(x + 1)
        loss.backward()

    same_as_plain("min", build, step, batch=images)


def test_an_output_that_is_overwritten_before_backward():
    class TwoOutputs(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = tower(depth=4)[:-1], tower(depth=4)

        def forward(self, x):
            features = self.first(x)
            return features, self.second(features + 1)

    def step(model, x):
        features, output = model(x)
        features.mul_(0)
        loss_of(output).backward()

    same_as_plain("min", TwoOutputs, step)


def test_an_input_that_numpy_refills_before_backward_raises():
    array = torch.randn(ROWS, WIDTH).numpy()
    model = memfit.optimize(tower().insert(0, nn.Hardtanh()), budget="min")
    backprop(model, torch.from_numpy(array))
    loss = loss_of(model(torch.from_numpy(array)))
    array[5, 5] += 1
    with pytest.raises(memfit.MemfitError, match="modified in place"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:TF32")
def test_settings_that_hold_for_part_of_the_forward_pass():
    class Particular(nn.Conv2d):
        def forward(self, x):
            torch.set_default_dtype(torch.float64)
            noise = torch.rand(x.shape)
            torch.set_default_dtype(torch.float32)
            with torch.backends.mkldnn.flags(enabled=False):
                return super().forward((x * noise).float()).tanh()

    def build():
        return nn.Sequential(*(Particular(8, 8, 3, padding=1) for _ in range(8)))

    same_as_plain("min", build, batch=images, saves=[], otherwise=None)
    assert torch.backends.mkldnn.enabled
    assert torch.get_default_dtype() == torch.float32
