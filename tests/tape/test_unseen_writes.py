"""Memory that is written without an op, or that changes between forward and backward."""

import contextlib
import ctypes

import pytest
import torch
from accelerators import is_real
from oracle import (
    ROWS,
    SETTINGS,
    WIDTH,
    address_of,
    backprop,
    forms,
    images,
    loss_of,
    outside_view,
    rows,
    same_as_plain,
    tower,
)
from torch import nn

import memfit


def raw_copy(target, source):
    ctypes.memmove(address_of(target), address_of(source), source.nbytes)


def through_numpy(x):
    x = x + 1
    early = x.exp2().detach()
    outside_view(x)[::2] *= 0.5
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


@torch.library.custom_op("memfit_tests::sly_double", mutates_args=())
def sly_double(x: torch.Tensor) -> torch.Tensor:
    """Its schema does not tell of the write."""
    return x.data.mul_(0.5) * 2


WRITES = {
    "data =": lambda t: setattr(t, "data", t.data.sign()),
    "data view": lambda t: t.data[::2].mul_(0.5),
    "numpy": lambda t: outside_view(t).clip(-0.1, 0.1, out=outside_view(t)),
    "dlpack": lambda t: torch.from_dlpack(torch.to_dlpack(t.detach())).clamp_(-0.1, 0.1),
    "apply_": pytest.param(
        lambda t: t.detach().view(-1)[:8].apply_(lambda number: number + 1),
        marks=pytest.mark.cpu_only("only the CPU has `apply_`"),
    ),
    "pointer": lambda t: ctypes.memset(address_of(t), 0, t.nbytes // 2),
    "storage": lambda t: t.untyped_storage().fill_(0),
    "custom op": lambda t: sly_double(t.detach()),
}
READS = {
    "numpy": lambda t: outside_view(t).sum(),
    "dlpack": lambda t: torch.from_dlpack(torch.to_dlpack(t.detach())).sum(),
    "pointer": lambda t: t.data_ptr(),
    "tolist": lambda t: t.view(-1)[:4].tolist(),
}


def same_or_refused(*args, **kwargs):
    try:
        same_as_plain(*args, saves=[], otherwise=None, **kwargs)
    except memfit.MemfitError as error:
        assert "modified in place" in str(error)  # noqa: PT017


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "middle", [through_numpy, kernel_fills_an_empty_tensor, function_writes_to_its_input]
)
def test_writes_that_no_op_shows(middle, setting):
    same_as_plain(setting, lambda: tower(lambda: middle, depth=4), saves=[])


@pytest.mark.parametrize("read_again", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_activation_is_written_to_after_it_was_saved(write, read_again):
    def middle(x):
        y = x.sin().cos()
        write(x)
        return (x + y).tanh() if read_again else y

    same_as_plain("min", lambda: tower(lambda: middle, depth=2), saves=[], otherwise=None)


@pytest.mark.parametrize("target", ["input", "weight", "frozen weight"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_source_is_written_to_before_backward(write, target):
    def build():
        model = tower(depth=2).insert(0, nn.Hardtanh())
        model[1].requires_grad_(target != "frozen weight")
        return model

    def step(model, x):
        loss = loss_of(model(x.requires_grad_(target == "frozen weight")))
        write(x if target == "input" else model[1].first.weight)
        loss.backward()

    same_or_refused("min", build, step)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_program_that_only_reads_goes_on_working(read):
    def step(model, x):
        output = model(x)
        for tensor in (x, output, *model.parameters()):
            read(tensor)
        loss_of(output).backward()

    def build():
        model = tower()
        model[3].first.register_forward_hook(lambda _, __, output: (read(output), None)[1])
        return model

    same_as_plain("min", build, step)


def free_and_refill(tensor):
    """As code that shards or offloads does."""
    contents, nbytes = tensor.detach().clone(), tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(nbytes)
    tensor.data.copy_(contents)


def test_storages_can_be_resized_during_a_step():
    def middle(x):
        free_and_refill(x)
        return x.tanh()

    def step(model, x):
        loss = loss_of(model(x))
        for weight in model.parameters():
            free_and_refill(weight)
        loss.backward()

    same_as_plain("min", lambda: tower(lambda: middle, 3), step, saves=[], otherwise=None)


@pytest.mark.parametrize("fails", [False, True])
def test_tensors_that_outlive_a_step_can_grow(fails):
    kept, x = [], rows()
    model = memfit.optimize(tower(nn.Tanh, 2).append(nn.Tanh()), budget="min")
    for module in model.modules():
        module.register_forward_hook(lambda _, __, output: kept.append(output.detach()))
    model[-1].register_forward_hook(lambda *_: 1 / 0 if fails else None)
    with contextlib.suppress(ZeroDivisionError):
        backprop(model, x)
    for tensor in (x, *kept):
        assert tensor.resize_(2 * tensor.numel()).fill_(1).all()


def test_a_fused_optimizer_steps_before_backward():
    def step(model, x):
        backprop(model, x)
        loss = loss_of(model(x))
        torch.optim.Adam(model.parameters(), fused=True).step()
        loss.backward()

    same_or_refused("min", lambda: tower(depth=3), step)


def test_an_inference_tensor_is_refilled_before_backward():
    def step(model, x):
        with torch.inference_mode():
            x = x.clone()
        loss = loss_of(model(x))
        with torch.inference_mode():
            x.normal_()
        loss.backward()

    same_or_refused("min", lambda: tower(depth=3).insert(0, nn.Hardtanh()), step)


def test_a_source_that_changes_between_two_backward_passes():
    def step(model, x):
        loss = loss_of(model(x))
        loss.backward(retain_graph=True)
        outside_view(x)[:] = 0
        loss.backward()

    same_or_refused("min", lambda: tower(depth=3).insert(0, nn.Hardtanh()), step)


def test_running_statistics_that_ordinary_ops_read():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            if self.training:
                return super().forward(x).tanh()
            return ((x - self.running_mean) / self.running_var.sqrt()).tanh()

    def step(model, x):
        (loss_of(model.eval()(x)) + loss_of(model.train()(x))).backward()

    same_as_plain("min", lambda: tower(lambda: Norm(WIDTH), depth=4), step, saves=[])


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_failed_in_place_op_that_the_model_catches(setting):
    def middle(x):
        y = x + 1
        z = y.detach().cos()
        with contextlib.suppress(RuntimeError):
            y += torch.ones(3)
        if not is_real():  # where a bad index would end the process
            with contextlib.suppress(IndexError, RuntimeError):  # it fails halfway
                y.detach().index_fill_(0, torch.tensor([0, ROWS]), 7.0)
        return (y * z).tanh()

    same_as_plain(setting, lambda: tower(lambda: middle, depth=3), saves=[], otherwise=None)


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


@pytest.mark.cpu_only("`from_numpy` makes tensors on the host")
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
