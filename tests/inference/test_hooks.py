"""Forward hooks see real tensors at each call, and the results are plain PyTorch's."""

import functools
import queue
from functools import partial

import pytest
import torch
from oracle import parts, same_as_no_grad
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.testing import assert_close

import memfit
from memfit import optimize_inference

pytestmark = pytest.mark.usefixtures("free_calls")


def mlp():
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)
    return nn.Sequential(*layers).eval()


def rows(count=6):
    return torch.randn(count, 4)


class Recorder:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, module, args, output):
        self.seen.append(output)


def store(seen, module, args, output):
    seen.append((args, output))


def steer(seen, module, args, output):
    seen.append(output)
    return output * 2


def clamp_if_large(seen, module, args, output):
    return output.clamp(max=0.1) if output.max() > 0.1 else None


def write_in_place(seen, module, args, output):
    seen.append(output.numpy(force=True).sum())
    output[:, 0] = 0


HOOKS = {
    "closure": lambda seen: lambda module, args, output: seen.append(output.detach()),
    "number": lambda seen: lambda module, args, output: seen.append(output.mean().item()),
    "object": Recorder,
    "method": lambda seen: Recorder(seen).__call__,
    **{
        hook.__name__: functools.partial(functools.partial, hook)
        for hook in (store, steer, clamp_if_large, write_in_place)
    },
}


def assert_hooks_see_the_same(model, lean, seen):
    for x in (rows(), rows(), rows(3)):
        assert not seen
        actual = lean(x), seen.copy()
        seen.clear()
        with torch.no_grad():
            assert_close(actual, (model(x), seen))
        seen.clear()


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_runs_once_in_each_call(kind):
    model, seen = mlp(), []
    for layer in model[0], model[2], model:
        layer.register_forward_hook(HOOKS[kind](seen))
    lean = optimize_inference(model, rows(), budget="min")
    assert_hooks_see_the_same(model, lean, seen)
    assert memfit.report(lean).plans_made == 2  # one for each size


def test_pre_hooks_and_keywords():
    def with_keywords(module, args, kwargs):
        seen.append(args[0])
        return (args[0] + 1,), kwargs

    model, seen = mlp(), []
    model[2].register_forward_pre_hook(with_keywords, with_kwargs=True)
    model[4].register_forward_pre_hook(lambda _, args: seen.append(args) or args[0] * 2)
    model[4].register_forward_hook(lambda *given: seen.append(given[1:]), with_kwargs=True)
    assert_hooks_see_the_same(model, optimize_inference(model, rows()), seen)


def test_hooks_come_and_go():
    model, seen, x = mlp(), [], rows()
    lean = optimize_inference(model, x)
    for register in (
        lambda: model[2].register_forward_hook(lambda _, __, output: -output),
        lambda: register_module_forward_hook(
            lambda m, _, y: seen.append((id(m), y)) if m is not lean else None
        ),
        lambda: register_module_forward_pre_hook(
            lambda m, args: args[0] * 2 if m is model[2] else None
        ),
    ):
        with register():
            assert_hooks_see_the_same(model, lean, seen)
        assert_close(lean(x), model(x))
        assert not seen


def test_a_hook_that_looks_its_module_up():
    model, x = mlp(), rows()
    negated = {model[2]}
    for layer in model[0], model[2]:
        layer.register_forward_hook(lambda module, _, y: -y if module in negated else None)
    assert_close(optimize_inference(model, x)(x), model(x))


def test_a_hook_that_removes_itself():
    model, seen, x = mlp(), [], rows()
    handle = model[2].register_forward_hook(lambda *given: handle.remove() or seen.append(given[2]))
    lean = optimize_inference(model, x)
    assert_close([lean(x), lean(x), seen], [model(x), model(x), [model[:3](x)]])


def test_hooks_that_print_or_send(capsys):
    model, x, sent = mlp(), rows(), queue.SimpleQueue()
    model[0].register_forward_hook(lambda _, __, output: print(output.shape))
    model[2].register_forward_hook(lambda _, __, output: sent.put(output))
    lean = optimize_inference(model, x)
    lean(x), lean(x)
    assert capsys.readouterr().out == "torch.Size([6, 8])\n" * 2
    assert_close([sent.get() for _ in range(sent.qsize())], [model[:3](x)] * 2)


def test_a_model_that_reads_what_its_own_hooks_collect():
    class Extractor(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.features = mlp(), {}
            self.layers[2].register_forward_hook(lambda _, __, y: self.features.update(middle=y))

        def forward(self, x):
            return self.layers(x) + self.features["middle"]

    model = Extractor().eval()
    lean = optimize_inference(model, rows())
    assert not model.features
    for x in (rows(), rows()):
        assert_close((lean(x), model.features["middle"]), (model(x), model.layers[:3](x)))


def test_a_hook_in_a_region_of_autocast():
    class Precise(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                y = super().forward(x)
            return y.sin()

    model, seen = Precise(*mlp()).eval(), []
    model[4].register_forward_hook(Recorder(seen))
    assert_hooks_see_the_same(model, optimize_inference(model, rows()), seen)


def test_the_rest_of_the_model_is_still_split():
    model, seen = nn.Sequential(mlp(), nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 2)).eval(), {}
    model[0].register_forward_hook(lambda _, __, output: seen.update(features=output))
    lean = optimize_inference(model, x := rows(256), budget=0.25)
    plain, peak = same_as_no_grad(model, lean, x)
    assert peak <= 0.25 * plain
    assert parts(lean)


def test_what_a_live_hook_can_not_do_is_refused_by_name():
    def prune(module, args, output):
        return output[:, output[0].isnan()] if output.sum().isfinite() else None

    def calibrate(module, args):
        module.approximate = "tanh" if args[0].isfinite().all() else "none"

    model, x = mlp(), rows()
    lean = optimize_inference(model, x)
    refused = partial(pytest.raises, memfit.MemfitError)
    with model[4].register_forward_hook(prune), refused(match=r"prune on model\.4 .* other shapes"):
        lean(x)
    with model[3].register_forward_pre_hook(calibrate), refused(match=r"model\.3\.approximate"):
        lean(x)
    assert_close(lean(x), model(x))
