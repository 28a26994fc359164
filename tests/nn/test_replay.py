"""A branch is replayed as it first ran, whatever has changed since."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from couplings import additive, affine, close_to_stored, images, same_as_stored
from oracle import held_bytes, loss_of
from switches import SWITCHED, assigned
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import memfit
from memfit.nn import ReversibleSequential


def conv():
    return nn.Conv2d(4, 4, 1)


def around_forward(context):
    def step(model, x):
        with context(model):
            loss = loss_of(model(x))
        loss.backward()

    return step


def before_backward(change):
    def step(model, x):
        loss = loss_of(model(x))
        change(model)
        loss.backward()

    return step


def modules(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


# Switches and modes


class Sensitive(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.query = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(8, 8)

    def forward(self, x):
        x = F.gelu(self.conv(x + x * 1e-30 * 1e-9 * 1e30 * 1e8)).float()
        x = F.scaled_dot_product_attention(self.query(x).float(), x, x)
        return (x * torch.linspace(0.1, 1, 8)).float()


CHANGES_BITS = "mkldnn", "attention", "default dtype", "flush denormal", "matmul precision"


@pytest.mark.parametrize("name", [*CHANGES_BITS, "autocast"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_switch_set_for_one_pass_alone(name, when):
    def for_backward(model, x):
        loss = loss_of(model(x))
        with SWITCHED[name]():
            loss.backward()

    step = for_backward if when == "backward" else around_forward(lambda _: SWITCHED[name]())
    same_as_stored(additive(2, Sensitive), images(), step)


def test_a_function_mode_set_for_the_forward_pass_alone():
    class Approximate(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **({"approximate": "tanh"} if func is F.gelu else kwargs or {}))

    same_as_stored(additive(2, Sensitive), images(), around_forward(lambda _: Approximate()))


def test_backward_in_inference_mode():
    def step(model, x):
        loss = loss_of(model(x))
        with torch.inference_mode():
            return torch.autograd.grad(loss, x)

    same_as_stored(additive(2), images(), step)


# Weights


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.flatten(0, 1))[0].view_as(x)


@pytest.mark.parametrize("make", [Sensitive, lambda: Recurrent(8, 8), lambda: nn.BatchNorm2d(4)])
def test_functional_call(make):
    def step(model, x):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(loss_of(model(x)), [*weights.values()], create_graph=True)
        moved = {name: p - 1e-4 * g for (name, p), g in zip(weights.items(), slopes, strict=True)}
        moved |= {name: buffer + 1 for name, buffer in model.named_buffers()}
        with SWITCHED["attention"]():
            loss = loss_of(torch.func.functional_call(model, moved, x))
        loss.backward()
        assert all(p is weights[name] for name, p in model.named_parameters())
        return moved

    # Fused attention and cuDNN's RNNs have no second derivative.
    with SWITCHED["attention"](), assigned(torch.backends.cudnn, "enabled", False):
        same_as_stored(additive(2, make), images(), step)


def normed():
    return parametrizations.spectral_norm(conv())


@pytest.mark.parametrize("is_shared", [False, True])
def test_cached_parametrizations(is_shared):
    def twice_while_cached(model, x):
        with parametrize.cached():
            loss = loss_of(model(x)) + loss_of(model(2 * x))
        loss.backward()

    def cached_for_backward(model, x):
        loss = loss_of(model(x))
        with parametrize.cached():
            loss.backward()

    for step in (twice_while_cached, cached_for_backward):
        make = (lambda shared=normed(): shared) if is_shared else normed  # noqa: B008
        same_as_stored(additive(2, make), images(), step)


def test_cached_weights_are_freed_without_a_backward_pass():
    model, x = additive(2, lambda: parametrizations.weight_norm(conv())), images()

    def forward():
        with parametrize.cached():
            model(x)

    assert held_bytes(forward) == 0


@pytest.mark.parametrize("frozen_first", [False, True])
def test_requires_grad_changed_before_backward(frozen_first):
    def step(model, x):
        loss = loss_of(model.requires_grad_(not frozen_first)(x))
        model.requires_grad_(frozen_first)
        loss.backward()
        return [weight.requires_grad for weight in model.parameters()]

    same_as_stored(additive(2, Sensitive), images(), step)


class Normalizes(nn.Conv2d):
    """It sets its scale from the first batch, as a flow's activation norm does."""

    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.weight.data.div_(super().forward(x).detach().std())
            self.is_ready = True
        return super().forward(x)


class Clips(nn.Conv2d):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


class Decays(nn.Conv2d):
    """Unlike clipping, doing this twice is not the same as doing it once."""

    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.999)
        return super().forward(x)


@pytest.mark.parametrize("kind", [Normalizes, Clips, Decays])
def test_a_branch_that_writes_to_its_weights(kind):
    def step(model, x):
        loss_of(model(x)).backward()
        return model.state_dict()

    same_as_stored(additive(2, lambda: kind(4, 4, 1)), images(), step)
    close_to_stored(additive(2, lambda: kind(4, 4, 1), exact=False), images(), step)


def test_a_branch_that_writes_to_a_large_frozen_weight_is_refused(monkeypatch):
    monkeypatch.setattr(memfit.nn.tensor_snapshot, "ALWAYS_COPIED_BYTES", 0)
    model = additive(2, lambda: Decays(4, 4, 1), exact=False).requires_grad_(False)
    with pytest.raises(memfit.errors.OverwrittenError, match="in or since the forward pass"):
        model(images().requires_grad_()).sum().backward()


