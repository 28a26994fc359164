"""Hooks on blocks fire and take effect as they do in `nn.Sequential`."""

import contextlib
import copy

import pytest
import torch
from couplings import additive, backprop, branch, images, outcome, same_as_stored
from oracle import assert_identical, held_bytes, loss_of, measured
from torch import nn
from torch.nn.modules import module as every_module

import memfit
from memfit.nn import (
    AdditiveCoupling,
    AffineAdapter,
    AffineCoupling,
    ReversibleSequential,
    SpaceToChannel,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*backward hook")


def smooth(width=4):
    return nn.Sequential(nn.Conv2d(width, width, 1), nn.Tanh(), nn.Dropout(0.1))


class Doubles(AdditiveCoupling):
    def forward(self, x):
        return 2 * super().forward(x)


def coupling(kind=AdditiveCoupling, width=4):
    return kind(smooth(width), smooth(width))


def with_own_forward():
    block = coupling()
    block.forward = torch.sin
    return block


BLOCKS = {
    "additive": coupling,
    "affine": lambda: AffineCoupling(AffineAdapter(smooth()), AffineAdapter(smooth())),
    "subclass": lambda: coupling(Doubles),
    "own forward": with_own_forward,
    "nested": lambda: additive(2, smooth),
    "shuffle": lambda: SpaceToChannel(1),
}


def in_place(_, inputs, output):
    output.mul_(0.5)


def through_data(_, inputs, output):
    output.data.clamp_(-1, 1)


HOOKS = {
    "looks": ("forward_hook", lambda _, inputs, output: None),
    "changes": ("forward_hook", lambda _, inputs, output: output.tanh() + inputs[0]),
    "draws": ("forward_hook", lambda _, inputs, output: output + 0 * torch.rand_like(output)),
    "in place": ("forward_hook", in_place),
    "through data": ("forward_hook", through_data),
    "detaches": ("forward_hook", lambda _, inputs, output: output.detach()),
    "crops": ("forward_hook", lambda _, inputs, output: output[:2]),
    "before": ("forward_pre_hook", lambda _, inputs: inputs[0].sin()),
    "backward": ("full_backward_hook", lambda _, found, given: (found[0] * 3,)),
    "before backward": ("full_backward_pre_hook", lambda _, given: (given[0] * 3,)),
}


def as_sequential(model):
    """With the same modules, and so the same hooks."""
    return nn.Sequential(*model)


def assert_like_sequential(model, step=backprop, calls=()):
    model, x = model.double(), images().double()
    found = outcome(model, x, step)
    count = len(calls)
    model.zero_grad()
    torch.testing.assert_close(found, outcome(as_sequential(model), x, step), rtol=1e-7, atol=1e-9)
    assert list(calls[:count]) == list(calls[count:])


def counted(hook, calls, is_wanted=lambda module: True):
    def run(module, *arguments):
        if not is_wanted(module):
            return None
        calls.append(module)
        return hook(module, *arguments)

    return run


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_hook_on_a_block(block, hook):
    model = ReversibleSequential(coupling(), BLOCKS[block](), coupling(), BLOCKS[block]())
    (kind, function), calls = HOOKS[hook], []
    for index in (1, 2) if hook == "detaches" else (0, 1, 3):
        getattr(model[index], f"register_{kind}")(counted(function, calls))
    if hook == "detaches":
        model[3].register_forward_hook(lambda _, inputs, output: output.requires_grad_())
    assert_like_sequential(model, calls=calls)
    assert calls


@pytest.mark.parametrize("hook", ["changes", "before", "backward", "before backward"])
def test_a_global_hook(hook):
    model, (kind, function), calls = additive(3, smooth), HOOKS[hook], []
    register = getattr(every_module, f"register_module_{kind}")
    with register(counted(function, calls, lambda module: isinstance(module, AdditiveCoupling))):
        assert_like_sequential(model, calls=calls)
    assert len(calls) == 2 * 3


def test_a_global_hook_for_the_forward_pass_alone():
    def halve(module, inputs, output):
        return output / 2 if isinstance(module, nn.Conv2d | AdditiveCoupling) else None

    def step(model, x):
        with every_module.register_module_forward_hook(halve):
            loss = loss_of(model(x))
        loss.backward()

    assert_like_sequential(additive(3, smooth), step)


def test_a_loss_on_what_hooks_have_seen():
    def step(model, x):
        seen = []
        with contextlib.ExitStack() as hooks:
            for block in model:
                hooks.enter_context(block.register_forward_hook(lambda _, x, y: seen.append(y)))
            loss = loss_of(model(x)) + sum(map(loss_of, seen))
        slopes = torch.autograd.grad(loss, seen, retain_graph=True)
        loss.backward()
        return slopes

    assert_like_sequential(additive(3, smooth), step)
    same_as_stored(additive(3), images(), step)


def test_a_hook_that_takes_a_gradient():
    def step(model, x):
        slopes = []

        def note(_, inputs, output):
            slopes.extend(torch.autograd.grad(output.sum(), x, retain_graph=True))

        with model[1].register_forward_hook(note):
            backprop(model, x)
        return slopes

    assert_like_sequential(additive(4, smooth), step)


def test_hooks_that_put_a_block_in_a_context():
    model, context = additive(3, smooth), contextlib.ExitStack()
    autocast = torch.autocast(torch.get_default_device().type, torch.bfloat16)
    model[1].register_forward_pre_hook(lambda *_: context.enter_context(autocast) and None)
    model[1].register_forward_hook(lambda *_: context.close())
    same_as_stored(model)


def test_a_hook_that_adds_a_keyword():
    class Scaled(nn.Conv2d):
        def forward(self, x, scale=1.0):
            return super().forward(x) * scale

    model = additive(3, lambda: Scaled(4, 4, 1))
    model[1].register_forward_pre_hook(lambda _, x, kwargs: (x, {"scale": 3.0}), with_kwargs=True)
    assert_like_sequential(model)


def observed(model):
    for block in model:
        block.register_forward_hook(lambda *_: None)
        block.register_full_backward_hook(lambda *_: None)
    return model


def test_hooks_that_only_look_leave_it_exact():
    model, x = additive(6), images()
    expected = outcome(copy.deepcopy(model), x)
    assert_identical(outcome(observed(model), x)[0], expected[0])
    model.zero_grad()
    same_as_stored(model)
    assert model.drift == 0
    assert abs(held_bytes(lambda: model(x))) <= 1024


def test_hooks_that_only_look_leave_the_peak_flat():
    def peak(depth):
        model = observed(additive(depth, lambda: branch(16)))
        x = torch.randn(16, 32, 32, 32, requires_grad=True)
        return measured(backprop, model, x)[1] - sum(p.nbytes for p in model.parameters())

    assert peak(12) <= 1.01 * peak(3)


def test_log_determinants_with_hooks():
    model, x = ReversibleSequential(*(BLOCKS["affine"]() for _ in range(2))).eval(), images()
    expected = model.forward_with_log_det(x)
    torch.testing.assert_close(observed(model).forward_with_log_det(x), expected)
    model[0].register_forward_hook(HOOKS["changes"][1])
    with pytest.raises(memfit.MemfitError, match=r"block 0 .* changed by a hook"):
        model.forward_with_log_det(x)


def test_a_hook_that_raises_leaves_the_block_as_it_was():
    model = additive(2)
    model[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(images())
    assert "forward" not in vars(model[1])
    assert not memfit._torch.saved_tensor_hooks_are_set()


def test_hooks_under_a_transform_and_without_gradients():
    model, x = additive(2, smooth).eval(), images()
    model[0].register_forward_hook(HOOKS["changes"][1])
    slopes = [torch.func.grad(lambda z, m=m: m(z).sum())(x) for m in (model, as_sequential(model))]
    torch.testing.assert_close(*slopes)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), as_sequential(model)(x))
