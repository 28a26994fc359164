"""Writes that no version counter shows, after which a replay would start from other data."""

import ctypes
import io

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    IN_PLACE,
    SETTINGS,
    WIDTH,
    address_of,
    loss_of,
    outside_view,
    rows,
    same_as_plain,
    tower,
)
from torch import nn

import memfit


class ThriftySine(torch.autograd.Function):
    """Its backward writes the input's gradient over the input, as Liger's kernels do."""

    @staticmethod
    def forward(ctx, x, route):
        ctx.save_for_backward(x)
        ctx.route = route
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        result = x.cos() * gradient
        if ctx.route == "op":
            x.copy_(result)
        elif ctx.route == "data":
            x.data.copy_(result)
        else:
            outside_view(x)[:] = outside_view(result)
        return x.detach(), None


class Beside(nn.Module):
    """The other branch is replayed from the tensor that the sine overwrites."""

    def __init__(self, route, saves_it_too=False):
        super().__init__()
        self.route, self.saves_it_too = route, saves_it_too

    def forward(self, x):
        other = F.gelu(x if self.saves_it_too else x * 2).tanh()
        return other + ThriftySine.apply(x, self.route)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("route", ["op", "data", "pointer"])
def test_a_backward_that_overwrites_what_it_saved_spoils_no_replay(route, setting):
    same_as_plain(setting, lambda: tower(lambda: Beside(route)), saves=("min",))


@pytest.mark.parametrize("route", ["data", "pointer"])
def test_other_nodes_that_saved_it_read_the_new_contents_as_in_plain_pytorch(route):
    same_as_plain("min", lambda: tower(lambda: Beside(route, saves_it_too=True)))


def test_other_nodes_that_saved_it_raise_if_the_write_has_counted():
    model = tower(lambda: Beside("op", saves_it_too=True))
    for _ in range(3):
        with pytest.raises(RuntimeError, match=IN_PLACE):
            loss_of(model(rows())).backward()
        memfit.optimize(model, budget="min")


def through_dlpack(tensor):
    view = torch.from_dlpack(tensor.detach()) if tensor.is_cpu else pytest.skip("no DLPack here")
    return lambda: view.mul_(0.5)


def through_an_address(tensor):
    address = address_of(tensor)
    return lambda: ctypes.memset(address, 0, tensor.nbytes)


@pytest.mark.parametrize("take", [through_dlpack, through_an_address])
@pytest.mark.parametrize("target", ["bias", "frozen bias", "input"])
def test_a_pointer_from_before_the_call(target, take):
    model, x = tower(), rows()
    model[0].first.bias.requires_grad_(target != "frozen bias")
    write = take(x if target == "input" else model[0].first.bias)
    loss = loss_of(memfit.optimize(model, budget="min")(x))
    write()
    with pytest.raises(RuntimeError, match=IN_PLACE):
        loss.backward()


@pytest.mark.parametrize("write", ["shuffle", "swap", "signs"])
def test_changes_that_leave_plain_sums_as_they_were(write):
    layers = nn.Sequential(nn.Linear(122, WIDTH), tower())
    lean = memfit.optimize(lambda x: loss_of(layers(x - 0.5)), budget="min")
    x = torch.randn(1024, 122)
    loss = lean(x)
    changed = {"shuffle": x[torch.randperm(1024)], "swap": x.flip(0), "signs": -x}[write]
    x.data.copy_(changed)
    with pytest.raises(RuntimeError, match=IN_PLACE):
        loss.backward()


def test_two_arguments_that_become_one_tensor_in_a_later_call():
    model = tower()

    def loss(x, state):
        y = model(x.sin() * 2)
        state.mul_(0.5)
        return loss_of(y)

    weight, x, lean = model[0].first.weight, rows(), memfit.optimize(loss, budget="min")
    for _ in range(4):
        lean(x, x.clone()).backward()
    expected, actual = (torch.autograd.grad(f(*[x.clone()] * 2), weight) for f in (loss, lean))
    assert torch.equal(actual[0], expected[0])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_weight_can_grow_after_restore(is_frozen):
    model = tower()
    weight = model[4].first.weight.requires_grad_(not is_frozen)
    for _ in range(3):
        loss_of(memfit.optimize(model, budget="min")(rows())).backward()
    memfit.restore(model)
    assert not weight.requires_grad_(False).resize_(2 * WIDTH, WIDTH).zero_().any()
    torch.save(model, io.BytesIO())
