"""A write between forward and backward gives the gradient of stored activations, or an error."""

import ctypes

import pytest
import torch
from couplings import additive, images, same_as_stored
from oracle import loss_of, outside_view
from torch import nn

import memfit
from memfit.nn import tensor_snapshot


class Reads(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.register_buffer("shift", torch.randn(4, 8, 8))
        self.register_buffer("scale", torch.rand(4, 8, 8))
        self.register_buffer("queue", torch.zeros(64))
        self.offset = torch.randn(8)

    def forward(self, x, mask):
        return super().forward((x + self.shift + self.offset + mask).tanh()) * self.scale


def with_version(tensor):
    with torch.no_grad():
        tensor.add_(1e-4)


def by_fused_optimizer(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.SGD([tensor], lr=1e-4, fused=True).step()
    tensor.grad = None


WRITES = {
    "with a version": with_version,
    "data": lambda tensor: tensor.data.add_(1e-4),
    "data assigned": lambda tensor: setattr(tensor, "data", tensor.data + 1e-4),
    "data transposed": lambda tensor: setattr(tensor, "data", tensor.data.transpose(0, 1)),
    "numpy": lambda tensor: outside_view(tensor).__imul__(1.0001),
    "fused optimizer": by_fused_optimizer,
}
TARGETS = {
    "weight": lambda model, x, mask: model[1].f.weight,
    "input": lambda model, x, mask: x,
    "keyword": lambda model, x, mask: mask,
    "shift": lambda model, x, mask: model[1].f.shift,
    "scale": lambda model, x, mask: model[1].f.scale,
    "queue": lambda model, x, mask: model[1].f.queue,
    "offset": lambda model, x, mask: model[1].f.offset,
}


def step_with(write, target):
    def step(model, x):
        mask = torch.randn(8, 8)
        loss = loss_of(model(x, mask=mask))
        write(TARGETS[target](model, x, mask))
        loss.backward()

    return step


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["weight", "keyword", "shift"])
def test_what_is_too_large_to_copy_is_refused(write, target, monkeypatch):
    monkeypatch.setattr(tensor_snapshot, "ALWAYS_COPIED_BYTES", 0)
    with pytest.raises(memfit.errors.OverwrittenError, match="inplace"):
        step_with(WRITES[write], target)(additive(2, Reads), images())


@pytest.mark.parametrize("write", ["with a version", "data", "numpy"])
def test_a_write_to_the_input_is_refused(write):
    with pytest.raises(memfit.errors.OverwrittenError, match="input"):
        step_with(WRITES[write], "input")(additive(2, Reads), images())


@pytest.mark.parametrize("write", ["data", "data assigned", "numpy"])
@pytest.mark.parametrize("target", ["shift", "scale", "offset"])
def test_small_buffers_and_attributes_may_change(write, target):
    same_as_stored(additive(2, Reads), images(), step_with(WRITES[write], target))


def test_a_saved_buffer_with_a_new_version_is_refused_as_in_plain_pytorch():
    with pytest.raises(RuntimeError, match="inplace"):
        step_with(with_version, "scale")(additive(2, Reads), images())


def test_a_large_buffer_that_no_branch_reads_may_change(monkeypatch):
    monkeypatch.setattr(tensor_snapshot, "ALWAYS_COPIED_BYTES", 0)
    same_as_stored(additive(2, Reads), images(), step_with(with_version, "queue"))


@pytest.mark.parametrize("target", ["weight", "input", "keyword", "shift"])
def test_reading_does_no_harm(target, monkeypatch):
    monkeypatch.setattr(tensor_snapshot, "ALWAYS_COPIED_BYTES", 0)
    step = step_with(lambda tensor: (tensor.data_ptr(), outside_view(tensor).sum()), target)
    same_as_stored(additive(2, Reads), images(), step)


def test_a_weight_may_move_to_other_memory():
    step = step_with(lambda tensor: setattr(tensor, "data", tensor.data.clone()), "weight")
    same_as_stored(additive(2, Reads), images(), step)


class Observes(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.register_buffer("top", torch.ones(4, 1, 1))

    def forward(self, x):
        self.top.data.lerp_(x.detach().abs().amax(), 0.01)
        return super().forward(x) / self.top.clone()


@pytest.mark.parametrize("limit", [0, tensor_snapshot.ALWAYS_COPIED_BYTES])
def test_a_branch_that_updates_a_buffer_without_a_version(limit, monkeypatch):
    monkeypatch.setattr(tensor_snapshot, "ALWAYS_COPIED_BYTES", limit)
    shared = Observes()
    same_as_stored(additive(2, lambda: shared))


def test_statistics_that_a_later_call_updates():
    def step(model, x):
        (loss_of(model.eval()(x)) + loss_of(model.train()(x))).backward()

    same_as_stored(additive(2), images(), step)


def through_pointer(tensor):
    first = ctypes.c_float.from_address(tensor.data_ptr())
    return lambda: setattr(first, "value", first.value + 1e-4)


def through_dlpack(tensor):
    alias = torch.from_dlpack(tensor.detach())
    return lambda: alias.add_(1e-4)


@pytest.mark.cpu_only("it writes to the host's memory")
@pytest.mark.parametrize("take", [through_pointer, through_dlpack])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_write_through_a_pointer_from_before_the_forward_pass(take, is_frozen):
    model, x = additive(2, exact=False), images().requires_grad_()
    write = take(model[1].f[3].weight.requires_grad_(not is_frozen))
    write()
    loss_of(model(x)).backward()
    write()  # between steps it does no harm
    loss_of(model(x)).backward()
    loss = loss_of(model(x))
    write()
    with pytest.raises(memfit.errors.OverwrittenError, match="weight"):
        loss.backward()