def test_lazy_modules():
    def lazy():
        return nn.Sequential(nn.LazyBatchNorm2d(), nn.LazyConv2d(4, 1), nn.Dropout(0.2))

    found = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = additive(2, lazy)
        model.enabled = enabled
        loss_of(model(images())).backward()
        found.append([[p.grad for p in model.parameters()], model.state_dict()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


# Attributes, hooks and submodules


def steer(model):
    stack = contextlib.ExitStack()
    for module in modules(model, nn.Conv2d):
        stack.enter_context(module.register_forward_hook(lambda _, x, y: y * 1.0001))
    return stack


def test_hooks_set_for_the_forward_pass_alone():
    same_as_stored(additive(2), images(), around_forward(steer))


CHANGES = {
    "dropout rate": lambda model: [setattr(m, "p", 0.21) for m in modules(model, nn.Dropout)],
    "submodule": lambda model: model[0].f.__setitem__(1, nn.GELU()),
    "hooks": steer,
    "pruning": lambda model: prune.l1_unstructured(model[1].f[3], "weight", 0.1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_module_changed_before_backward(name):
    def step(model, x):
        before_backward(CHANGES[name])(model, x)
        return model(x)

    same_as_stored(additive(2), images(), step)


def test_a_parametrization_added_before_backward_is_refused():
    step = before_backward(lambda model: parametrizations.spectral_norm(model[0].f))
    with pytest.raises(memfit.MemfitError, match="changed its class"):
        step(additive(2, conv), images())


class Remembers(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.calls, self.means, self.total = 0, [], torch.zeros(())
        self.generator = torch.Generator(self.total.device)

    def forward(self, x):
        self.calls += 1
        self.means.append(x.detach().mean())
        self.total += sum(self.means)
        noise = torch.rand((), generator=self.generator)
        return super().forward(x) * (self.calls * noise) + self.total


def test_a_branch_with_state_in_plain_attributes():
    def step(model, x):
        (loss_of(model(x)) + loss_of(model(2 * x))).backward()
        found = modules(model, Remembers)
        return [(m.calls, m.means, m.total, m.generator.get_state()) for m in found]

    same_as_stored(additive(2, Remembers), images(), step)


def test_a_stashed_activation_does_not_hold_earlier_calls():
    class Stashes(nn.Conv2d):
        def forward(self, x):
            self.seen = super().forward(x).tanh()
            return self.seen

    def held_after(calls):
        model, x = additive(2, lambda: Stashes(4, 4, 1)), images()
        return held_bytes(lambda: [model(x).shape for _ in range(calls)])

    assert held_after(6) == held_after(3)


def test_an_inverse_sees_what_its_forward_pass_has_set():
    class Shuffles(nn.Module):
        def forward(self, x):
            self.order = torch.randperm(x.shape[1])
            return x[:, self.order].exp()

        def inverse(self, y):
            return y.log()[:, self.order.argsort()]

    def step(model, x):
        (loss_of(model(x)) + loss_of(model(x / 2))).backward()

    close_to_stored(ReversibleSequential(*affine(1), Shuffles(), Shuffles()), images() / 9, step)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_branch():
    found = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = additive(1, lambda: torch.jit.script(nn.Sequential(nn.BatchNorm2d(4), conv())))
        model.enabled = enabled
        with torch.jit.optimized_execution(False):
            before_backward(nn.Module.eval)(model, images())
        found.append([[p.grad for p in model.parameters()], model.state_dict()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


# Gradients inside a branch, and batches of gradients


def by_func(energy, x):
    return torch.func.grad(energy)(x)


def by_vmap(energy, x):
    return torch.func.vmap(torch.func.grad(energy), randomness="different")(x)


def by_autograd(energy, x):
    return torch.autograd.grad(energy(x), x, create_graph=True)[0]


def by_backward(energy, x):
    probe = x.detach().requires_grad_()
    energy(probe).backward()
    return x * probe.grad


class Force(nn.Linear):
    def __init__(self, slope):
        super().__init__(8, 8)
        self.slope = slope

    def forward(self, x):
        linear = super().forward
        return linear(self.slope(lambda z: F.dropout(linear(z), 0.1).sin().sum(), x.tanh()))


@pytest.mark.parametrize("slope", [by_func, by_vmap, by_autograd, by_backward])
def test_a_gradient_inside_a_branch(slope):
    same_as_stored(additive(2, lambda: Force(slope)))


def grads_batched(model, x):
    y = model(x).sum((1, 2, 3))
    return torch.autograd.grad(y, [x, *model.parameters()], torch.eye(4), is_grads_batched=True)


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda z: model(z).sum((1, 2, 3)), x, vectorize=True)


def vmap_of_grad(model, x):
    y = model(x).sum((1, 2, 3))
    return torch.func.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(4))


@pytest.mark.parametrize("step", [grads_batched, jacobian, vmap_of_grad])
def test_batched_gradients_with_dropout(step):
    same_as_stored(additive(2), images(), step)
    same_as_stored(additive(2, lambda: Force(by_vmap)), images(), step)
