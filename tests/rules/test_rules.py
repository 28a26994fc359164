"""Each rule on its own: the same bits as plain PyTorch, in the expected form, in fewer bytes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerators import is_real
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import (
    allocated,
    assert_identical,
    device_type,
    forms,
    held_bytes,
    op_counts,
    same_as_plain,
    tower,
)
from torch import nn

import memfit
from memfit.rules import rule_names


def frozen(layer):
    return layer.requires_grad_(False)


def layers(d):
    """The rule, a layer in `d` dimensions, and the forms that its saved tensors take."""

    def kind(name):
        return getattr(nn, f"{name}{d}d")

    weight_frozen = kind("Conv")(4, 4, 3)
    weight_frozen.weight.requires_grad_(False)
    return [
        ("conv", frozen(kind("Conv")(4, 6, 3, stride=2, groups=2)), {"shape"}),
        ("conv", frozen(kind("Conv")(4, 4, 3, groups=4, dilation=2)), {"shape"}),
        ("conv", frozen(kind("ConvTranspose")(4, 4, 2, stride=2, groups=2)), {"shape"}),
        ("conv", weight_frozen, {"shape"}),
        ("batch_norm", frozen(kind("BatchNorm")(4)).eval(), {"shape"}),
        ("max_pool", kind("MaxPool")(3, 2, 1, ceil_mode=True), {"shape", "code"}),
        ("max_pool", kind("AdaptiveMaxPool")(5), {"shape", "code"}),
        ("avg_pool", kind("AvgPool")(3, 2, 1), {"shape"}),
        ("avg_pool", kind("AdaptiveAvgPool")(5), {"shape"}),
    ]


ELEMENTWISE = [
    *(
        ("relu", layer(inplace=inplace), {"code"})
        for layer in (nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardtanh)
        for inplace in (False, True)
    ),
    ("relu", nn.Threshold(0.25, -1.0), {"code"}),
    ("dropout", nn.Dropout(0.3), {"code"}),
    ("dropout", nn.Dropout(0.3, inplace=True), {"code"}),
]
CASES = [(d, *case) for d in (1, 2, 3) for case in layers(d)] + [(2, *c) for c in ELEMENTWISE]


def gradients(function, x, parameters=()):
    torch.manual_seed(1)
    output = function(x)
    return dict(enumerate(torch.autograd.grad(output, [x, *parameters], torch.randn_like(output))))


def assert_repeated(actual, expected, is_pooled_in_3d):
    """CUDA adds the gradients of overlapping windows atomically there, in no fixed order."""
    if is_pooled_in_3d and is_real():
        torch.testing.assert_close(actual, expected, equal_nan=True)
    else:
        assert_identical(actual, expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("d", "rule", "layer", "expected"),
    CASES,
    ids=lambda x: str(sorted(x) if isinstance(x, set) else x),
)
def test_rule(d, rule, layer, expected, channels_last):
    layer = copy.deepcopy(layer).to(device_type())
    x = torch.randn(3, 4, *[(600, 25, 11)[d - 1]] * d)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()
    trained = [p for p in layer.parameters() if p.requires_grad]

    def plain(x):
        return layer(x + 1) + 1

    lean = memfit.optimize(plain, recompute=False, rules=[rule])
    for _ in range(2):
        actual, expected_gradients = gradients(lean, x, trained), gradients(plain, x, trained)
        assert_repeated(actual, expected_gradients, d == 3 and "pool" in rule)
    assert {row.form for row in memfit.report(lean).rows if row.bytes} == expected

    outputs = []
    plain_held, lean_held = (held_bytes(lambda f=f: outputs.append(f(x))) for f in (plain, lean))
    # An accelerator's fused dropout has a byte for each element of its mask, and not four.
    share = 0.14 if rule == "dropout" and not (x.is_cpu or layer.inplace) else 0.1
    output = allocated(outputs[0].nbytes)
    assert lean_held - output <= share * (plain_held - output)

    without = memfit.optimize(plain, recompute=False, rules=set(rule_names()) - {rule})
    without(x)
    assert set(forms(without)) == {"kept"}


def test_frozen_linear_layers_hold_no_input():
    layer, x = frozen(nn.Linear(64, 64)), torch.randn(8, 32, 64, requires_grad=True)
    lean, outputs = memfit.optimize(lambda x: layer(x + 1), recompute=False), []
    assert_identical(gradients(lean, x), gradients(lambda x: layer(x + 1), x))
    assert held_bytes(lambda: outputs.append(lean(x))) == x.nbytes


def test_a_value_that_anyone_needs_whole_gets_no_mask():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
    memfit.optimize(model, recompute=False)(torch.randn(2, 4, 16, 16))
    assert forms(model) == {"kept": 2}


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(4).eval(), frozen(nn.BatchNorm2d(4))], ids=str)
def test_batch_norm_keeps_its_input_when_backward_reads_it(layer):
    layer = layer.to(device_type())
    lean = memfit.optimize(lambda x: layer(x + 1), recompute=False)
    lean(torch.randn(2, 4, 8, 8, requires_grad=True))
    assert set(forms(lean)) == {"kept"}


@pytest.mark.parametrize("options", [{"recompute": False}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("layer", [F.relu, F.relu6, F.leaky_relu])
def test_nan_and_infinity_pass_as_in_plain(layer, options):
    def plain(x):
        return sum(layer(x * scale) for scale in range(1, 7))

    lean, x = memfit.optimize(plain, **options), torch.randn(10_003)
    bad = x.clone()
    bad[::7], bad[1::7], bad[-1] = torch.nan, torch.inf, torch.nan
    for batch in (bad, x, bad):
        batch.requires_grad_()
        assert_identical(gradients(lean, batch), gradients(plain, batch))


@settings(max_examples=60)
@given(st.data())
def test_window_positions_for_any_pooling(data):
    d = data.draw(st.integers(1, 3))
    kernel, stride, dilation, size = (
        data.draw(st.tuples(*[st.integers(low, high)] * d))
        for low, high in [(1, 17 if d == 2 else 4), (1, 3), (1, 2), (7, 20)]
    )
    padding = tuple(data.draw(st.integers(0, k // 2)) for k in kernel)
    assume(
        all(
            s + 2 * p > g * (k - 1)
            for s, p, g, k in zip(size, padding, dilation, kernel, strict=True)
        )
    )
    pool = getattr(nn, f"MaxPool{d}d")(
        kernel, stride, padding, dilation, ceil_mode=data.draw(st.booleans())
    )
    x = torch.randn(*data.draw(st.sampled_from([(3,), (1, 3), (5, 2)])), *size)
    x[x > 1.5], x[x < -0.5] = torch.nan, -torch.inf
    x.requires_grad_()
    lean = memfit.optimize(lambda x: pool(x + 1), recompute=False)
    assert_repeated(gradients(lean, x), gradients(lambda x: pool(x + 1), x), d == 3)


def test_second_derivatives_go_through_stand_ins():
    def build():
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Tanh()]
        return nn.Sequential(frozen(nn.Sequential(*layers).eval()), nn.Conv2d(4, 4, 3))

    def step(model, x):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return x.grad

    def batch():
        return torch.randn(2, 3, 16, 16, requires_grad=True)

    same_as_plain("lossless", build, step, batch=batch, saves=[], otherwise=None)


@pytest.mark.cpu_only("accelerators draw and apply the mask in one op, which is replayed whole")
def test_a_replay_decodes_a_dropout_mask_and_draws_no_numbers():
    model = memfit.optimize(tower(lambda: nn.Sequential(nn.GELU(), nn.Dropout())), budget=0.4)
    for _ in range(2):
        counts = op_counts(model(torch.randn(1024, 64)).sum().backward)
    assert counts["gelu"] > 0
    assert counts["bernoulli_"] == 0
