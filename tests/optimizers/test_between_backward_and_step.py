"""With `in_backward`, no code gets or changes an updated weight unnoticed before `step()`."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from oracle import assert_identical, snapshot
from stepping import batch_loss, layers, same_as_plain_step, steps, weight_bytes
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel

import memfit


class Loop:
    """It has just run backward. All that it holds was taken before."""

    def __init__(self):
        self.model = layers()
        self.weight = self.model[0][0].weight
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.05)
        memfit.optimize_step(self.optimizer, in_backward=True)
        self.average = AveragedModel(self.model)
        steps(self.model, self.optimizer, 1)
        self.saved = copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])
        self.aliases, self.storage = self.model.state_dict(), self.weight.untyped_storage()
        batch_loss(self.model).backward()
        self.state = self.optimizer.state[self.weight]


READS = {
    "norm": lambda loop: loop.weight.norm(),
    "element": lambda loop: loop.weight[0, 0],
    "list": lambda loop: loop.weight.tolist(),
    "print": lambda loop: repr(loop.weight),
    "transposed": lambda loop: loop.weight.T,
    "into an average": lambda loop: torch.zeros(12, 12).lerp_(loop.weight, 0.1),
    "by name": lambda loop: torch.add(torch.zeros(12), other=loop.weight),
    "foreach": lambda loop: torch._foreach_norm(list(loop.model.parameters())),
    "forward": lambda loop: batch_loss(loop.model),
    "optimized forward": lambda loop: batch_loss(memfit.optimize(loop.model, budget="min")),
    "state_dict": lambda loop: loop.model.state_dict(),
    "an older state_dict": lambda loop: torch.save(loop.aliases, io.BytesIO()),
    "deepcopy": lambda loop: copy.deepcopy(loop.model),
    "pickle": lambda loop: pickle.dumps(loop.model),
    "state": lambda loop: loop.state["exp_avg"].abs().max(),
    "optimizer's state_dict": lambda loop: loop.optimizer.state_dict(),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_is_refused_at_once_and_harms_nothing(name):
    def run(reads):
        torch.manual_seed(0)
        loop = Loop()
        if reads:
            with pytest.raises(memfit.MemfitError, match=r"before step\(\).*in_backward"):
                READS[name](loop)
        loop.optimizer.step()
        loop.optimizer.zero_grad()
        assert all(type(p) is nn.Parameter for p in loop.model.parameters())
        return steps(loop.model, loop.optimizer, 0)

    assert_identical(run(reads=True), run(reads=False))


CHANGES = {
    "in place": lambda loop: loop.weight.mul_(0.9),
    "data": lambda loop: loop.weight.data.mul_(0.9),
    "new data": lambda loop: setattr(loop.weight, "data", torch.ones(12, 12)),
    "element": lambda loop: loop.weight.__setitem__(0, 1.0),
    "init": lambda loop: nn.init.uniform_(loop.weight),
    "out": lambda loop: torch.neg(torch.ones(12, 12), out=loop.weight),
    "numpy": lambda loop: loop.weight.detach().cpu().numpy().fill(0),
    "foreach": lambda loop: torch._foreach_mul_(list(loop.model.parameters()), 0.9),
    "load_state_dict": lambda loop: loop.model.load_state_dict(loop.saved[0]),
    "an older state_dict": lambda loop: loop.aliases["0.0.weight"].data.zero_(),
    "an older storage": lambda loop: loop.storage.fill_(0),
    "a read through detach": lambda loop: loop.weight.detach().norm(),
    "state": lambda loop: loop.state["exp_avg"].data.zero_(),
    "new state": lambda loop: loop.state.update(exp_avg=torch.zeros(12, 12)),
    "cleared state": lambda loop: loop.optimizer.state.clear(),
    "loaded state": lambda loop: loop.optimizer.load_state_dict(loop.saved[1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_by_step(name):
    if name == "an older storage" and torch.get_default_device().type != "cpu":
        pytest.skip("the bytes are compared on the CPU only")
    loop = Loop()
    with torch.no_grad():
        CHANGES[name](loop)
    with pytest.raises(memfit.MemfitError, match=r"changed.*step\(\).*in_backward"):
        loop.optimizer.step()
    loop.optimizer.zero_grad()
    steps(loop.model, loop.optimizer, 1)


def test_an_average_of_the_weights_is_refused():
    loop = Loop()
    with pytest.raises(memfit.MemfitError, match=r"before step\(\)"):  # noqa: PT012
        loop.average.update_parameters(loop.model)
        loop.optimizer.step()


def test_what_says_nothing_of_the_values_works():
    def describe(p):
        return p.shape, len(p), p.numel(), str(p.dtype), p.device.type, p.is_leaf, p.grad is None

    def loop(change):
        model = layers()
        optimizer = change(optim.Adam(model.parameters()))
        batch_loss(model).backward()
        seen = [repr(describe(p)) for p in model.parameters() if isinstance(p, nn.Parameter)]
        zeros = torch.zeros_like(model[0][0].weight)
        model.eval().requires_grad_(True)
        optimizer.step()
        return seen, zeros, type(zeros) is torch.Tensor, model.state_dict()

    same_as_plain_step(loop, in_backward=True)


def test_a_hook_that_reads_a_later_weight_is_refused():
    model = layers()
    optimizer = memfit.optimize_step(optim.Adam(model.parameters()), in_backward=True)
    hidden = model[0](torch.randn(6, 12))
    hidden.register_hook(lambda gradient: gradient @ model[2][0].weight.data)
    with pytest.raises(memfit.MemfitError, match=r"a hook or a custom Function.*in_backward"):
        model[1:](hidden).sum().backward()
    memfit.restore(optimizer)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_reads_the_old_weights():
    def loop(change):
        model = torch.jit.script(nn.Linear(12, 12))
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        batch_loss(model).backward()
        between = batch_loss(model)
        optimizer.step()
        return between, model.state_dict()

    same_as_plain_step(loop, in_backward=True)


# Backward passes that no step follows


def saliency(model):
    x = torch.randn(6, 12, requires_grad=True)
    model(x).sum().backward()
    return x.grad


def saliency_of_a_hidden_layer(model):
    hidden = model[0](torch.randn(6, 12)).detach().requires_grad_()
    model[1:](hidden).sum().backward()
    return hidden.grad


def grad_cam(model):
    hidden = model.eval()[0](torch.randn(6, 12))
    hidden.retain_grad()
    model[1:](hidden).sum().backward()
    model.train()
    return hidden.grad


def fisher(model):
    model.eval().zero_grad()
    batch_loss(model).backward()
    model.train()
    return [p.grad.square() for p in model.parameters()]


@pytest.mark.parametrize("probe", [saliency, saliency_of_a_hidden_layer, grad_cam, fisher])
def test_a_pass_for_gradients_alone_trains_nothing(probe):
    def loop(change):
        model, seen = layers(), []
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        for number in range(3):
            seen.append(snapshot([probe(model), probe(model), model.state_dict()]))
            (model if number % 2 else optimizer).zero_grad()
            optimizer.param_groups[0]["lr"] /= 2
            batch_loss(model).backward()
            optimizer.step()
        return seen

    same_as_plain_step(loop, in_backward=True)


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_a_loop_that_trains_with_such_passes_updates_in_backward_from_its_second_step(in_eval_mode):
    held = []

    def loop(change):
        model = layers().train(not in_eval_mode)
        optimizer = change(optim.Adam(model.parameters(), lr=0.05))
        for _ in range(3):
            model(torch.randn(6, 12, requires_grad=not in_eval_mode)).sum().backward()
            held.append(type(model[1][0].weight.grad) is torch.Tensor)
            optimizer.step()
            optimizer.zero_grad()
        saliency(model.eval())
        return model.state_dict()

    same_as_plain_step(loop, in_backward=True)
    assert held[3:] == [True, False, False]


@pytest.mark.cpu_only("an accelerator needs more room")
@pytest.mark.parametrize("sign", ["eval mode", "input", "hidden layer"])
def test_memory_counts_the_gradients_that_such_a_pass_keeps(sign):
    model = layers(128, 24).train(sign != "eval mode")
    optimizer = memfit.optimize_step(optim.SGD(model.parameters()), in_backward=True)
    memfit.optimize(model, memory=int(1.5 * weight_bytes(model)))
    with contextlib.ExitStack() as stack, pytest.raises(memfit.BudgetError, match=r"train\(\)"):  # noqa: PT012
        if sign == "hidden layer":
            cut = model[1].register_forward_pre_hook(lambda _, x: x[0].detach().requires_grad_())
            stack.enter_context(cut)
        model(torch.randn(8, 128, requires_grad=sign == "input"))
    steps(model.train(), optimizer, loss=lambda model: batch_loss(model, 8, 128))
